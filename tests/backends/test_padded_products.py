"""Products that are told where their padding is, in each order of their axes."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.backends.cuda.codegen import products, routines
from nbflow.compiler.padding.bounds import PaddedStep
from tests.backends.test_kernels import numbers

pytestmark = pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])

FIXED = {"b": 6, "h": 2, "i": 40, "j": 72, "o": 21, "c": 3}
"""The sizes of the letters other than m and n, which are padded."""

SUBSCRIPTS = [
    "bni,ij->bnj",
    "nbi,ij->nbj",
    "mni,ji->mnj",
    "bno,oj->bjn",
    "bni,ic->bnc",
    "bhmi,bhni->bhmn",
    "mn,nj->mj",
    "nio,noj->nij",
]


def pad_to(bound, monkeypatch):
    monkeypatch.setattr(PaddedStep, "_ladder", lambda _, sizes, *rest: dict.fromkeys(sizes, bound))


def product_and_gradients(subscripts, dtype):
    """The fed tensors, and results in whose making all padding is NaN."""
    letters = subscripts.replace("->", ",").split(",")
    fed = [nf.placeholder([FIXED.get(k, k) for k in word], dtype) for word in letters]
    a, b, pull = (nf.where(nf.equal(x, 0), np.nan, x) for x in fed)
    y = nf.einsum(subscripts, a, b)
    return fed, [y, nf.sum(y + pull, -1), *nf.grad(y, [a, b], pull)]


def feeds_for(fed, sizes):
    shapes = ([sizes.get(str(dim), dim) for dim in x.shape] for x in fed)
    return {x: numbers(*shape) // 4 * 2 + 1 for x, shape in zip(fed, shapes, strict=True)}


@pytest.mark.parametrize(
    ("bound", "shared", "dtype"),
    [
        (100, True, "float32"),
        (128, True, "float64"),
        (256, True, "float32"),
        (128, False, "float32"),
    ],
)
@pytest.mark.parametrize("subscripts", SUBSCRIPTS)
def test_only_the_padding_is_left_out(session, monkeypatch, subscripts, bound, shared, dtype):
    pad_to(bound, monkeypatch)
    monkeypatch.setattr(products, "_SHARED_FROM", 0 if shared else np.inf)
    monkeypatch.setattr(routines, "_kept", {})
    fed, results = product_and_gradients(subscripts, dtype)
    step, reference = session.compile(results), nf.Session("reference")
    for m, n in (2, 2), (5, 1), (1, 15), (3, 16), (33, 17), (4, 65), (100, 99), (7, 100):
        feeds = feeds_for(fed, {"m": m, "n": n})
        for found, right in zip(step(feeds), reference.run(results, feeds), strict=True):
            np.testing.assert_array_equal(found, right)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("bound", [2048, 32768])
@pytest.mark.filterwarnings("ignore:The cpu back end has no bfloat16")
def test_large_ones_are_right_in_each_precision(backend, monkeypatch, precision, bound):
    pad_to(bound, monkeypatch)
    fed, results = product_and_gradients("bni,ij->bnj", "float32")
    with nf.Session(backend, precision=precision) as session:
        step, reference = session.compile(results), nf.Session("reference")
        for n in 2, 70, bound // 2 + 1:
            feeds = feeds_for(fed, {"n": n})
            for found, right in zip(step(feeds), reference.run(results, feeds), strict=True):
                error = np.abs(right).max() / 100 if precision == "bfloat16" else 0
                np.testing.assert_allclose(found, right, rtol=0, atol=error)
