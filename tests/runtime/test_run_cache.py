"""Fetches that are built inside the loop: equal graphs share a step, and no others do."""

import warnings

import numpy as np
import pytest

import nbflow as nf
from nbflow.runtime import run_cache


@pytest.fixture
def session():
    return nf.Session("cpu")


def test_a_slice_in_a_sampling_loop_is_not_compiled_at_each_pass(session, compiled):
    x = nf.placeholder((1, "time"))
    y = nf.cumsum(x, 1)
    for n in range(1, 40):
        assert session.run(y[0, -1] / 0.5, {x: np.ones((1, n))}) == 2 * n
    assert len(compiled) == 3


def test_updates_that_are_built_in_the_loop_train_as_those_built_before(session, compiled):
    x, results = nf.placeholder((3,)), []
    for rebuilt in False, True:
        w, optimizer = nf.variable([1.0, 2.0, 3.0]), nf.optim.Adam(0.1)
        loss = nf.sum((w * x) ** 2)
        once = optimizer.updates(loss)
        for _ in range(20):
            session.run(loss, {x: [1, 2, 1]}, updates=optimizer.updates(loss) if rebuilt else once)
        results += session.read([w])
    np.testing.assert_array_equal(*results)
    assert len(compiled) == 2


@pytest.mark.parametrize(
    "build",
    [
        lambda x, n: x[n],
        lambda x, n: x + np.arange(4) * n,
        lambda x, n: x[0] + nf.constant(np.full(2000, float(n))),
        lambda x, n: 1 / (x * [0.0, 0.0, -0.0, 0.0][n]),
        lambda x, n: nf.constant([1, 1, 1.0, True][n]),
        lambda x, n: x * nf.variable(float(n)),
        lambda x, n: (x, 2 * x)[:: 1 if n < 3 else -1],
        lambda x, n: nf.subtract(*(x, x * x)[:: 1 if n < 3 else -1]),
        lambda x, n: nf.scan(lambda h, row: (h * n + row, h), nf.zeros(()), x)[0],
        lambda x, n: nf.dropout(x, keep_prob=0.5, seed=n),
    ],
)
def test_graphs_that_differ_share_no_step(session, build):
    x, other = nf.placeholder((4,)), nf.Session("cpu")
    feeds = {x: [1, 2, 3, 4]}
    for n in range(4):
        y = build(x, n)
        wanted = other.compile(y, training=True)(feeds)
        np.testing.assert_array_equal(session.run(y, feeds, training=True), wanted, strict=True)


def test_a_tensor_that_is_built_in_the_loop_can_be_fed(session):
    x = nf.placeholder(())
    for n in range(6):
        h = x + 1
        assert session.run(2 * h, {h: 10} if n % 3 == 2 else {x: 1}) == (20 if n % 3 == 2 else 4)


def test_one_warning_names_the_op_that_is_new_at_each_pass(session):
    x = nf.placeholder((5,))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for n in range(24):
            session.run(nf.random_categorical(x / 0.7), {x: np.ones(5)})
            assert n > 15 or not seen
    (message,) = (str(warning.message) for warning in seen)
    assert "because random_categorical is built anew" in message and "x / 0.7" in message


@pytest.mark.filterwarnings("error")
def test_a_new_model_at_each_pass_gets_no_warning(session):
    for n in range(20):
        assert session.run(nf.variable(2.0) * n) == 2 * n


def test_tensors_that_come_again_are_not_described_again(session, monkeypatch):
    x, described, describe = nf.placeholder(()), [], run_cache._described
    monkeypatch.setattr(run_cache, "_described", lambda *a: described.append(1) or describe(*a))
    for y in [x + 1 for _ in range(3)] * 5:
        assert session.run(y, {x: 1}) == 2
    assert len(described) == 2


def test_predict_reuses_the_step_of_an_equal_fetch(session, compiled):
    x = nf.placeholder(("batch", "time"))
    y = nf.cumsum(x * nf.variable(2.0), 1)
    trainer = nf.Trainer(nf.mean(y), nf.optim.SGD(), session=session, quiet=True)
    for n in range(1, 20):
        assert trainer.predict(y[:, -1], {x: np.ones((1, n))}).tolist() == [2 * n]
    assert len(compiled) == 3
