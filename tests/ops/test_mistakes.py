"""A mistake fails on its own line, with the operands, their lines and a remedy."""

import numpy as np
import pytest

import nbflow as nf


def test_a_shape_error_names_both_operands_and_their_lines():
    h = nf.placeholder(("batch", 3))
    w = nf.variable(np.zeros((4, 2)))
    with pytest.raises(nf.ShapeError) as caught:
        h @ w
    headline, first, second, remedy = str(caught.value).splitlines()
    assert headline == "matmul needs equal inner sizes, but h is (batch, 3) and w is (4, 2)."
    assert first.endswith('h = nf.placeholder(("batch", 3))')
    assert second.endswith("w = nf.variable(np.zeros((4, 2)))")
    assert remedy == "Give w 3 rows."


def test_a_misfit_of_fed_sizes_names_the_defining_line(session):
    a, b = nf.placeholder((2, "k")), nf.placeholder(("m", 2))
    y = nf.relu(a @ b) + 1
    with pytest.raises(nf.ShapeError, match=r"(?s)matmul needs.*y = nf.relu\(a @ b\)"):
        session.run(y, {a: np.ones((2, 3)), b: np.ones((4, 2))})


def test_a_softmax_before_the_cross_entropy_is_a_warning():
    with pytest.warns(UserWarning, match="applies the softmax itself"):
        nf.softmax_cross_entropy(nf.softmax(nf.ones((2, 3))), [0, 1])


def p(*shape, dtype=None):
    return nf.placeholder(shape, dtype)


MISTAKES = [
    (lambda: nf.ones((2, 3)) @ nf.eye(2), nf.ShapeError, "the ones result is .* the eye result"),
    (lambda: nf.mean_squared_error(p("n", 1), p("n")), nf.ShapeError, "Reshape one of them"),
    (lambda: nf.sigmoid_cross_entropy(p(4), p(4, 1)), nf.ShapeError, "of one shape"),
    (lambda: p(2) + p(2, dtype="float64"), nf.DTypeError, "nf.cast"),
    (lambda: nf.where(p(2) is p(2), 1, 0), nf.DTypeError, "nf.equal"),
    (lambda: bool(p() > 0), nf.DTypeError, "nf.cond"),
    (lambda: p(3)[3], IndexError, "from -3 to 2"),
    (lambda: p(3)[0, 0], nf.ShapeError, "Drop an index"),
    (lambda: p(3)[p(3) > 0], nf.DTypeError, "nf.where"),
    (lambda: p(3)[p(2)], nf.DTypeError, "integer indices"),
    (lambda: p(3)[p(dtype="int64") :], nf.DTypeError, "nf.arange"),
    (lambda: p(3)[::0], nf.GraphError, "cannot be 0"),
    (lambda: p(3).__setitem__(0, 1), nf.DTypeError, "nf.scatter"),
    (lambda: nf.split(p(5), 2), nf.ShapeError, "2 equal parts"),
    (lambda: nf.stack([p(2), p(3)]), nf.ShapeError, "one shape"),
    (lambda: nf.concatenate([p(2, 3), p(2, 4)]), nf.ShapeError, "only along axis 0"),
    (lambda: nf.pad(p(2), -1), nf.GraphError, "Slice instead"),
    (lambda: nf.einsum("ij,jk", p(2, 3), p(4, 5)), nf.ShapeError, "the letter j"),
    (lambda: nf.einsum("ij->k", p(2, 3)), nf.GraphError, "operands' letters"),
    (lambda: nf.conv2d(p("n", 8, 8), p(4, 1, 3, 3)), nf.ShapeError, r"x\[:, None\]"),
    (lambda: nf.conv2d(p("n", 8, 8, 3), p(4, 3, 3, 3)), nf.ShapeError, "nf.moveaxis"),
    (lambda: nf.conv2d(p(1, 1, 2, 2), p(1, 1, 3, 3)), nf.ShapeError, "Add padding"),
    (lambda: nf.conv2d(p(1, 1, 4, 4), p(1, 1, 3, 3), stride=0), nf.GraphError, "stride"),
    (lambda: nf.max_pool2d(p(1, 1, 4, 4), 2, padding=2), nf.GraphError, "less padding"),
    (lambda: nf.dropout(p(2), keep_prob=0), nf.GraphError, "keep_prob=0.8"),
    (lambda: nf.attention(p(2, 3), p(2, 4), p(2, 4)), nf.ShapeError, "one depth"),
    (lambda: nf.attention(p(2, 3), p(2, 3), p(2, 3), p(2, 2)), nf.DTypeError, "mask of bools"),
    (lambda: nf.layer_norm(p(2, 3), p(2), p(2)), nf.ShapeError, "last axis"),
    (lambda: nf.bias_add(p(2, 3), p(2)), nf.ShapeError, "last axis"),
    (lambda: nf.softmax_cross_entropy(p(2, 3), p(2)), nf.DTypeError, "int64"),
    (lambda: nf.grad(p(2), p(2)), nf.ShapeError, "upstream"),
    (lambda: nf.optim.SGD(0.1).updates(nf.sum(p(2))), nf.GraphError, "No trainable variable"),
    (lambda: nf.nn.Dense(3, 0.5), nf.GraphError, "outputs"),
    (lambda: nf.nn.BatchNorm(3)(p(2, 4, 3)), nf.ShapeError, "axis 1"),
    (lambda: nf.nn.LSTM(3, 2)(p(2, 3)), nf.ShapeError, "batch, time, features"),
]


@pytest.mark.parametrize(("mistake", "kind", "words"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_explained(mistake, kind, words):
    with pytest.raises(kind, match=words) as caught:
        mistake()
    assert isinstance(caught.value, nf.NbflowError)
