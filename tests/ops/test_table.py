"""Every row of the op table: its shape, its derivatives, and each back end."""

import importlib
import pkgutil

import numpy as np
import pytest

import nbflow as nf
from nbflow.compiler import passes
from nbflow.ir import dims
from nbflow.ir.graph import Kind, Op
from nbflow.ir.traversal import functions, ordered
from nbflow.transforms.control import whiles
from tests.ops import table

rows = pytest.mark.parametrize("row", table.ROWS, ids=lambda row: row.name)
compiled = pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
TOLERANCE = {"float32": 2e-5, "float64": 1e-11}


def with_derivatives(xs, y, order):
    """`y`, and the derivatives of a curved function of it."""
    results, layer = [y], [y]
    xs = [x for x in xs if x.dtype.kind == "f"]
    for _ in range(order if xs and y.dtype.kind == "f" else 0):
        layer = nf.grad(sum(nf.sum(nf.sin(each)) for each in layer), xs)
        results += layer
    return results


def run(backend, results, xs, arrays):
    with nf.Session(backend) as session:
        return session.run(results, dict(zip(xs, arrays, strict=True)), training=True)


def agree(backend, row, floats, n, order):
    xs, y = row.build(floats)
    results, arrays = with_derivatives(xs, y, order), row.arrays(n, floats)
    try:
        expected = run("reference", results, xs, arrays)
    except nf.ShapeError:
        assert n == 0
        with pytest.raises(nf.ShapeError):
            run(backend, results, xs, arrays)
        return
    for got, wanted in zip(run(backend, results, xs, arrays), expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        scale = max(1, np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=TOLERANCE[floats] * scale)


@rows
@pytest.mark.parametrize("n", [0, 1, 5])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's own, about empty means
def test_the_inferred_shape_is_the_real_one(row, n):
    (xs, y), arrays = row.build(), row.arrays(n)
    try:
        got = run("reference", y, xs, arrays)
    except nf.ShapeError:
        assert n == 0, "only an empty operand may be refused"
        return
    assert got.shape == tuple(dims.substitute(dim, {"n": n}) for dim in y.shape)
    assert got.dtype == y.dtype
    if row.numpy:
        expected = np.asarray(row.numpy(*arrays))
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-14)


@rows
def test_first_and_second_derivatives(row):
    xs, y = row.build()
    if y.dtype.kind != "f" or all(x.dtype.kind != "f" for x in xs):
        with pytest.raises(nf.DTypeError):
            nf.grad(nf.sum(y), xs)
        return
    nf.check_gradients(lambda *xs: nf.sin(row.fn(*xs)), *row.arrays(2), order=2)


@rows
@compiled
def test_a_back_end_agrees_with_the_reference(row, backend):
    agree(backend, row, "float32", 19, order=1)


@rows
@compiled
@pytest.mark.slow
@pytest.mark.parametrize(("n", "order"), [(0, 1), (1, 1), (5, 2)])
def test_a_back_end_agrees_in_float64_at_the_edges(row, backend, n, order):
    agree(backend, row, "float64", n, order)


def test_a_gradient_that_is_a_thousandth_wrong_is_caught():
    @nf.custom_gradient
    def nearly_sine(x):
        return nf.sin(x), lambda g: g * nf.cos(x) * np.array([1, 1.001, 1])

    with pytest.raises(nf.GradientError, match=r"nearly_sine .* argument 0, element \[0, 1\]"):
        nf.check_gradients(nearly_sine, [[0.3, 0.5, 0.7]])


def ops_under(values):
    for node in ordered(values):
        yield node.op
        for body in functions(node).values():
            yield from ops_under(body.results)


def test_every_op_has_a_row():
    from nbflow.ops.core import modes

    used = {modes.track, modes.require_finite}  # these act on a step; see tests/nn and tests/train
    used.add(whiles._backwards_op)  # only a step on the way to a jvp; see tests/transforms
    for row in table.ROWS:
        xs, y = row.build()
        results = with_derivatives(xs, y, 2)
        used.update(ops_under(results))
        used.update(ops_under(passes.expand(passes.specialise([y], {"n": 2}))))
    modules = [
        importlib.import_module(found.name)
        for package in (nf.ops, nf.transforms)
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    records = {op for module in modules for op in vars(module).values() if isinstance(op, Op)}
    assert len(records) > 80
    assert sorted(op.name for op in records - used if op.kind is not Kind.INPUT) == []
