"""The fused attention kernels for float32 operands, against float64."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.backends.cuda.codegen.routines import WrittenCall
from nbflow.compiler.padding.bounds import PaddedStep
from tests.backends.cuda.test_generated_code import compiles, grids_of, planned

CASES = {  # leading dims, queries, keys, depth, the values' depth, causal, the mask's shape
    "whole tiles": ((4, 9), 256, 256, 64, 64, True, None),
    "ragged": ((5, 8), 301, 277, 40, 24, False, None),
    "more keys": ((40,), 259, 523, 32, 56, True, (40, 1, 523)),
    "more queries": ((2, 3, 7), 515, 261, 24, 8, True, (3, 1, 515, 261)),
    "hidden queries": ((6, 6), 257, 270, 64, 64, False, (257, 1)),
}


def attended(case, dtype="float32"):
    """The result and its gradients, and feeds that are the same in every type."""
    leading, queries, keys, depth, values, causal, mask = case
    rng = np.random.default_rng(0)
    shapes = (queries, depth), (keys, depth), (keys, values), (queries, values)
    arrays = [rng.standard_normal((*leading, *shape), "float32") for shape in shapes]
    feeds = {nf.placeholder(array.shape, dtype): array for array in arrays}
    *operands, pull = feeds
    y = nf.attention(*operands, mask and rng.random(mask) < 0.6, causal)
    return [y, *nf.grad(nf.sum(y * pull), operands)], feeds


def fused(tasks):
    return [t for t in tasks if isinstance(t, WrittenCall) and t.routine.name.startswith("attend")]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_it_keeps_the_digits_of_its_precision_and_repeats(name):
    with nf.Session("gpu") as session:
        expected = session.run(*attended(CASES[name], "float64"))
        fetches, feeds = attended(CASES[name])
        for precision, error in (("float32", 3e-6), ("tf32", 3e-3)):
            session.configure(precision=precision)
            step = session.compile(fetches)
            assert len(fused(step.plan(feeds).tasks)) == 3
            for got, again, right in zip(step(feeds), step(feeds), expected, strict=True):
                assert np.array_equal(got, again)
                assert np.abs(got - right).max() < error * np.abs(right).max()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_a_nan_reaches_the_queries_that_see_it_and_no_other_head(precision):
    (y, *_), feeds = attended(CASES["whole tiles"])
    list(feeds.values())[1][2, 3, 100, 5] = np.nan
    spoilt = np.zeros(y.shape, bool)
    spoilt[2, 3, 100:] = True
    with nf.Session("gpu", precision=precision) as session:
        assert np.array_equal(np.isnan(session.run(y, feeds)), spoilt)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("keys", ["time", "other", 384])
def test_skipping_padded_queries_and_keys_changes_no_result(monkeypatch, keys, causal):
    monkeypatch.setattr(PaddedStep, "_ladder", lambda _, sizes, *rest: dict.fromkeys(sizes, 384))
    q, k, v, pull = fed = [nf.placeholder((40, n, 32)) for n in ("time", keys, keys, "time")]
    y = nf.attention(q + 1, k + 1, v + 1, causal=causal)
    fetches, rng = [y, *nf.grad(nf.sum(y * pull), [q, k, v])], np.random.default_rng(0)
    with nf.Session("gpu") as session, nf.Session("reference") as reference:
        step = session.compile(fetches)
        for time, other in (2, 2), (1, 129), (16, 383), (17, 32), (128, 33), (129, 1), (384, 200):
            sizes = {"time": time, "other": other, 384: 384}
            shapes = ((40, sizes[n], 32) for n in ("time", keys, keys, "time"))
            feeds = {x: rng.standard_normal(next(shapes), "float32") for x in fed}
            for got, right in zip(step(feeds), reference.run(fetches, feeds), strict=True):
                np.testing.assert_allclose(got, right, rtol=1e-4, atol=1e-4, strict=True)
        assert len(fused(step.prepare(feeds)[0].plan.tasks)) == 3


@pytest.mark.gpu
def test_huge_scores_have_finite_gradients():
    fetches, feeds = attended(CASES["whole tiles"])
    next(iter(feeds.values()))[:] *= 1e10
    with nf.Session("gpu") as session:
        assert all(np.isfinite(x).all() for x in session.run(fetches, feeds))


@pytest.mark.parametrize(
    "architecture", [80, *(pytest.param(n, marks=pytest.mark.slow) for n in (90, 120))]
)
def test_it_compiles(architecture):
    fetches, feeds = attended(CASES["more keys"])
    tasks, addresses = planned(feeds, fetches)
    assert len(fused(tasks)) == 3
    assert compiles(grids_of(tasks, addresses), architecture)


def test_a_card_without_such_tensor_cores_gets_generated_kernels():
    fetches, feeds = attended(CASES["whole tiles"])
    assert not fused(planned(feeds, fetches, capability=(7, 5))[0])


@pytest.mark.parametrize(("time", "depth"), [(128, 64), (256, 128)])
def test_short_or_deep_heads_are_left_to_plain_products(time, depth):
    fetches, feeds = attended(((16, 8), time, time, depth, depth, True, None))
    assert not fused(planned(feeds, fetches)[0])
