"""Linear algebra, sorting, segments and special functions, beyond what the op table checks."""

import numpy as np
import pytest
from scipy import special

import nbflow as nf

SINGULAR = [[1.0, 2.0], [2.0, 4.0]]
FAILING = {
    "solve": (lambda a: nf.linalg.solve(a, [1.0, 1.0]), "singular"),
    "inv": (lambda a: nf.linalg.inv(a), "singular"),
    "cholesky": (lambda a: nf.linalg.cholesky(a), "not positive definite"),
    "solve_triangular": (lambda a: nf.linalg.solve_triangular(a - 1, [1.0, 1.0]), "singular"),
    "slogdet": (lambda a: nf.grad(nf.sum(nf.linalg.slogdet(a)[1]), a), "singular"),
}


@pytest.mark.parametrize("name", FAILING)
def test_a_bad_matrix_names_the_line_and_commits_nothing(session, name):
    (fn, problem), a, steps = FAILING[name], nf.placeholder(("n", 2, 2)), nf.variable(0.0)
    step = session.compile(fn(a), updates={steps: steps + 1})
    with pytest.raises(
        np.linalg.LinAlgError, match=rf"(?s){name} met .* {problem}.*nf.linalg.{name}"
    ):
        step({a: [3 * np.eye(2), SINGULAR]})
    assert session.run(steps) == 0
    assert np.isfinite(step({a: [3 * np.eye(2)]})).all()
    assert session.run(steps) == 1


def test_a_matrix_that_is_not_finite_gives_nan_and_spoils_no_other(session):
    a = nf.constant([[[np.inf, 0], [0, np.nan]], [[4, 0], [0, 4]]])
    for y in session.run([nf.linalg.svd(a).S, nf.linalg.eigh(a)[0], nf.linalg.inv(a)]):
        assert np.isnan(y[0]).any()
        assert np.isfinite(y[1]).all()


def test_gradients_at_singular_matrices_and_at_ties():
    a, rank_one = nf.constant(SINGULAR), nf.constant(np.diag([0.0, 0.0, 2.0]))
    assert nf.run(nf.grad(nf.linalg.det(a), a)) == pytest.approx(np.array([[4, -2], [-2, 1]]))
    for top in (nf.linalg.eigh(rank_one)[1][:, -1], nf.linalg.svd(rank_one).U[:, 0]):
        assert np.isfinite(nf.run(nf.grad(top[0] * top[2], rank_one))).all()


def test_the_gradient_for_a_symmetric_matrix_is_symmetric():
    given = np.array([[2.0, 0.5], [0.5, 1.0]])
    a = nf.constant(given, "float64")
    logarithms = [nf.log(nf.diagonal(nf.linalg.cholesky(a))) * 2, nf.log(nf.linalg.eigh(a)[0])]
    for slope in nf.run([nf.grad(nf.sum(y), a) for y in logarithms]):
        np.testing.assert_allclose(slope, np.linalg.inv(given))
    nf.check_gradients(nf.linalg.cholesky, given)


@pytest.mark.parametrize("size", [9, 80])
@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8", "bool"])
def test_sorting_is_stable_with_nan_largest(session, size, dtype):
    ends = {"float32": [np.nan, np.inf, -np.inf, -0.0], "int64": [-(2**63), 2**63 - 1]}
    x = np.random.default_rng(0).choice(np.array([*ends.get(dtype, []), 0, 1], dtype), (3, size))
    up, (values, down) = session.run([nf.argsort(x), nf.top_k(x, size - 1)])
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    np.testing.assert_array_equal(up, np.argsort(ranks, kind="stable"))
    np.testing.assert_array_equal(down, np.argsort(-ranks, kind="stable")[:, :-1])
    np.testing.assert_array_equal(values, np.take_along_axis(x, down, 1), strict=True)


@pytest.mark.parametrize(
    "op", [nf.segment_sum, nf.segment_mean, nf.segment_max, nf.segment_softmax]
)
@pytest.mark.parametrize("wrong", [-1, 2])
def test_a_segment_id_out_of_range_is_an_error(session, op, wrong):
    with pytest.raises(IndexError, match=f"{op.__name__} was given the segment id {wrong}"):
        session.run(op([1.0, 2.0], [0, wrong], 2))


def test_each_segment_has_a_softmax_of_its_own_scale(session):
    got = session.run(nf.segment_softmax([1e30, -1e30, -np.inf, -1e30], [0, 1, 2, 1], 4))
    assert got.tolist() == [1, 0.5, 0, 0.5]


def trigamma(x):
    return nf.grad(nf.sum(nf.digamma(x)), x)


SPECIAL = {
    "lgamma": (nf.lgamma, special.gammaln),
    "digamma": (nf.digamma, special.digamma),
    "trigamma": (trigamma, lambda x: special.polygamma(1, x)),
    "erfinv": (nf.erfinv, special.erfinv),
}


