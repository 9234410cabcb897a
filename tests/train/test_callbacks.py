"""Early stopping, and keeping the last and the best."""

from types import SimpleNamespace

import numpy as np
import pytest

import nbflow as nf
from nbflow.train.callbacks import higher_is_better
from tests.train.models import (
    AtStep,
    Model,
    assert_same_arrays,
    assert_same_run,
    interrupt,
    plain_run,
)


def walker(session=None):
    """`w` is the number of epochs so far, and the metrics are best at 4."""
    w = nf.variable(0.0, name="w")
    metrics = {"error": abs(w - 4), "score": -abs(w - 4), "gap": abs(w - 4)}
    return w, nf.Trainer(-w, nf.optim.SGD(1.0), metrics=metrics, session=session)


def walk(trainer, *callbacks, epochs=20):
    unused = {nf.placeholder(("batch",)): [0.0]}
    return trainer.fit(unused, epochs=epochs, validation=unused, callbacks=callbacks)


@pytest.mark.parametrize("monitor", ["val_error", "val_score"])
def test_early_stopping_restores_the_best_weights(session, monitor, capsys):
    w, trainer = walker(session)
    history = walk(trainer, nf.EarlyStopping(monitor, patience=3))
    assert (len(history["loss"]), session.run(w), trainer.status) == (7, 4, "finished")
    assert "Stopped early, at step 7" in capsys.readouterr().out
    assert len(trainer.resume()["loss"]) == 7


def test_its_options():
    w, trainer = walker()
    walk(trainer, nf.EarlyStopping("val_error", 2, restore_best=False))
    assert nf.run(w) == 6
    w, trainer = walker()
    walk(trainer, nf.EarlyStopping("val_gap", 10, mode="min"), epochs=6)
    assert (trainer.step, nf.run(w)) == (6, 4)
    w, trainer = walker()
    walk(trainer, nf.EarlyStopping(patience=2, min_delta=2.5))
    assert (trainer.step, nf.run(w)) == (3, 1)


def test_a_monitor_that_is_unknown_or_unclear_is_an_error():
    with pytest.raises(nf.GraphError, match="watches 'val_acc', but the history has loss, error"):
        walk(walker()[1], nf.EarlyStopping("val_acc"))
    with pytest.raises(nf.GraphError, match="a lower or a higher val_gap"):
        walk(walker()[1], nf.EarlyStopping("val_gap"))


def test_the_best_weights_survive_an_interrupt_and_a_file(tmp_path):
    _, trainer = walker()
    with pytest.raises(KeyboardInterrupt):
        walk(trainer, nf.EarlyStopping("val_error", 3), AtStep(6, interrupt))
    nf.save(tmp_path / "run", trainer)
    w, trainer = walker()
    nf.load(tmp_path / "run", trainer)
    unused = {nf.placeholder(("batch",)): [0.0]}
    trainer.resume(unused, validation=unused, callbacks=[nf.EarlyStopping("val_error", 3)])
    assert (trainer.step, nf.run(w)) == (7, 4)


def test_checkpoint_keeps_the_last_and_the_best(tmp_path):
    w, trainer = walker()
    keeper = nf.Checkpoint(tmp_path / "runs/one", "val_error")
    walk(trainer, keeper, epochs=7)
    assert sorted(file.name for file in keeper.last.parent.iterdir()) == [
        "best.safetensors",
        "last.safetensors",
    ]
    for path, epochs in ((keeper.best, 4), (keeper.last, 7)):
        nf.load(path, trainer)
        assert nf.run(w) == len(trainer.history["loss"]) == epochs


@pytest.mark.parametrize(("every_steps", "saved_at"), [(None, 4), (3, 6)])
def test_a_fit_goes_on_from_the_last_checkpoint_after_a_crash(tmp_path, every_steps, saved_at):
    keeper, crashed = nf.Checkpoint(tmp_path, every_steps=every_steps), Model(noisy=True)
    with pytest.raises(ZeroDivisionError):
        crashed.fit(epochs=3, callbacks=[keeper, AtStep(7, lambda trainer: 1 / 0)])
    fresh = Model(noisy=True)
    nf.load(keeper.last, fresh.trainer)
    assert fresh.trainer.step == saved_at
    fresh.trainer.resume(fresh.data, callbacks=[keeper])
    assert_same_run(fresh, plain_run(noisy=True, epochs=3))
    model = Model(noisy=True)
    nf.load(keeper.last, model.net)
    assert_same_arrays(model.weights(), fresh.weights())
    assert np.isfinite(fresh.trainer.history["loss"]).all()


