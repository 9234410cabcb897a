"""Steps with several phases, several batches, or further updates."""

import copy

import numpy as np
import pytest

import nbflow as nf
from nbflow import nn, optim
from tests.train.models import Model, assert_same_run, plain_run


@pytest.fixture(autouse=True)
def _without_compiling():
    nf.default_session().configure("reference")


def test_one_phase_is_a_loss_and_an_optimiser():
    model = Model(nf.Session("cpu"), noisy=True)
    metrics = {"accuracy": nf.accuracy(model.logits, model.y)}
    phase = nf.Phase("loss", model.loss, optim.Adam(1e-2))
    model.trainer = nf.Trainer([phase], metrics=metrics, session=model.session)
    assert_same_run(model.fit(epochs=3), plain_run("cpu", noisy=True, epochs=3))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_nan_in_a_later_phase_names_it_and_undoes_the_whole_step(session, accumulate):
    x, a, b = nf.placeholder(("batch",)), nf.variable(0.0), nf.variable(0.0)
    limit = nf.variable(2.5, trainable=False)
    risky = nf.log(limit - a * x)
    phases = [
        nf.Phase("first", -a, optim.SGD(1.0)),
        nf.Phase("second", nf.mean(0 * risky) - b, optim.SGD(1.0), b),
    ]
    trainer = nf.Trainer(phases, session=session, accumulate=accumulate)
    with pytest.raises(nf.NonFiniteError, match="In step 2, phase 'second', the loss") as caught:
        trainer.fit({x: np.ones(4)}, steps=5, batch_size=2)
    assert caught.value.phase == "second" and caught.value.tensor is risky
    assert session.run([a, b]) == [2, 2]
    session.assign(limit, 99)
    assert trainer.resume().steps["first"] == [0, -1, -2, -3, -4]
    assert session.run([a, b]) == [5, 5]


@pytest.mark.parametrize("accumulate", [1, 3])
def test_each_repeat_and_batch_draws_its_own_noise(accumulate):
    w, seen = nf.variable(0.0), []
    _, draws = nf.scan(lambda c, x: (c, nf.random_normal(())), 0.0, nf.zeros(1))
    phase = nf.Phase("noisy", w * nf.watch(draws[0], into=seen), optim.SGD(1.0), repeat=2)
    nf.Trainer([phase], accumulate=accumulate).fit(steps=2)
    assert len(set(map(float, seen))) == len(seen) == 4 * accumulate


def test_a_second_trainer_does_not_repeat_the_noise_of_the_first(tmp_path):
    loss = nf.variable(1.0) * 0 + nf.random_normal(())
    first, second, loaded = (nf.Trainer(loss, optim.SGD(0.1)) for _ in range(3))
    assert set(first.fit(steps=3).steps["loss"]).isdisjoint(second.fit(steps=3).steps["loss"])
    nf.save(tmp_path / "second", second)
    nf.load(tmp_path / "second", loaded)
    assert loaded.fit(steps=2) == second.fit(steps=2)


LOSSES = {
    "masked": lambda e, mask, w: nf.sum(mask * e**2) / nf.sum(mask),
    "summed, with a penalty": lambda e, mask, w: nf.sum(e**2) / 10 + nf.sum(w**2),
    "root": lambda e, mask, w: nf.sqrt(nf.mean(e**2)),
    "ratio": lambda e, mask, w: nf.sum(mask * e**2) / (1 + nf.sum(e**2)),
    "weights after the mean": lambda e, mask, w: nf.sum(w * nf.mean(e**2, 0)),
}


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("listed", [False, True])
def test_accumulation_gives_the_gradient_of_the_large_batch(kind, listed):
    x, mask, w = nf.placeholder(("batch", 2)), nf.placeholder(("batch", 2)), nf.variable([1.0, 2.0])
    loss = LOSSES[kind](w * x - 1, mask, w)
    data = {
        x: np.arange(10).reshape(5, 2) / 5,
        mask: np.array([[1, 1], [1, 0], [0, 0], [0, 0], [0, 1]]),
    }
    value, slope = nf.run([loss, nf.grad(loss, w)], data)
    if listed:
        data = [{k: array[n : n + 2] for k, array in data.items()} for n in (0, 2, 4)]
    history = nf.Trainer(loss, optim.SGD(1.0), accumulate=3).fit(data, batch_size=2, shuffle=False)
    assert history["loss"] == pytest.approx([float(value)], rel=1e-5)
    np.testing.assert_allclose(nf.run(w), w.initial - slope, rtol=1e-5)


def test_a_step_that_takes_all_the_rows_is_the_full_batch():
    parts, whole = Model(accumulate=4).fit(epochs=3), Model().fit(epochs=3, batch_size=None)
    assert parts.trainer.history["loss"] == pytest.approx(whole.trainer.history["loss"], rel=1e-5)


def test_averages_in_a_metric_are_not_taken_for_the_models_weights(tmp_path):
    model = Model()
    ema = optim.EMA(model.net, 0.5)
    metrics = {"smooth": nf.substitute(model.loss, ema.averages)}
    trainer = nf.Trainer(model.loss, optim.SGD(), metrics=metrics, updates=ema.updates())
    assert trainer.variables().keys() == model.net.variables().keys()
    nf.save(tmp_path / "run", trainer)
    nf.load(tmp_path / "run", model.net)


