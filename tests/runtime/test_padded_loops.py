"""A padded loop runs its true iterations only, and masks its rows, however a device drives it."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.backends.cuda import target
from nbflow.compiler.padding.masks import mask_op

ON_A_CARD = [pytest.param("gpu", unrolled, marks=pytest.mark.gpu) for unrolled in (True, False)]

pytestmark = pytest.mark.parametrize(("backend", "unrolled"), [("cpu", False), *ON_A_CARD])


@pytest.fixture(autouse=True)
def unrolling(monkeypatch, unrolled):
    if not unrolled:
        monkeypatch.setattr(target, "_MOST_UNROLLED", 0)


def rows(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def plain(h, row):
    return nf.tanh(h * row + 1)


def nested(h, row):
    return nf.scan(lambda h, x: (nf.tanh(h + x), None), h, row)[0]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell", [plain, nested])
def test_a_short_batch_shares_the_plan_of_a_loop_over_examples(session, compiled, cell, reverse):
    x, first = nf.placeholder(("batch", 3)), nf.variable(rows(3))
    last, hs = nf.scan(lambda h, row: (cell(h, row), h), first, x, reverse=reverse)
    fetches = [last, hs, *nf.grad(nf.sum(last) + nf.mean(hs**2), [first, x])]
    step, reference = (each.compile(fetches) for each in (session, nf.Session("reference")))
    step({x: np.full((16, 3), np.nan)})  # it stays in the rows that a short batch does not visit
    for n in 5, 16, 5:
        for mine, theirs in zip(step({x: rows(n, 3)}), reference({x: rows(n, 3)}), strict=True):
            np.testing.assert_allclose(mine, theirs, rtol=1e-4, atol=1e-5, strict=True)
    assert compiled == [(16, 3)]


def test_a_loop_over_time_masks_a_short_batch_in_its_own_kernels(session, compiled):
    x, w = nf.placeholder((5, "batch", 3)), nf.variable(rows(3, 3))
    first = nf.zeros((x.shape[1], 3))
    last, (before, after) = nf.scan(lambda h, r: (new := nf.tanh(r + h @ w), (h, new)), first, x)
    fetches = [last, before, after, *nf.grad(nf.mean(after @ w * before), [w, x])]
    step, reference = (each.compile(fetches) for each in (session, nf.Session("reference")))
    step({x: np.full((5, 16, 3), np.nan)})
    for n in 7, 16, 7:
        feeds = {x: rows(5, n, 3)}
        for mine, theirs in zip(step(feeds), reference(feeds), strict=True):
            np.testing.assert_allclose(mine, theirs, rtol=1e-4, atol=1e-5, strict=True)
    assert compiled == [(5, 16, 3)]
    nodes = [node for task in step.prepare(feeds)[0].plan.tasks for node in task.nodes]
    assert {node.inputs[0].node.op.name for node in nodes if node.op is mask_op} == {"multiply"}


@pytest.mark.parametrize("reverse", [False, True])
def test_numpy_code_is_called_for_true_rows_only(session, reverse):
    seen = []

    def note(row):
        seen.append(row.item())
        return row

    x, noted = nf.placeholder(("batch",)), nf.numpy_op("note", note)
    step = session.compile(nf.scan(lambda h, row: (h + noted(row), None), 0.0, x, None, reverse)[0])
    for n in 6, 2, 3, 1:
        seen.clear()
        assert step({x: np.arange(n)}) == sum(range(n))
        assert seen == sorted(range(n), reverse=reverse)


def test_a_check_fails_only_in_a_true_iteration(session, compiled):
    x, table = nf.placeholder(("batch",), "int64"), nf.constant([1.0, 2.0, 4.0])
    first = nf.constant(0, "int64")
    step = session.compile(nf.scan(lambda at, by: (at + by, table[at]), first, x)[1])
    assert step({x: [0] * 8}).tolist() == [1] * 8
    assert step({x: [1, 1, 1]}).tolist() == [1, 2, 4]  # a fourth would read table[3]
    with pytest.raises(IndexError, match="index 3"):
        step({x: [1, 2, 1]})
    assert compiled == [(8,)]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_loop_may_have_no_true_iteration(session, compiled, reverse):
    x, divisor = nf.placeholder(("batch",), "int64"), nf.placeholder((), "int64")
    first = nf.constant(7, "int64")
    last, _ = nf.scan(lambda h, row: (h + row * (6 // divisor), None), first, x[1:], None, reverse)
    step = session.compile(last)
    assert step({x: [9, 1, 1, 1], divisor: 2}) == 16
    assert step({x: [9], divisor: 0}) == 7
    assert compiled == [(4,)]
