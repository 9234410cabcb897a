"""Which graphs may be cut into batches, and along which axis."""

import pytest

import nbflow as nf
from nbflow import nn
from nbflow.transforms.rows import row_axes


def first(x):
    return x[:, 0]


def over_time(x):
    return nf.scan(lambda h, row: (h + row, h), nf.zeros_like(first(x)), nf.swapaxes(x, 0, 1))[1]


CASES = {
    "dense": (lambda x: nn.Dense(4, 2)(x), 0),
    "time first": (over_time, 1),
    "merged with time": (lambda x: x.reshape(-1, 4), 0),
    "lstm": (lambda x: nn.LSTM(4, 3)(x), 0),
    "attention": (lambda x: nn.MultiHeadAttention(4, heads=2)(x), 0),
    "convolution": (lambda x: nf.max_pool1d(nn.Conv1D(4, 2, 3)(nf.swapaxes(x, 1, 2)), 2), 0),
    "batch norm in inference": (lambda x: nn.BatchNorm(4)(first(x)), 0),
    "noise": (lambda x: x + nf.random_normal(x.shape), 0),
    "picked by row": (lambda x: first(x)[nf.arange(x.shape[0]), nf.argmax(first(x), 1)], 0),
    "sorted in time": (lambda x: nf.sort(x, 1), 0),
    "running sum in time": (lambda x: nf.cumsum(x, 1), 0),
    "a stack of matrices": (lambda x: nf.linalg.inv(nf.swapaxes(x, 1, 2) @ x), 0),
    "vmap": (nf.vmap(lambda row: nf.grad(nf.logsumexp(row), row), out_axes=2), 2),
    "merged after time": (lambda x: nf.swapaxes(x, 0, 1).reshape(-1, 4), None),
    "a loop over rows": (lambda x: nf.scan(lambda h, row: (h + row, h), x[0], x)[1], None),
    "centred": (lambda x: x - nf.mean(x, 0), None),
    "by the count": (lambda x: x / x.shape[0], None),
    "numbered": (lambda x: nf.arange(x.shape[0]) * nf.sum(x, (1, 2)), None),
    "reversed": (lambda x: x[::-1], None),
    "rolled": (lambda x: nf.roll(x, 1, 0), None),
    "sorted rows": (lambda x: nf.sort(x, 0), None),
    "running sum of rows": (lambda x: nf.cumsum(x, 0), None),
    "one matrix": (lambda x: nf.linalg.qr(first(x))[0], None),
    "a branch on all rows": (lambda x: nf.cond(nf.sum(x) > 0, nf.sin, nf.cos, x), None),
    "numpy": (nf.numpy_op("unknown", lambda x: x), None),
}


@pytest.mark.parametrize("name", CASES)
def test_the_axis_of_the_rows_is_derived(name):
    (build, axis), x = CASES[name], nf.placeholder(("batch", "time", 4))
    assert row_axes([y := build(x)], [x])[y] == axis


def test_what_does_not_depend_on_the_rows_is_left_out():
    x, w = nf.placeholder((None, 4)), nf.variable([1.0] * 4)
    assert row_axes([y := x @ nf.exp(w)], [x]) == {x: 0, y: 0}