def test_a_nan_in_an_accumulated_batch_is_traced_to_its_row():
    model = Model(accumulate=2)
    model.data[model.x][33, 2] = np.nan
    with pytest.raises(nf.FeedError, match="row 33, column 2"):
        model.fit(batch_size=4)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_further_updates_commit_with_each_step(accumulate):
    x, w = nf.placeholder(("batch",)), nf.variable(0.0)
    steps, rows, before = (nf.variable(0.0, trainable=False) for _ in range(3))
    ema = optim.EMA(w, 0)
    updates = {steps: steps + 1, rows: rows + nf.sum(x), before: w, w: nf.minimum(w, 2.5)}
    trainer = nf.Trainer(
        -w * nf.mean(x), optim.SGD(1.0), updates=ema.updates() | updates, accumulate=accumulate
    )
    trainer.fit({x: np.ones(12)}, batch_size=4 // accumulate)
    assert nf.run([steps, rows, before, w, ema.averages[w]]) == [3, 12, 2, 2.5, 2.5]


def test_averages_start_at_the_weights_of_the_trainers_session():
    w, other = nf.variable(0.0), nf.Session("reference")
    nf.default_session().assign(w, 4)
    ema = optim.EMA(w, 0.5)
    assert nf.run(ema.averages[w]) == 4
    other.assign(w, 10)
    nf.Trainer(-w, optim.SGD(2.0), updates=ema.updates(), session=other).fit()
    assert other.run(ema.averages[w]) == 11


def test_statistics_move_only_in_layers_that_some_phase_trains():
    x, norms = nf.placeholder(("batch", 2)), [nn.BatchNorm(2) for _ in range(3)]
    loss = nf.mean((norms[2](norms[1](norms[0](x) + 1) + 1) - 1) ** 2)
    chosen = {"a": norms[0].scale, "b": norms[2]}
    phases = [nf.Phase(name, loss, optim.SGD(0.0), each) for name, each in chosen.items()]
    nf.Trainer(phases).fit({x: [[4, 4], [6, 6]]})
    first, second, third = nf.run([norm.running_mean[0] for norm in norms])
    assert (first, second) == (pytest.approx(5 * (1 - 0.9**2)), 0) and third > 0


def test_freezing_is_for_trainers_made_afterwards(recwarn):
    model = Model()
    model.net.layers[0].freeze()
    with pytest.warns(UserWarning, match="layers.0.weight has been frozen or unfrozen since"):
        model.fit(steps=1)
    nf.Trainer(model.loss, optim.SGD())
    before = model.weights()["layers.0.weight"]
    assert (model.fit(steps=1).weights()["layers.0.weight"] != before).any() and not recwarn


def test_the_rates_of_phases_change_together_or_alone():
    a, b = nf.variable(0.0), nf.variable(0.0)
    trainer = nf.Trainer([nf.Phase("a", -a, optim.SGD(1.0)), nf.Phase("b", -b, optim.SGD(4.0))])
    trainer.set_learning_rate(0.5)
    trainer.fit()
    trainer.set_learning_rate(1, "b")
    trainer.fit()
    assert nf.run([a, b]) == [1, 3]
    with pytest.raises(nf.GraphError, match="which of a, b to watch"):
        trainer.fit(callbacks=[nf.EarlyStopping()])


def test_phases_run_on_several_devices():
    def losses(devices):
        halves = nf.DeviceConfig(cpu=nf.VirtualDevices([64, 64]))
        model = Model(nf.Session("reference", halves))
        phases = [
            nf.Phase(k, model.loss, optim.SGD(0.1), model.net.layers[n])
            for k, n in [("a", 0), ("b", 2)]
        ]
        model.trainer = nf.Trainer(phases, session=model.session, devices=devices, accumulate=2)
        return model.fit().trainer.history.steps["b"]

    assert losses(["cpu:0", "cpu:1"]) == pytest.approx(losses(None), rel=1e-5)


MISTAKES = {
    "its name first": lambda m, adam: nf.Phase(m.loss, adam, m.net),
    "repeat is from 1 to 100": lambda m, adam: nf.Phase("a", m.loss, adam, repeat=10**6),
    "uses the name 'a'": lambda m, adam: nf.Trainer([nf.Phase("a", m.loss, adam)] * 2),
    "its own optimiser": lambda m, adam: nf.Trainer([nf.Phase("a", m.loss, adam)], adam),
    "Add the losses up": lambda m, adam: nf.Trainer([m.loss, m.loss], adam),
    "Call the model on a placeholder": lambda m, adam: nf.Trainer(m.net, adam),
    "loss comes before": lambda m, adam: nf.Trainer(adam, m.loss),
    "is not an optimiser": lambda m, adam: nf.Trainer(m.loss, optim.Adam),
    r"ema.updates\(\)": lambda m, adam: nf.Trainer(m.loss, adam, updates=optim.EMA(m.net, 0.9)),
    "accumulate is a whole number": lambda m, adam: nf.Trainer(m.loss, adam, accumulate=0),
    r"fit\({x: inputs, y: targets}": lambda m, adam: m.trainer.fit(*m.data.values()),
    r"evaluate\({x: inputs": lambda m, adam: m.trainer.evaluate(*m.data.values()),
    "Use validation=": lambda m, adam: m.trainer.fit(m.data, validation_data=m.data),
    "Make a new nf.Trainer": lambda m, adam: setattr(m.trainer, "optimizer", adam),
    r"optimiser.\n  test_phases.py, line": lambda m, adam: nf.Trainer(m.loss),
    r"Call trainer.stop\(\)": lambda m, adam: setattr(m.trainer, "stop_training", True),
    "Use nf.save": lambda m, adam: copy.deepcopy(m.trainer),
    "restore_best=": lambda m, adam: nf.EarlyStopping(restore_best_weights=True),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_answered_with_its_remedy(message):
    with pytest.raises(nf.GraphError, match=message):
        MISTAKES[message](Model(), optim.Adam())
