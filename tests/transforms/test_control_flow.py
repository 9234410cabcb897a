"""Loops and branches."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.compiler.tasks import Repeat, Scatter, walk
from tests.compiler.planning import plan_of


def test_a_scan_with_trees_captures_and_a_plain_zero(session):
    xs, scale = nf.placeholder(("time", 2)), nf.variable(2.0)

    def step(carry, row):
        total = carry["total"] + scale * nf.sum(row[0]) + row[1]
        return {"total": total, "count": carry["count"] + 1}, [total]

    last, (totals,) = nf.scan(step, {"count": 0, "total": 0}, (xs, xs[:, 0]), reverse=True)
    got = session.run([last, totals, nf.grad(last["total"], scale)], {xs: [[1, 2], [3, 4]]})
    assert (got[0], got[1].tolist(), got[2]) == ({"count": 2, "total": 24}, [24, 17], 10)


def test_carries_that_swap_places(session):
    (a, b), _ = nf.scan(lambda pair, _: ((pair[1], pair[0] + pair[1]), None), (0, 1), length=10)
    assert session.run([a, b]) == [55, 89]


def test_a_long_loop_and_its_gradient(session):
    x = nf.placeholder((5000,), "float64")
    last, _ = nf.scan(lambda c, v: (nf.cond(v > 0, lambda: c + v * v, lambda: c), None), 0.0, x)
    data = np.arange(5000.0) % 7 - 3
    total, slope = session.run([last, nf.grad(last, x)], {x: data})
    assert total == (data.clip(0) ** 2).sum()
    np.testing.assert_array_equal(slope, 2 * data.clip(0))


def test_a_scan_keeps_stacks_only_for_a_gradient():
    xs, w = nf.placeholder((9, 4)), nf.placeholder((4, 4))
    last, _ = nf.scan(lambda h, x: (nf.tanh(h @ w + x), None), nf.zeros(4), xs)
    (loop,) = [task for task in walk(plan_of(last).tasks) if isinstance(task, Repeat)]
    assert max(buffer.size for buffer in loop.writes) == 4


def test_a_kernel_stores_its_row_in_the_stack(session):
    def cell(h, x):
        return nf.tanh(h + x), (nf.sum(x), h, x * h)

    xs, data = nf.placeholder((9, 4)), np.random.default_rng(0).normal(size=(9, 4))
    _, stacks = nf.scan(cell, nf.ones(4), xs)
    scatters = [task for task in walk(plan_of(*stacks).tasks) if isinstance(task, Scatter)]
    assert len(scatters) == 1  # of the old carry, which no kernel computes
    wanted = nf.Session("reference").run(stacks, {xs: data})
    for mine, theirs in zip(session.run(stacks, {xs: data}), wanted, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)


@pytest.mark.parametrize(("at", "value", "slope"), [(4, 2, 0.25), (-1, 1, -1)])
def test_only_the_branch_taken_runs(session, at, value, slope):
    x, table = nf.placeholder(()), nf.constant([0.0])
    index = nf.cast(x > 0, "int64") * 99  # out of range exactly when its branch is not taken
    y = nf.cond(x > 0, nf.sqrt, lambda v: table[index] - v, x)
    assert session.run([y, nf.grad(y, x)], {x: at}) == [value, slope]


@pytest.mark.parametrize(("limit", "expected"), [(None, 192), (50, 192), (2, 12), (0, 3)])
def test_a_while_loop(session, limit, expected):
    x = nf.placeholder(())
    y = nf.while_loop(lambda v: v < 100, lambda v: 2 * v, x, limit, warn=False)
    assert session.run(y, {x: 3}) == expected
    if limit is None:
        with pytest.raises(nf.GraphError, match="max_steps"):
            nf.grad(y, x)
    else:
        assert session.run(nf.grad(y, x), {x: 3}) == expected / 3


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: nf.scan(lambda c, v: c, 0.0, x), "return a pair"),
        (lambda x: nf.scan(lambda c, v: (c + v, None), 0.0, x), "shape of init"),
        (lambda x: nf.scan(lambda c, v: ((c, c), None), 0.0, x), "structure of init"),
        (lambda x: nf.scan(lambda c, v: (c, None), 0.0, (x, x.T)), "3 rows in every"),
        (lambda x: nf.cond(x > 0, lambda: x, lambda: x), "one bool"),
        (lambda x: nf.cond(x[0, 0] > 0, lambda: x, lambda: x[0]), "same shape"),
        (lambda x: nf.cond(x[0, 0] > 0, x, x), "needs a function"),
    ],
)
def test_a_mistake_is_explained(mistake, words):
    with pytest.raises(nf.NbflowError, match=words):
        mistake(nf.placeholder((3, 2)))