@pytest.mark.parametrize("name", SPECIAL)
@pytest.mark.parametrize(("dtype", "error"), [("float32", 3e-7), ("float64", 1e-12)])
def test_special_functions_have_scipys_values_everywhere(session, name, dtype, error):
    (ours, theirs), limits = SPECIAL[name], np.finfo(dtype)
    wide, near_one = np.geomspace(1e-15, 1e30, 91), 1 - np.geomspace(limits.eps, 0.5, 40)
    ends = [0, 1, 2, -1, -3, np.inf, np.nan]
    below = -near_one[near_one < 0.99] if name == "digamma" else -near_one  # SciPy loses its pole
    x = np.concatenate([wide, near_one, below, np.arange(-20.25, 20), ends]).astype(dtype)
    expected = theirs(x.astype(float)).astype(dtype)
    got = session.run(ours(nf.constant(x, dtype)))
    np.testing.assert_allclose(got, expected, rtol=error, atol=2e-14 * (name != "erfinv"))


def test_logaddexp_of_infinities(session):
    a, b = nf.constant([-np.inf, np.inf, -np.inf, 3e38]), nf.constant([-np.inf, np.inf, 0, -3e38])
    y, slope = session.run([y := nf.logaddexp(a, b), nf.grad(nf.sum(y), a)])
    assert y.tolist() == pytest.approx([-np.inf, np.inf, 0, 3e38])
    assert slope.tolist() == [0.5, 0.5, 0, 1]


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_multiplies_pairs_as_complex_numbers(interleaved):
    x, at = np.random.default_rng(0).normal(size=(2, 2, 3, 4)), np.array([[0, 1, 2], [5, 7, 9]])
    real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * at[:, None, :, None] / [1, 100])
    got = nf.run(nf.rotary(x, at, interleaved=interleaved))
    np.testing.assert_allclose(got[..., real] + 1j * got[..., imaginary], turned, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_and_products_are_finite_wherever_numpys_are(session, dtype):
    most = np.finfo(dtype).max * 0.9
    big = most**0.7
    sums = np.tile([-most, most, most, -most], 9).astype(dtype)
    products = np.array([[1 / big, big, big, 1 / big] * 9, [0] + [-big] * 35], dtype)
    x, y = nf.placeholder(sums.shape, dtype), nf.placeholder(products.shape, dtype)
    got = session.run([nf.cumsum(x), nf.cumprod(y, 1), nf.prod(y, 1)], {x: sums, y: products})
    for ours, theirs in zip(
        got, [sums.cumsum(), products.cumprod(1), products.prod(1)], strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5 if dtype == "float32" else 1e-11)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nf.linalg.inv(nf.ones((2, 3))), "square matrices"),
        (lambda: nf.linalg.qr(nf.ones(3)), "needs a matrix"),
        (lambda: nf.linalg.qr(nf.eye(2), "complete"), "reduced decomposition only"),
        (lambda: nf.linalg.solve(nf.ones((4, 3, 3)), nf.ones((4, 3))), "a stack of vectors"),
        (lambda: nf.linalg.svd(nf.ones((2, 3)), full_matrices=True), "reduced"),
        (lambda: nf.top_k(nf.ones(3), 4), "k from 0 up to the size"),
        (lambda: nf.segment_sum(nf.ones(3), [0, 1], 2), "one id for each row"),
        (lambda: nf.segment_sum(nf.ones(2), [0.0, 1.0], 2), "integer ids"),
        (lambda: nf.segment_sum(nf.ones(2), [0, 1], nf.constant(2)), "before it runs"),
        (lambda: nf.rotary(nf.ones((2, 3))), "even depth"),
        (lambda: nf.rotary(nf.ones((1, 4)), [0, 1]), "one position for each step"),
        (lambda: nf.rotary(nf.ones((3, 4)), [0, 1]), "one position for each step"),
        (lambda: nf.random_integers(2, 5, 5), "low < high"),
        (lambda: nf.random_integers(2, 0, 300, dtype="uint8"), "does not fit in uint8"),
        (lambda: nf.run(nf.random_integers(2, nf.constant(0))), "low < high"),
        (lambda: nf.run(nf.random_categorical([-np.inf, -np.inf])), "nothing but -inf"),
        (lambda: nf.dropout(nf.ones(2), 0.5), "1 - keep_prob"),
        (lambda: nf.arange(10**12), "at most 2"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(nf.NbflowError, match=message):
        call()


def test_onnxruntime_runs_what_onnx_has_and_the_rest_is_refused(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    x, rows = nf.placeholder((2, 2), name="x"), np.float32([[1, 5], [3, 4]])
    nf.export_onnx(
        path := tmp_path / "m.onnx", {"a": nf.linalg.det(x), "b": nf.segment_max(x, [0, 0], 1)}
    )
    det, largest = onnxruntime.InferenceSession(path).run(None, {"x": rows})
    assert (det, largest.tolist()) == (pytest.approx(-11), [[3, 5]])
    with pytest.raises(nf.NbflowError, match=r"(?s)no counterpart.*lgamma.*inv"):
        nf.export_onnx(path, {"y": nf.linalg.inv(nf.lgamma(x))})
