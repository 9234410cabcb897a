"""`fit`, `evaluate` and `predict`."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import nbflow as nf
from nbflow.train.data import sources
from tests.train.models import ROWS, Model, arrays, assert_same_arrays, assert_same_run


def test_the_quickstart_learns_the_digits(backend):
    data = nf.datasets.digits()
    x, y = nf.placeholder(("batch", 64)), nf.placeholder(("batch",), "int64")
    logits = nf.nn.Sequential(nf.nn.Dense(64, 100), nf.relu, nf.nn.Dense(100, 10))(x)
    nf.default_session().configure(backend)
    trainer = nf.Trainer(
        nf.softmax_cross_entropy(logits, y),
        nf.optim.Adam(1e-3),
        metrics={"accuracy": nf.accuracy(logits, y)},
    )
    history = trainer.fit(
        {x: data.train_x, y: data.train_y},
        epochs=20,
        batch_size=64,
        validation={x: data.test_x, y: data.test_y},
    )
    assert history is trainer.history
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert (trainer.step, len(history.steps["loss"]), len(history["loss"])) == (460, 460, 20)
    assert history["val_accuracy"][-1] >= 0.95
    assert history.flags == []


def test_a_fit_takes_the_steps_of_a_plain_loop(session):
    fitted, plain = Model(session).fit(epochs=2, shuffle=False), Model(session)
    step = session.compile(plain.loss, updates=nf.optim.Adam(1e-2).updates(plain.loss))
    x, y = arrays()
    starts = [*range(0, ROWS, 16)] * 2
    losses = [step(plain.fed(x[at : at + 16], y[at : at + 16])) for at in starts]
    history = fitted.trainer.history
    np.testing.assert_allclose(history.steps["loss"], losses, rtol=1e-4)
    assert history["loss"][0] == pytest.approx(np.average(losses[:4], weights=[16, 16, 16, 2]))
    for path, weights in plain.weights().items():
        np.testing.assert_allclose(fitted.weights()[path], weights, atol=1e-5)


def orders(session, rows, **options):
    """The rows that the steps of three epochs saw, read off a metric."""
    x, w = nf.placeholder(("batch",), "int64"), nf.variable(1.0)
    members = nf.sum(2.0 ** nf.cast(x, "float64"))
    trainer = nf.Trainer(
        w * w, nf.optim.SGD(0.1), metrics={"rows": members}, session=session, **options
    )
    masks = trainer.fit({x: np.arange(rows)}, epochs=3, batch_size=4).steps["rows"]
    return np.round(masks).astype(int).reshape(3, -1).tolist()


def test_each_epoch_has_every_row_once_in_a_new_seeded_order(session):
    first, second, third = seen = orders(session, 18)
    assert sum(first) == sum(second) == sum(third) == 2**18 - 1
    assert [mask.bit_count() for mask in first] == [4, 4, 4, 4, 2]
    assert first != second != third
    assert seen == orders(session, 18) != orders(session, 18, seed=1)


def test_a_second_fit_continues_and_says_so(session, capsys):
    twice = Model(session, noisy=True).fit(epochs=2).fit(epochs=1)
    assert "Continuing from step 8, after 2 epochs" in capsys.readouterr().out
    assert_same_run(twice, Model(session, noisy=True).fit(epochs=3))


def test_fits_by_steps_go_on_through_the_same_pass():
    pieces = Model().fit(steps=3).fit(steps=6).fit(steps=1)
    whole = Model().fit(steps=10)
    assert whole.trainer.history.epoch_ends == [4, 8, 10]
    assert_same_arrays(pieces.state(), whole.state())


def test_more_steps_than_the_step_log_holds_are_all_recorded(session):
    w = nf.variable(0.0)
    trainer = nf.Trainer(-w, nf.optim.SGD(1.0), session=session)
    assert trainer.fit(steps=9000).steps["loss"] == [-n for n in range(9000)]
    assert trainer.history["loss"] == trainer.history.steps["loss"]


@pytest.mark.parametrize("streamed", [False, True])
def test_epochs_that_run_on_are_recorded_like_those_that_are_waited_for(
    session, streamed, monkeypatch
):
    def run(**options):
        model = Model(session, noisy=True, quiet=True)
        model.fit(steps=3, **options).fit(steps=302, **options).fit(epochs=2, steps=50, **options)
        model.trainer.resume(epochs=4, steps=14)
        return model

    if streamed:
        monkeypatch.setattr(sources, "_MOST_TO_COPY", 0)
    free, waited = run(), run(callbacks=[SimpleNamespace(on_epoch=lambda trainer: None)])
    assert free.trainer.position.runs_on and not waited.trainer.position.runs_on
    assert free.trainer.history.epoch_ends[-6:] == [304, 305, 309, 313, 317, 319]
    assert_same_run(free, waited)


def test_the_full_batch_is_one_step_an_epoch(session):
    model = Model(session).fit(epochs=5, batch_size=None)
    assert model.trainer.history.batch_sizes == [ROWS] * 5
    assert_same_run(model, Model(session).fit(epochs=5, batch_size=1000))


def test_feeds_go_whole_into_every_step(session):
    x, scale, w = nf.placeholder(("batch",)), nf.placeholder((3,)), nf.variable(0.0)
    trainer = nf.Trainer(w * nf.sum(scale) * nf.mean(x), nf.optim.SGD(1.0), session=session)
    trainer.fit({x: np.ones(6)}, batch_size=2, feeds={scale: [1, 2, 3]})
    assert session.run(w) == -18
    assert trainer.evaluate({x: np.ones(5)}) == {"loss": -108}


def test_only_the_chosen_variables_are_trained():
    model = Model()
    before = model.weights()
    model.trainer = nf.Trainer(model.loss, nf.optim.SGD(0.1), variables=model.net.layers[2])
    changed = [k for k, array in model.fit().weights().items() if (array != before[k]).any()]
    assert changed == ["layers.2.weight", "layers.2.bias"]


def test_evaluate_and_predict_agree_with_one_run_over_all_rows(session):
    model = Model(session, noisy=True).fit(epochs=2)
    state, (x, y) = model.state(), arrays(37, seed=3)
    logits, loss = session.run([model.logits, model.loss], model.fed(x, y))
    scores = model.trainer.evaluate(model.fed(x, y))
    assert scores == pytest.approx(
        {"loss": float(loss), "accuracy": np.mean(logits.argmax(1) == y)}
    )
    predicted = model.trainer.predict({"a": model.logits, "b": model.logits.T}, {model.x: x})
    np.testing.assert_allclose(predicted["a"], logits, atol=1e-5)
    np.testing.assert_allclose(predicted["b"], logits.T, atol=1e-5)
    assert_same_arrays(model.state(), state)


def test_validation_and_other_runs_change_no_bit_of_the_training(session):
    class Meddler:
        def on_step(self, trainer):
            noise = nf.dropout(nf.ones(3), keep_prob=0.5) if trainer.step == 2 else watched.loss
            session.run(noise, watched.data, training=trainer.step == 2)

    watched = Model(session, noisy=True)
    watched.fit(epochs=2, validation=watched.validation, callbacks=[Meddler()])
    assert_same_arrays(watched.state(), Model(session, noisy=True).fit(epochs=2).state())
    last = {f"val_{k}": v for k, v in watched.trainer.evaluate(watched.validation).items()}
    assert {name: watched.trainer.history[name][-1] for name in last} == pytest.approx(last)


def test_callbacks_are_called_in_order_with_the_history_up_to_date():
    calls = []

    class Log:
        def on_step(self, trainer):
            calls.append(len(trainer.history.steps["loss"]))

        def on_epoch(self, trainer):
            calls.append(f"epoch {len(trainer.history['loss'])}")

        def on_end(self, trainer):
            calls.append("end")

    Model().fit(epochs=2, batch_size=25, callbacks=Log())
    assert calls == [1, 2, "epoch 1", 3, 4, "epoch 2", "end"]


def test_training_goes_on_after_a_release_and_on_another_back_end(backend):
    model = Model(nf.Session(backend)).fit(epochs=1)
    model.session.release()
    model.fit(epochs=1).session.configure("cpu")
    model.fit(epochs=1)
    expected = Model(nf.Session(backend)).fit(epochs=3).trainer.history["loss"]
    assert model.trainer.history["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_script_gets_a_text_bar_unless_it_is_quiet(capsys):
    Model(quiet=True).fit().fit()
    assert capsys.readouterr() == ("", "")
    Model().fit(epochs=3)
    bar = capsys.readouterr().err.splitlines()[-1]
    assert all(part in bar for part in ("epoch 3/3", "12/12", "loss", "accuracy"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": -1}, "epochs is a whole number from 0 up"),
        ({"epochs": 2.5}, "epochs is a whole number"),
        ({"steps": float("inf")}, "steps is a whole number"),
        ({"batch_size": 0}, "batch_size is a whole number from 1 up"),
        ({"callbacks": [print]}, "any of on_step, on_epoch, on_end"),
        ({"callbacks": [nf.EarlyStopping]}, "any of on_step"),
    ],
)
def test_bad_settings_are_refused_before_any_step(options, message):
    model = Model()
    with pytest.raises(nf.GraphError, match=message):
        model.fit(**options)
    assert (model.trainer.step, model.trainer.status) == (0, "ready")


def test_a_trainer_is_freed_without_the_garbage_collector():
    model = Model(nf.Session("reference")).fit(callbacks=[nf.EarlyStopping()])
    gone = weakref.ref(model.trainer)
    del model
    assert gone() is None


def test_bad_parts_of_a_trainer_are_named():
    model, adam = Model(), nf.optim.Adam(1e-3)
    with pytest.raises(nf.GraphError, match="is not an optimiser"):
        nf.Trainer(model.loss, "adam")
    with pytest.raises(nf.GraphError, match="metrics is a dict"):
        nf.Trainer(model.loss, adam, metrics=["accuracy"])
    with pytest.raises(nf.GraphError, match="already uses the name 'val_loss'"):
        nf.Trainer(model.loss, adam, metrics={"val_loss": model.loss})
    with pytest.raises(nf.GraphError, match="No trainable variable affects"):
        nf.Trainer(nf.accuracy(model.logits, model.y), adam)
    with pytest.raises(nf.GraphError, match="tensors first"):
        model.trainer.predict({model.x: arrays()[0]})


def test_a_history_has_a_repr_and_frames():
    pytest.importorskip("pandas")
    model = Model()
    assert repr(model.trainer.history) == "<History of 0 epochs, 0 steps>"
    history = model.fit(epochs=1).fit(epochs=2, validation=model.validation).trainer.history
    assert repr(history).startswith(
        f"<History of 3 epochs, 12 steps: loss {history['loss'][2]:.4g}"
    )
    assert repr(model.trainer) == "<Trainer with Adam, finished at step 12>"
    frame = history.to_frame()
    assert frame["loss"].to_dict() == dict(enumerate(history["loss"], 1))
    assert frame["val_loss"].isna().tolist() == [True, False, False]
    assert history.to_frame("step").shape == (12, 2)
    assert history.to_frame("layer")["layer"].tolist() == ["layers.0", "layers.2"] * 2
    with pytest.raises(KeyError, match="This history has loss, accuracy"):
        history["acc"]
