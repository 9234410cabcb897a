"""Schedules and settings. The update rules are compared with PyTorch's in `tests/nn`."""

import numpy as np
import pytest

import nbflow as nf
from nbflow import optim


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (optim.linear(4, end=0.2), [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (optim.cosine(3), [1, 0.75, 0.25, 0, 0, 0]),
        (optim.exponential(0.25, 2), [1, 0.5, 0.25, 0.125, 0.0625, 0.03125]),
        (optim.exponential(0.5, 2, staircase=True), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (optim.warmup(2, then=optim.linear(2)), [0.5, 1, 1, 0.5, 0, 0]),
    ],
)
def test_a_schedule_scales_each_step(session, schedule, factors):
    w = nf.variable(0.0)
    step = session.compile(w, updates=optim.SGD(2.0, schedule=schedule).updates(-w))
    np.testing.assert_allclose(np.diff([step() for _ in range(7)]) / 2, factors, atol=1e-6)


def test_the_learning_rate_can_be_assigned(session):
    w, sgd = nf.variable(0.0), optim.SGD(1.0)
    step = session.compile([], updates=sgd.updates(-w))
    step()
    session.assign(sgd.lr, 0.25)
    step()
    assert session.run(w) == 1.25


def test_only_the_chosen_variables_are_trained():
    first, second = nf.nn.Dense(2, 2), nf.nn.Dense(2, 1)
    sgd = optim.SGD(0.1)
    updates = sgd.updates(nf.sum(second(first(nf.ones((1, 2))))), second)
    assert set(updates) == {second.weight, second.bias, sgd.count}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: optim.Adam(-1), "lr is a finite number from 0 up"),
        (lambda: optim.Adam(optim.cosine(10)), "schedule=nf.optim.cosine"),
        (lambda: optim.Adam(betas=(0.9, 1)), "below 1"),
        (lambda: optim.SGD(0.1, nesterov=True), "needs momentum"),
        (lambda: optim.cosine(0), "above 0"),
    ],
)
def test_a_bad_setting(make, words):
    with pytest.raises(nf.GraphError, match=words):
        make()


def test_assigning_a_setting_reaches_a_trainer_and_is_refused_for_a_bare_step():
    w, sgd = nf.variable(0.0), optim.SGD(9.0)
    sgd.lr = 1
    trainer = nf.Trainer(-w, sgd, session=nf.Session("reference"))
    trainer.fit()
    sgd.lr *= 2
    trainer.fit()
    sgd.group(w, lr_scale=2).clip_norm = 0.5
    trainer.fit()
    assert trainer.session.run(w) == pytest.approx(1 + 2 + 2)
    (bare := optim.SGD()).updates(-w)
    with pytest.raises(nf.GraphError, match=r"session.assign\(optimizer.lr, rate\)"):
        bare.lr = 0.5


def test_a_shared_adam_starts_afresh_for_new_variables_and_saves_both_counts(tmp_path):
    def stages():
        a, b, adam = nf.variable(0.0, name="a"), nf.variable(0.0, name="b"), optim.Adam(0.1)
        session = nf.Session("reference")
        return [nf.Trainer(loss, adam, session=session) for loss in (-a, -a - b)]

    (first, second), (_, loaded) = stages(), stages()
    first.fit(steps=50)
    second.fit(steps=5)
    nf.save(tmp_path / "run", second)
    nf.load(tmp_path / "run", loaded)
    loaded.fit(steps=5)
    assert loaded.session.run(loaded.variables()) == pytest.approx({"a": 6, "b": 1}, rel=1e-4)


@pytest.mark.parametrize(
    ("habit", "remedy"),
    [
        (lambda net: optim.Adam(net.variables()), "is the learning rate, not the variables"),
        (lambda net: optim.SGD(net.variables().values(), lr=0.1), "give variables= to nf.Trainer"),
        (lambda net: optim.Adam(learning_rate=0.1), "Use lr="),
        (lambda net: optim.lr_scheduler, "Give the optimiser a schedule="),
        (lambda net: optim.Adam().zero_grad(), "takes whole steps"),
        (lambda net: optim.Adam().param_groups, "optimizer.group"),
    ],
)
def test_a_habit_is_answered_at_its_line(habit, remedy):
    with pytest.raises(nf.NbflowError, match=f"(?s)(?=.*test_optimizer.py, line)(?=.*{remedy})"):
        habit(nf.nn.Dense(2, 2))
