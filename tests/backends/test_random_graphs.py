"""Seeded random graphs give the reference's numbers when compiled, with gradients and updates."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.ir import dims

SIZES = (1, 2, 3, 5, 16, 17, 40)
FED = 5
"""The size that a dynamic dim is taken to have while a graph grows."""

compiled = pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


def seeds(quick, slow):
    later = (pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))
    return pytest.mark.parametrize("seed", [*range(quick), *later])


def fed(dim):
    return dims.substitute(dim, {"n": FED})


def pick(random, choices):
    return choices[random.integers(len(choices))]


def rearrangements(random, x, other, axis):
    """Ways to move the elements of `x`, whatever its type and its dims."""
    size, index = x.shape[axis], (slice(None),) * axis
    small = fed(x.size) < 2000
    choices = [
        lambda: nf.transpose(x, random.permutation(x.ndim)),
        lambda: nf.reshape(x, x.shape[::-1]),
        lambda: nf.reshape(x, (dims.count(x.shape[:axis] + x.shape[axis + 1 :]), size)),
        lambda: x[(*index, slice(fed(size) // 3, None, pick(random, [1, 2, -1])))],
        lambda: nf.concatenate([x, other], axis) if small else x,
        lambda: nf.pad(x, (1, 2)) if small else x,
    ]
    if isinstance(size, int):
        choices.append(lambda: nf.take(x, random.integers(size, size=pick(random, SIZES)), axis))
    return choices


def float_ops(random, x, other, axis):
    size, last = fed(x.shape[axis]), x.shape[-1]

    def weights(*shape):
        return nf.constant(random.normal(size=shape) / np.sqrt(shape[0]))

    def pooled():
        signals = nf.reshape(x, (1, dims.count(x.shape[:-1]), last))
        if not isinstance(signals.shape[1], int) or signals.shape[1] > 64:
            return nf.avg_pool1d(signals, 3, 2, 1)
        return nf.conv1d(signals, weights(3, signals.shape[1], 3), pick(random, [1, 2]), 1)

    def scanned():
        start = nf.sum(x[:1], 0)
        return nf.scan(lambda c, row: (nf.tanh(c + row), c * row), start, x)[1]

    # Rounding could carry a float32 across the threshold, so there the test is on exact draws.
    tested = x if x.dtype == "float64" else nf.random_uniform(x.shape)
    choices = [
        lambda: nf.tanh(x) * other,
        lambda: nf.sigmoid(x + other),
        lambda: nf.where(tested > 0.123, other, nf.sin(x)),
        lambda: nf.sum(x * other, axis, keepdims=True) / size,
        lambda: nf.softmax(x, axis),
        lambda: nf.cumsum(x, axis) / size,
        lambda: nf.dropout(x, keep_prob=0.8),
    ]
    if isinstance(x.shape[axis], int):  # these are NaN or infinite over an empty axis
        choices.append(lambda: x - nf.mean(x, axis, keepdims=True) / 2)
        choices.append(lambda: nf.logsumexp(x, axis, keepdims=True))
    if isinstance(last, int):
        choices += [lambda: x @ weights(last, pick(random, SIZES)), pooled]
    if x.ndim > 1 and fed(x.shape[-2]) < 99:
        choices.append(lambda: x @ nf.tanh(nf.swapaxes(other, -1, -2)) / fed(last))
    if x.ndim > 1 and fed(x.shape[0]) < 50:
        choices.append(scanned)
    return choices


def integer_ops(random, x, other, axis):
    """These overflow and divide by 0, and still have exactly one result."""
    choices = [
        lambda: x * other + 7,
        lambda: (x ^ other) - abs(other),
        lambda: x // (other % 5 - 1),
        lambda: x % (other | 1) + nf.maximum(x, -other),
        lambda: nf.where(x % 3 == other % 3, ~x, other**2),
        lambda: nf.cast(x, pick(random, ["int32", "int64", "uint8"])),
        lambda: nf.cast(nf.cast(x, "float64") * 1.5, pick(random, ["int32", "int64", "uint8"])),
        lambda: nf.sum(x, axis, keepdims=True),
        lambda: nf.cumsum(x, axis),
    ]
    if isinstance(size := x.shape[axis], int):
        choices.append(lambda: nf.max(x, axis, keepdims=True) + nf.argmin(x, axis, keepdims=True))
        choices.append(lambda: nf.take_along_axis(x, nf.cast(other, "int64") % size, axis))
    if isinstance(last := x.shape[-1], int):
        choices.append(lambda: x @ nf.constant(random.integers(9, size=(last, 3)), x.dtype))
    return choices


def grown(random, pool, ops):
    """`pool` and 14 more tensors, each from a recent one and from any other of its shape."""
    for _ in range(14):
        x = pool[-int(random.integers(1, 3))]
        other = pick(random, [y for y in pool if y.shape == x.shape])
        operands = random, x, other, int(random.integers(x.ndim))
        pool = [*pool, pick(random, ops(*operands) + rearrangements(*operands))()]
    return pool


def random_shape(random, dynamic):
    shape = [pick(random, SIZES) for _ in range(random.integers(1, 4))]
    if dynamic:
        shape[random.integers(len(shape))] = "n"
    return shape


def agree(backend, fetches, updates, all_feeds, tolerance):
    """Run one step for each of `all_feeds` in two sessions, and compare results and variables."""
    with nf.Session(backend) as session, nf.Session("reference") as reference:
        for feeds in all_feeds:
            results = [
                [*each.run(fetches, feeds, updates=updates, training=True), *each.run([*updates])]
                for each in (session, reference)
            ]
            for got, expected in zip(*results, strict=True):
                assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
                if tolerance:
                    scale = np.abs(expected).max(initial=1)
                    np.testing.assert_allclose(got, expected, 0, tolerance * scale, equal_nan=False)
                else:
                    np.testing.assert_array_equal(got, expected)


def feeds_for(xs, draw):
    """Feeds at each size of the dynamic dim, or the same shapes twice if there is none."""
    for n in (FED, 0, 1) if "n" in xs[0].shape else (FED, FED):
        yield {x: draw([dims.substitute(dim, {"n": n}) for dim in x.shape]) for x in xs}


@compiled
@seeds(20, 160)
def test_a_random_graph_of_floats(backend, seed):
    dtype, tolerance = [("float64", 1e-10), ("float32", 5e-4)][seed % 2]
    nf.set_default_float(dtype)
    random = np.random.default_rng(seed)
    shape = random_shape(random, dynamic=seed % 4 > 1)
    xs = [nf.placeholder(shape) for _ in range(2)]
    a, b = (nf.variable(random.normal(size=[1 if n == "n" else n for n in shape])) for _ in "ab")
    pool = grown(random, [xs[0] + a, xs[1] * b], float_ops)
    loss = sum(nf.sum(nf.sin(y)) for y in pool[-3:])
    *slopes, slope = nf.grad(loss, [*xs, a])
    updates = {a: nf.flip(b) - nf.tanh(slope / 1000), b: a}  # each reads the other's old value
    all_feeds = feeds_for(xs, lambda shape: random.normal(size=shape))
    agree(backend, [pool[-1], pool[8], loss, *slopes], updates, all_feeds, tolerance)


@compiled
@seeds(6, 60)
def test_a_random_graph_of_integers(backend, seed):
    random, ends = np.random.default_rng(seed), np.iinfo(["int64", "int32", "uint8"][seed % 3])
    shape = random_shape(random, dynamic=seed % 2)
    xs = [nf.placeholder(shape, ends.dtype) for _ in range(2)]
    total = nf.variable(3, ends.dtype)
    pool = grown(random, [xs[0] + total, xs[1]], integer_ops)
    updates = {total: nf.cast(nf.sum(pool[-2]), ends.dtype)}
    numbers = np.array([ends.min, ends.max, 0, 1, 2, 3, 10, 77, 200], ends.dtype)
    all_feeds = feeds_for(xs, lambda shape: random.choice([*numbers, *~numbers], shape))
    agree(backend, [pool[-1], pool[-3], pool[8]], updates, all_feeds, tolerance=0)
