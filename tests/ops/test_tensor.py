"""Tensors among Python's and NumPy's protocols: `==`, NumPy's functions, and examples."""

import copy

import numpy as np
import pytest

import nbflow as nf
from nbflow.ops.core.sources import example_feeds

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
A = np.array([[0.3, 0.7, 0.2], [0.9, 0.1, 0.5]], "float32")


def test_equality_is_elementwise(session):
    a, b = nf.constant([1, 2, 3]), nf.placeholder((3,), "int64")
    results = [a == b, ~(a != b), a == [1, 0, 3], np.array([1, 0, 3]) == a, ~(a == 2)]
    results.append(nf.where(a == b, True, False))
    assert session.run(copy.deepcopy(nf.sum(a == a * a))) == 1
    assert [r.tolist() for r in session.run(results, {b: [1, 0, 3]})] == [[True, False, True]] * 6


def test_tensors_of_any_shapes_are_still_found_by_identity():
    a, b, c = nf.placeholder((2,)), nf.placeholder((3,), "float64"), nf.variable(1.0)
    assert [a, b].index(b) == 1
    assert c not in [a, b, None, "c"]
    assert [a, b] == [a, b] != [b, a]
    assert {a: 1, b: 2}[b] == 2
    with pytest.raises(nf.DTypeError, match="floats of one type"):
        nf.mean(a == b)


CALLS = [
    lambda x: np.tanh(x) + np.abs(x) * np.rint(3 * x) + np.arctan2(x, 2) + np.round(x),
    lambda x: (A - x) / (np.float32(2) + x) + A**x + (A[0] < x) + A[1] % x,
    lambda x: A.T @ x + np.dot(x.T, A),
    lambda x: np.sum(x, axis=0) + np.mean(x, 0) + np.amax(x, 0, None, False) + np.prod(x),
    lambda x: np.var(x, 1, None, None, 1, True) + np.std(x, axis=1, ddof=1, keepdims=True),
    lambda x: np.concatenate([x, A], 1) + np.tile(x, 2) + np.repeat(x, 2, axis=1),
    lambda x: np.stack([x, x], axis=-1) * np.expand_dims(np.flip(x, 0), 2),
    lambda x: np.where(x > 0.4, x, 0) + np.clip(x, 0.2, 0.6) + np.zeros_like(x, "float32"),
    lambda x: np.reshape(x, (3, 2), order="C") + np.transpose(x) + np.swapaxes(x, 0, 1),
    lambda x: np.einsum("ij,kj,kl->il", x, A, x, optimize=True) + np.roll(x, 1, 1),
    lambda x: np.linalg.norm(x, None, 1) + np.argmax(x, axis=1) + np.cumsum(x, 1)[:, 1],
    lambda x: np.pad(x, 1, mode="edge") * np.ndim(x) * np.shape(x)[1],
    lambda x: np.split(x, 3, 1)[1] + np.take(x, [2], axis=1) + np.trace(x) + np.any(x > 0.8),
]


@pytest.mark.parametrize("call", CALLS)
def test_numpys_functions_build_ops(call):
    y = call(nf.constant(A))
    assert isinstance(y, nf.Tensor)
    with nf.Session("reference") as session:
        np.testing.assert_allclose(session.run(y), call(A), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (np.cbrt, "no op for np.cbrt"),
        (np.add.reduce, "no op for np.add.reduce"),
        (np.median, "holds no numbers"),
        (np.asarray, "nf.run"),
        (lambda x: np.add(A, x, out=A.copy()), r"a = a \+ x"),
        (lambda x: np.sum(x, 0, "float64"), "no argument dtype"),
        (lambda x: np.reshape(x, -1, order="F"), "no argument order"),
        (lambda x: np.linalg.norm(x, 1), "no argument ord"),
    ],
)
def test_what_numpy_would_do_differently_is_refused(call, words):
    with pytest.raises(nf.DTypeError, match=words):
        call(nf.constant(A))


def test_an_example_gives_the_shape_and_the_type_but_is_no_feed():
    rows = np.ones((5, 3))
    x, y, z = nf.placeholder(example=rows), nf.placeholder(example=[1, 2]), nf.placeholder((3,))
    rows[:] = 0
    assert (x.shape, x.dtype, y.shape, y.dtype) == (("batch", 3), "float32", ("batch",), "int64")
    assert nf.placeholder(example=2.0).shape == ()
    feeds = example_feeds([x + z])
    assert list(feeds) == [x]
    assert nf.run(nf.sum(x), feeds) == 15
    assert nf.run(nf.sum(x), {x: np.ones((2, 3))}) == 6
    with pytest.raises(nf.FeedError):
        nf.run(nf.sum(x))


@pytest.mark.parametrize("shape", [("batch", 4), ("batch",), ("n", "n"), (5, 3, 1)])
def test_an_example_has_to_fit(shape):
    with pytest.raises(nf.ShapeError, match=r"example has the shape \(5, 3\)"):
        nf.placeholder(shape, example=np.ones((5, 3)))


def test_a_series_on_the_left_of_a_tensor():
    series = pytest.importorskip("pandas").Series([1.0, 2.0])
    assert nf.run(series * nf.constant([3.0, 4.0])).tolist() == [3, 8]
