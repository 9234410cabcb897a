"""Every row of the op table under `vmap`, under `jvp`, and cut into batches."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.ir.traversal import everywhere, ordered
from nbflow.ops.random import draw_op
from nbflow.transforms.rows import row_axes
from tests.ops import table

COPIES = 2


def draws(row):
    return any(node.op is draw_op for node in everywhere(ordered([row.build()[1]])))


def has_slope(row):
    xs, y = row.build()
    return y.dtype.kind == "f" and any(x.dtype.kind == "f" for x in xs)


def over(rows):
    return pytest.mark.parametrize("row", list(rows), ids=lambda row: row.name)


def run(results, xs, arrays, backend="reference", training=False):
    with nf.Session(backend) as session:
        return session.run(results, dict(zip(xs, arrays, strict=True)), training=training)


def stacked(row, n):
    random = np.random.default_rng(n)
    return [np.stack([x.array(random, n, "float64") for _ in range(COPIES)]) for x in row.inputs]


def derivatives(fn, *xs):
    """The result, and if it has them, a gradient and a tangent."""
    y, floats = fn(*xs), [x for x in xs if x.dtype.kind == "f"]
    if y.dtype.kind != "f" or not floats:
        return [y]
    return [y, nf.jvp(y, floats, [nf.cos(x) for x in floats]), *nf.grad(nf.sum(nf.sin(y)), floats)]


def assert_vmap_is_a_loop(row, axes, backend, n=3):
    """Derivatives are taken both inside `vmap` and outside it."""
    wholes = [x if axis == 0 else x[0] for x, axis in zip(stacked(row, n), axes, strict=True)]
    xs = [
        nf.placeholder(("copies",) * (axis == 0) + each.shape, each.dtype or "float64")
        for each, axis in zip(row.inputs, axes, strict=True)
    ]
    inside = nf.vmap(lambda *rows: derivatives(row.fn, *rows), axes)(*xs)
    outside = derivatives(nf.vmap(row.fn, axes), *xs)
    inside, outside = run([inside, outside], xs, wholes, backend)
    one = row.build()[0]
    results = derivatives(row.fn, *one)
    copies = [
        run(results, one, [x[k] if axis == 0 else x for x, axis in zip(wholes, axes, strict=True)])
        for k in range(COPIES)
    ]
    summed = [
        False,
        False,
        *(a is None for x, a in zip(xs, axes, strict=True) if x.dtype.kind == "f"),
    ]
    for got, total, *parts, shared in zip(inside, outside, *copies, summed, strict=False):
        np.testing.assert_allclose(got, np.stack(parts), rtol=1e-9, atol=1e-10, strict=True)
        np.testing.assert_allclose(total, got.sum(0) if shared else got, rtol=1e-9, atol=1e-10)


@over(row for row in table.ROWS if not row.random)
def test_vmap_is_a_loop_over_rows(row):
    assert_vmap_is_a_loop(row, (0,) * len(row.inputs), "reference")


@over(row for row in table.ROWS if len(row.inputs) > 1)
@pytest.mark.slow
def test_vmap_over_one_operand_shares_the_others(row):
    for mapped in range(len(row.inputs)):
        axes = tuple(0 if k == mapped else None for k in range(len(row.inputs)))
        assert_vmap_is_a_loop(row, axes, "reference")


@over(row for row in table.ROWS if not row.random and row.numpy is None)
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_back_end_agrees_under_vmap(row, backend):
    assert_vmap_is_a_loop(row, (0,) + (None,) * (len(row.inputs) - 1), backend)


@over(table.ROWS)
@pytest.mark.slow
def test_vmap_nests_and_takes_no_rows(row):
    wholes = [np.stack([x, x[::-1]]) for x in stacked(row, 2)]
    xs = [nf.placeholder(("a", "b", *x.shape), x.dtype or "float64") for x in row.inputs]
    twice = nf.vmap(nf.vmap(row.fn))(*xs)
    got, once = run([twice, nf.vmap(row.fn)(*(x[0] for x in xs))], xs, wholes)
    if row.random:
        assert len({each.tobytes() for part in got for each in part}) == 2 * COPIES
    else:
        np.testing.assert_allclose(got, np.stack([once, once[::-1]]), rtol=1e-12, strict=True)
    assert run(twice, xs, [x[:, :0] for x in wholes]).shape == (2, 0, *got.shape[2:])


@over(filter(has_slope, table.ROWS))
@pytest.mark.slow
def test_jvp_is_the_transpose_of_grad_to_the_second_order(row):
    (xs, y), arrays = row.build(), row.arrays(3)
    floats = [x for x in xs if x.dtype.kind == "f"]
    tangents = [nf.stop_gradient(nf.cos(3 * x)) for x in floats]
    weights, y = nf.stop_gradient(nf.cos(2 * y)), nf.sin(y)

    def along(slopes):
        return sum(nf.sum(slope * t) for slope, t in zip(slopes, tangents, strict=True))

    forward, backward = nf.jvp(y, floats, tangents), nf.grad(y, floats, weights)
    first = nf.sum(forward * weights), along(backward)
    second = [nf.jvp(x, floats, tangents) for x in first] + [
        along(nf.grad(x, floats)) for x in first
    ]
    for same in run([first, second], xs, arrays, training=True):
        np.testing.assert_allclose(same, same[-1], rtol=1e-9, atol=1e-10)


@over(
    row for row in table.ROWS if not draws(row) and any(x.shape[:1] == ("n",) for x in row.inputs)
)
@pytest.mark.slow
def test_whatever_is_said_to_keep_rows_apart_can_be_run_in_parts(row):
    (xs, y), arrays = row.build(), row.arrays(5)
    batched = [x for x in xs if x.shape[:1] == ("n",)]
    apart = {v: a for v, a in row_axes(derivatives(row.fn, *xs), batched).items() if a is not None}
    if any("n" in x.shape[1:] for x in xs):
        assert row_axes([y], batched)[y] is None
        return
    parts = [
        run(
            list(apart),
            xs,
            [a[cut] if x in batched else a for x, a in zip(xs, arrays, strict=True)],
        )
        for cut in (slice(None), slice(2), slice(2, None))
    ]
    for axis, whole, *halves in zip(apart.values(), *parts, strict=True):
        np.testing.assert_allclose(np.concatenate(halves, axis), whole, rtol=1e-9, atol=1e-12)
