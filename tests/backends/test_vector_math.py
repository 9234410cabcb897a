import numpy as np
import pytest
from scipy import special

import nbflow as nf

SPECIAL = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.5, 89, -87, 709.5, 710, -708, 1e30, -1e30]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"])
def test_within_a_few_units_in_the_last_place(compiled, name, dtype):
    sizes = np.geomspace(1e-30, 1e30, 5001)
    data = np.concatenate([np.linspace(-30, 30, 20_001), sizes, -sizes, SPECIAL]).astype(dtype)
    x = nf.placeholder(data.shape, dtype)
    with np.errstate(all="ignore"):
        exact = getattr(special if name == "erf" else np, name)(data.astype("float64")).astype(
            dtype
        )
    info = np.finfo(dtype)
    computed = compiled.run(getattr(nf, name)(x), {x: data})
    np.testing.assert_allclose(computed, exact, rtol=5 * info.eps, atol=info.smallest_normal)


def test_a_step_leaves_the_floating_point_mode_as_it_found_it(compiled):
    compiled.run(nf.exp(nf.constant([1.0, 2.0])))
    assert np.finfo("float32").smallest_normal / np.float32(4) > 0


@pytest.mark.parametrize("width", [1, 5, 16, 37, 300])
@pytest.mark.parametrize("name", ["max", "min"])
def test_a_nan_anywhere_in_a_row_is_its_extreme(compiled, name, width):
    data = np.random.default_rng(width).normal(size=(width + 3, width)).astype("float32")
    np.fill_diagonal(data, np.nan)
    x = nf.placeholder(data.shape)
    found = compiled.run(getattr(nf, name)(x, 1), {x: data})
    np.testing.assert_array_equal(found, getattr(np, name)(data, 1))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("width", [3, 16, 37, 256, 257, 4096, 4097])
def test_a_softmax_is_right_whether_or_not_it_keeps_its_exponentials(compiled, width, axis):
    data = np.random.default_rng(width).normal(size=(width, 19) if axis == 0 else (19, width))
    x = nf.placeholder(data.shape)
    found = compiled.run(nf.softmax(x, axis), {x: data})
    np.testing.assert_allclose(found, special.softmax(data, axis), rtol=2e-5)


def test_the_approximate_gelu_is_exact_far_into_its_tail(compiled):
    data = np.linspace(-8, 8, 1001, dtype="float32")
    x, exact = nf.placeholder(data.shape), data.astype("float64")
    wanted = exact * special.expit(np.sqrt(8 / np.pi) * (exact + 0.044715 * exact**3))
    np.testing.assert_allclose(compiled.run(nf.gelu(x, True), {x: data}), wanted, rtol=2e-5)