def bowl(start=1.0, lr=0.05, **options):
    w = nf.variable(start, name="w")
    sgd, session = nf.optim.SGD(lr, momentum=0.9), nf.Session("reference")
    return nf.Trainer(w * w, sgd, session=session, **options)


def test_the_weights_that_are_kept_have_the_training_loss_that_is_reported(tmp_path):
    trainer, keeper = bowl(), nf.Checkpoint(tmp_path)
    history = trainer.fit(epochs=30, callbacks=[keeper, nf.EarlyStopping(patience=2)])
    assert trainer.evaluate()["loss"] == history.results["loss"] == min(history["loss"])
    assert (
        history.summary() == f"loss {min(history['loss']):.4g}" != f"loss {history['loss'][-1]:.4g}"
    )
    nf.load(keeper.best, trainer)
    assert trainer.evaluate()["loss"] == min(history["loss"])


def test_another_runs_files_are_not_lost(tmp_path):
    good, keeper = bowl(0.1), nf.Checkpoint(tmp_path)
    good.fit(epochs=3, callbacks=[keeper])
    with pytest.warns(UserWarning, match="still that of another run"):
        bowl(9.0).fit(callbacks=[keeper])
    for name in ("best", "last.previous"):
        nf.load(tmp_path / f"{name}.safetensors", loaded := bowl())
        assert loaded.history == good.history


def test_a_later_fit_without_validation_watches_the_loss(tmp_path):
    _, trainer = walker(nf.Session("reference"))
    walk(trainer, keeper := nf.Checkpoint(tmp_path), epochs=1)
    trainer.fit(epochs=5, callbacks=[nf.EarlyStopping(patience=2), keeper])
    assert trainer.step == 6 and (tmp_path / "best.previous.safetensors").exists()
    with pytest.raises(nf.GraphError, match="give fit validation data"):
        trainer.fit(callbacks=[nf.EarlyStopping("val_loss")])


def test_the_same_run_again_is_no_other_run_even_through_a_wrapper(tmp_path, recwarn):
    keeper = nf.Checkpoint(tmp_path)
    for callback in (keeper, SimpleNamespace(on_epoch=keeper.on_epoch, on_end=keeper.on_end)):
        bowl().fit(epochs=2, callbacks=[callback])
    assert not recwarn


def test_the_direction_of_a_name():
    assert [higher_is_better(k, None) for k in ("val_brier_score", "f1_score")] == [False, True]
    with pytest.raises(nf.GraphError, match="a lower or a higher neg_mse"):
        higher_is_better("neg_mse", None)
    with pytest.warns(UserWarning, match="may go either way"):
        assert higher_is_better("anomaly_score", None)


def test_a_plateau_lowers_the_rate_and_a_checkpoint_has_it(tmp_path):
    def flat():
        return nf.Trainer(0 * nf.variable(1.0), nf.optim.SGD(1.0), session=nf.Session("reference"))

    callbacks = [nf.ReduceOnPlateau(factor=0.5, patience=2, min_lr=0.2), nf.Checkpoint(tmp_path)]
    flat().fit(epochs=3, callbacks=callbacks)
    nf.load(tmp_path / "last.safetensors", trainer := flat())
    rates = [trainer.learning_rate]
    for epochs in (4, 5, 9):
        trainer.resume(epochs=epochs, callbacks=callbacks)
        rates.append(trainer.learning_rate)
    assert rates == pytest.approx([0.5, 0.5, 0.25, 0.2])


def test_a_fit_that_stopped_early_goes_on_with_a_new_total():
    _, trainer = walker(nf.Session("reference"))
    walk(trainer, nf.EarlyStopping("val_error", 3))
    assert len(trainer.resume(epochs=30)["loss"]) == 10  # patience counts afresh


def test_a_folder_that_cannot_be_written_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    for callback in (nf.Checkpoint, nf.CSVLog):
        with pytest.raises(OSError, match="file"):
            callback(tmp_path / "file" / "run")


def test_a_hook_from_keras_is_not_ignored():
    callback = SimpleNamespace(on_end=lambda trainer: None, on_epoch_end=print)
    with pytest.warns(UserWarning, match="on_epoch_end is never called"):
        bowl().fit(callbacks=[callback])


def test_each_fit_returns_a_history_of_its_own():
    trainer = bowl()
    first, second = trainer.fit(epochs=2), trainer.fit(epochs=1)
    assert first["loss"] == second["loss"][:2] != second["loss"]
