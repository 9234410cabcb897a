"""Ops at the ends of each type's range give NumPy's result, and casts have one defined result."""

import numpy as np
import pytest

import nbflow as nf
from tests.backends.conftest import compiled  # noqa: F401 (a fixture)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's own
FLOATS, INTEGERS = ["float32", "float64"], ["int32", "int64", "uint8"]


def extremes(dtype):
    if dtype in INTEGERS:
        ends = np.iinfo(dtype)
        whole = [ends.min, ends.min + 1, -7, -1, 0, 1, 2, 7, ends.max - 1, ends.max]
        return np.array([n for n in whole if n >= ends.min], dtype)
    ends = np.finfo(dtype)
    overflow = np.log(ends.max) + np.array([-0.01, 0.3, 0.68, 1])
    sizes = [0, ends.tiny * 8, 1e-20, 0.5, 1 - ends.epsneg, 1, 2.5, 39, 41, *overflow, 255.5, 256]
    sizes += [
        2.0**31 - 128,
        2.0**31,
        2.0**63,
        np.sqrt(ends.max) * 4,
        ends.max / 3,
        ends.max,
        np.inf,
    ]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def agree(session, names, *arrays):
    xs = [nf.placeholder(array.shape, array.dtype) for array in arrays]
    ys = {name: getattr(nf, name)(*xs) for name in names.split()}
    for name, got in session.run(ys, dict(zip(xs, arrays, strict=True))).items():
        expected = getattr(np, name)(*arrays)
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, expected, rtol=2e-5, atol=1e-37, err_msg=name)
        else:
            np.testing.assert_array_equal(got, expected, err_msg=name)


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_floats(session, dtype):
    values = extremes(dtype)
    agree(session, "abs sign floor ceil round sqrt exp expm1 log log1p log2 log10", values)
    agree(session, "sin cos tan sinh cosh tanh arcsin arccos arctan arctanh", values)
    pairs = np.meshgrid(values, values)
    agree(session, "divide floor_divide remainder power arctan2 maximum minimum", *pairs)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_round_and_division_never_traps(session, dtype):
    values = extremes(dtype)
    agree(session, "abs negative square sign", values)
    agree(session, "add subtract multiply floor_divide remainder", *np.meshgrid(values, values))


def test_the_slope_of_an_angle_far_from_1(session):
    a, b = nf.constant([1e-30, 1e30, 1.0]), nf.constant([1e-30, 1e30, np.inf])
    slope = session.run(nf.grad(nf.sum(nf.arctan2(a, b)), a))
    np.testing.assert_allclose(slope, [5e29, 5e-31, 0], rtol=1e-5)


def test_the_slopes_of_arcsin_and_arccos_at_the_ends(session):
    x = nf.constant([-1.0, 0.6, 1.0])
    rising, falling = session.run([nf.grad(nf.sum(f(x)), x) for f in (nf.arcsin, nf.arccos)])
    np.testing.assert_allclose([rising, -falling], [[np.inf, 1.25, np.inf]] * 2, rtol=1e-6)


def test_the_slope_of_silu_far_from_0(session):
    x = nf.constant([-3e38, -1e8, 1e8, 3e38])
    assert session.run(nf.grad(nf.sum(nf.silu(x)), x)).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_rounding_keeps_every_digit_of_an_integer(dtype):
    values = extremes(dtype)
    for got in nf.run([nf.floor(values), nf.ceil(values), nf.round(nf.constant(values))]):
        np.testing.assert_array_equal(got, values, strict=True)


def saturated(value, dtype):
    ends = np.iinfo(dtype)
    return 0 if np.isnan(value) else int(min(max(float(value), ends.min), ends.max))


@pytest.mark.parametrize("source", FLOATS)
def test_a_cast_to_integers_saturates_on_every_processor(compiled, source):  # noqa: F811
    values = extremes(source)
    x = nf.placeholder(values.shape, source)
    casts = {dtype: [nf.cast(x, dtype), nf.cast(-1.5, dtype)] for dtype in INTEGERS}
    expected = {dtype: [saturated(v, dtype) for v in [*values, -1.5]] for dtype in INTEGERS}
    with nf.Session("reference") as reference:
        for each in (compiled, reference):
            got = each.run(casts, {x: values})
            assert {dtype: np.hstack(parts).tolist() for dtype, parts in got.items()} == expected


def test_data_is_not_rounded_on_its_way_to_integers():
    assert nf.run(nf.cast(np.array([2.0**24 + 1]), "int64")) == [2**24 + 1]


def test_data_that_the_default_float_cannot_hold_is_a_warning():
    with pytest.warns(UserWarning, match="1e.300 becomes infinite in float32"):
        nf.constant([np.inf, 1e300])


@pytest.mark.parametrize(
    ("build", "kind", "words"),
    [
        (lambda: nf.broadcast_to(nf.variable(1.0), (2**40, 2**40)), nf.ShapeError, "2..40 elem"),
        (lambda: nf.zeros((0, 2**70)), nf.ShapeError, "2..40 elements"),
        (lambda: nf.ones((1,) * 70), nf.ShapeError, "at most 32 axes"),
        (lambda: nf.arange(10**12), nf.OutOfMemoryError, "1,000,000,000,000 elements"),
        (lambda: nf.linspace(0, 1, 10**12), nf.OutOfMemoryError, "at most 2..32"),
        (lambda: nf.nn.Dense(10**6, 10**6), nf.OutOfMemoryError, "at most 2..32"),
        (lambda: nf.nn.LayerNorm(10**12), nf.OutOfMemoryError, "at most 2..32"),
    ],
)
def test_a_tensor_past_the_limits_is_refused_at_its_line(build, kind, words):
    with pytest.raises(kind, match=f"(?s){words}.*test_ranges_of_types.py"):
        build()


def test_the_limit_holds_for_fed_sizes():
    x = nf.placeholder(("n",))
    with pytest.raises(nf.ShapeError, match=r"2\*\*40 elements"):
        nf.run(nf.sum(x[:, None, None] * x[:, None] * x), {x: np.ones(2**14)})


@pytest.mark.parametrize("dtype", FLOATS)
def test_whole_powers_have_whole_logarithms(dtype):
    powers = np.arange(-40, 41)
    with nf.Session("cpu") as session:
        assert np.array_equal(session.run(nf.log2(nf.constant(2.0**powers, dtype))), powers)
