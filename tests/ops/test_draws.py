"""Dropout and random draws."""

import numpy as np
import pytest
from scipy import stats

import nbflow as nf
from nbflow.ops.random import threefry


def test_the_hash_gives_the_published_answers():
    """The known-answer vectors of Random123, for Threefry-2x32 with 13 and with 20 rounds."""
    zero, ones = np.zeros(1, "int64"), np.full(1, -1)
    assert np.hstack(threefry(zero, zero)).tolist() == [0x9D1C5EC6, 0x8BD50731]
    assert np.hstack(threefry(ones, ones, 20)).tolist() == [0x1CB996FC, 0xBB002BE7]


def test_masks_are_the_same_on_every_back_end_and_change_at_each_step(session):
    x = nf.placeholder(("batch", 257))
    _, mask = nf.dropout(x, keep_prob=0.7, return_mask=True)
    steps = [each.compile(mask, training=True) for each in (session, nf.Session("reference"))]
    ours, theirs = ([step({x: np.ones((33, 257))}) for _ in range(4)] for step in steps)
    np.testing.assert_array_equal(ours, theirs)
    assert len({each.tobytes() for each in ours}) == 4
    assert np.unique(ours).tolist() == [0, 1]
    assert np.mean(ours) == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize(("inverted", "training", "inference"), [(True, 4, 1), (False, 1, 0.25)])
def test_the_two_dropouts(session, inverted, training, inference):
    x = nf.variable(np.full(100, 2.0))
    y, mask = nf.dropout(x, keep_prob=0.25, inverted=inverted, return_mask=True)
    fetches = [y / 2, nf.grad(nf.sum(y), x), mask]
    *results, kept = session.run(fetches, training=True)
    np.testing.assert_array_equal(results, [kept * training] * 2)
    np.testing.assert_array_equal(session.run(fetches), np.outer([inference] * 2 + [1], [1] * 100))


def test_only_equal_seeds_give_equal_draws(session):
    a, b, c, d = session.run([nf.random_uniform(8, seed=seed) for seed in (1, 1, None, None)])
    assert (a == b).all()
    assert (c != d).all()


def test_keep_prob_can_be_a_variable(session):
    keep = nf.variable(1.0, trainable=False)
    step = session.compile(nf.mean(nf.dropout(nf.ones(10_000), keep_prob=keep) > 0), training=True)
    assert step() == 1
    session.assign(keep, 0.2)
    assert step() == pytest.approx(0.2, abs=0.02)


def test_each_turn_of_a_loop_draws_again(session):
    _, rows = nf.scan(lambda carry, _: (carry, nf.random_uniform(4)), None, length=5)
    assert len(np.unique([session.run(rows), session.run(rows)])) == 40


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distributions(session, dtype):
    uniform, normal = session.run(
        [nf.random_uniform(20_000, 2, 5, dtype=dtype), nf.random_normal(20_000, 1, 3, dtype=dtype)]
    )
    assert stats.kstest(uniform, stats.uniform(2, 3).cdf).pvalue > 0.001
    assert stats.kstest(normal, stats.norm(1, 3).cdf).pvalue > 0.001
    assert abs(np.corrcoef(normal[1:], normal[:-1])[0, 1]) < 0.03


def test_a_seeded_draw_is_not_the_first_draw_of_the_stream_with_that_seed():
    nf.seed(3)
    assert not np.isin(*nf.run([nf.random_uniform(8), nf.random_uniform(8, seed=3)])).any()


def test_parameters_wider_than_the_shape_get_a_draw_for_each_element():
    zeros = nf.zeros((4, 3))
    draws = [
        nf.random_normal(3, zeros),
        nf.random_uniform((), zeros),
        nf.random_integers(3, 0, nf.full((4, 3), 2**40)),
    ]
    assert [np.unique(each).size for each in nf.run(draws)] == [12] * 3


def test_a_uniform_draw_may_span_the_whole_type(session):
    got = session.run(nf.random_uniform(100, -3e38, 3e38))
    assert -3e38 <= got.min() < -2e38 < 2e38 < got.max() <= 3e38


def test_discrete_draws_have_their_distributions(session):
    odds, count = np.array([0.6, 0.3, 0.0999, 0.0001]), 6000
    small, large, classes, orders = session.run(
        [
            nf.random_integers(count, -2, 5),
            nf.random_integers(count, 3 * 2**59),
            nf.random_categorical(np.tile([*np.log(odds) + 50, -np.inf], (count, 1))),
            nf.vmap(lambda _: nf.random_permutation(3))(nf.arange(count)),
        ]
    )
    kinds, counts = np.unique(orders, axis=0, return_counts=True)
    assert np.sort(kinds).tolist() == [[0, 1, 2]] * 6
    assert (small.min(), small.max()) == (-2, 4)
    fits = [
        stats.chisquare(np.bincount(small + 2)),
        stats.kstest(large / (3 * 2**59), "uniform"),
        stats.chisquare(np.bincount(large % 16)),
        stats.chisquare(np.bincount(classes, minlength=4), odds * count),
        stats.chisquare(counts),
    ]
    assert min(fit.pvalue for fit in fits) > 0.001
