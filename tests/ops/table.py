"""The op table. Each row drives the checks of shapes, gradients, back ends and the ONNX round trip.

An input is written as its shape, where "n" is a dynamic dim; `ints` and `bools` give other types.
A row's `numpy` is the same function in NumPy, where NumPy has one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

import nbflow as nf


class Input(NamedTuple):
    shape: tuple
    low: float = -2.0
    high: float = 2.0
    dtype: str | None = None

    def array(self, random, n, floats):
        shape = [n if dim == "n" else dim for dim in self.shape]
        if self.dtype:
            return random.integers(self.low, self.high, shape).astype(self.dtype)
        return np.asarray(random.uniform(self.low, self.high, shape), floats)


class Row(NamedTuple):
    name: str
    fn: Callable
    inputs: tuple[Input, ...]
    numpy: Callable | None
    random: bool
    onnx: bool

    def arrays(self, n=5, floats="float64"):
        random = np.random.default_rng(n)
        return [each.array(random, n, floats) for each in self.inputs]

    def build(self, floats="float64"):
        """The placeholders, and the one result."""
        xs = [nf.placeholder(each.shape, each.dtype or floats) for each in self.inputs]
        return xs, self.fn(*xs)


ROWS: list[Row] = []


def row(name, fn, *inputs, numpy=None, random=False, onnx=True):
    inputs = tuple(each if isinstance(each, Input) else Input(each) for each in inputs)
    ROWS.append(Row(name, fn, inputs, numpy, random, onnx))


def both(name, fn, *inputs):
    """A row whose `fn(module, *xs)` is valid NumPy as well."""
    row(name, functools.partial(fn, nf), *inputs, numpy=functools.partial(fn, np))


def named(names, *inputs, note="", **options):
    for name in names.split():
        both(name + note, lambda m, *xs, name=name: getattr(m, name)(*xs, **options), *inputs)


def ints(shape, low=-9, high=9, dtype="int64"):
    return Input(shape, low, high, dtype)


def bools(shape):
    return Input(shape, 0, 2, "bool")


M, V, CUBE = ("n", 3), (3,), ("n", 3, 4)
POSITIVE, UNIT = Input(M, 0.3, 2), Input(M, -0.9, 0.9)
IMAGES, SIGNALS = ("n", 2, 6, 5), ("n", 2, 9)

named("negative square abs sign exp expm1 tanh sin cos sinh cosh arctan floor ceil round", M)
named("sqrt log log1p log2 log10", POSITIVE)
named("tan arcsin arccos arctanh", UNIT)
named("add subtract multiply maximum minimum arctan2", M, V)
named("divide floor_divide remainder", M, POSITIVE)
named("power", POSITIVE, V)
named("equal not_equal less less_equal greater greater_equal", ints(M, 0, 3), ints(V, 0, 3))
named("isnan isinf isfinite zeros_like ones_like", M)
named("logical_and logical_or logical_xor", bools(M), bools(V))
named("logical_not", bools(M))
named("bitwise_and bitwise_or bitwise_xor", ints(M), ints(V))
named("invert", ints(M, dtype="int32"))
named("add multiply maximum floor_divide remainder", ints(M), ints(V, 1, 5), note=" of ints")
named("power", ints(M, -3, 4), ints(V, 0, 5), note=" of ints")
named("subtract minimum", ints(M, 0, 255, "uint8"), ints(V, 0, 255, "uint8"), note=" of bytes")
both("whole powers", lambda m, x: x**2 + x**3.0 + x**0 + (x * x + 1) ** -2, M)
both("clip", lambda m, x, high: m.clip(x, -0.5, high), M, POSITIVE)
both("where", lambda m, c, x, y: m.where(c, x, y), bools(M), M, V)
both("full", lambda m, x: m.full_like(x, 2.5) * x + m.full(x.shape, 2) + m.ones(3, x.dtype), M)
row("cast", lambda x: nf.cast(x, "int32"), M, numpy=lambda x: x.astype("int32"))
row("cast to float", lambda i, x: nf.cast(i, x.dtype) * x, ints(M), M, numpy=np.multiply)
row("stop_gradient", lambda x: x * nf.stop_gradient(nf.sign(x)), M, numpy=np.abs)
row("bias_add", nf.bias_add, M, V, numpy=np.add)

for activation in (nf.sigmoid, nf.softplus, nf.silu, nf.erf):
    row(activation.name, activation, M)
row("relu", lambda x: nf.relu(x, beta=1.5), M, numpy=lambda x: 1.5 * np.maximum(x, 0))
row("leaky_relu", lambda x: nf.leaky_relu(x, 0.1, 2), M, numpy=lambda x: np.maximum(x / 10, 2 * x))
row("elu", lambda x: nf.elu(x, 0.7), M)
row("bipolar_sigmoid", nf.bipolar_sigmoid, M, numpy=lambda x: 2 / (1 + np.exp(-x)) - 1)
row("gelu", nf.gelu, M)
row("gelu by tanh", lambda x: nf.gelu(x, approximate=True), M)

named("sum mean prod var std max min", CUBE, axis=(1, 2))
named("sum prod", CUBE, note=" of all")
named("sum max", CUBE, axis=0, keepdims=True, note=" down")
named("argmax argmin cumsum cumprod", CUBE, axis=1)
named("cumsum cumprod", M, axis=0, note=" down")
named("sum max argmin cumsum", ints(M), axis=1, note=" of ints")
named("any all", bools(M), axis=1)
row("norm", lambda x: nf.norm(x, -1), M, numpy=lambda x: np.linalg.norm(x, axis=-1))
row("logsumexp", lambda x: nf.logsumexp(x, 1), CUBE, numpy=lambda x: np.log(np.exp(x).sum(1)))
row("softmax", lambda x: nf.softmax(x, 1), CUBE)
row("log_softmax", nf.log_softmax, CUBE)
row("layer_norm", nf.layer_norm, CUBE, (4,), (4,))

named("matmul dot", M, (3, 4))
named("matmul", ("n", 2, 3), (1, 3, 4), note=" of stacks")
named("matmul", V, ("n", 3, 2), note=" of a vector")
named("matmul", (2, "n"), ("n", 4), note=" over a dynamic dim")
named("matmul", ints(M), ints((3, 2)), note=" of ints")
named("outer", ("n",), V)
both("einsum", lambda m, *xs: m.einsum("bij,jk,bk->ib", *xs), CUBE, (4, 2), ("n", 2))
both("einsum of a diagonal", lambda m, *xs: m.einsum("...ii,j", *xs), ("n", 3, 3), (2,))

both("reshape", lambda m, x: m.reshape(x, (-1, 6)), CUBE)
both("broadcast_to", lambda m, x: m.broadcast_to(x, (2, x.shape[0], 3)), ("n", 1))
both("squeeze", lambda m, x: m.squeeze(m.expand_dims(x, (0, 2)), 0), M)
both("moveaxis", lambda m, x: m.swapaxes(m.moveaxis(x, 0, -1), 0, 1), CUBE)
named("transpose flip tril triu", CUBE)
named("diagonal trace", CUBE, offset=1, axis1=1, axis2=2)
row("flatten", lambda x: nf.unflatten(nf.flatten(x) * 2, (2, -1)), CUBE)
both("concatenate", lambda m, *xs: m.concatenate(xs), M, (2, 3), M)
both("stack", lambda m, *xs: m.stack(xs, -1), M, M)
both("split", lambda m, x: m.split(x, 2, 2)[1] * m.split(x, [1, 3], 2)[1], CUBE)
both("pad", lambda m, x: m.pad(x, ((1, 2), (0, 1)), constant_values=0.5), M)
for mode in ("edge", "reflect", "symmetric", "wrap"):
    named("pad", M, pad_width=((0, 0), (4, 2)), mode=mode, note=f" {mode}")
both("repeat", lambda m, x: m.repeat(x, 2, 0), M)
both("tile", lambda m, x: m.tile(x, (2, 1, 2)), M)
both("roll", lambda m, x: m.roll(x, 2, 0), M)
both("arange", lambda m, x: x * m.arange(x.shape[0])[:, None] + m.arange(1, 7, 2), M)
both(
    "eye", lambda m, x: x * m.eye(x.shape[0], 3, 1, x.dtype) + m.linspace(0, 1, 3, dtype=x.dtype), M
)

both("slices", lambda m, x: x[1:, None, ::-2, -1], CUBE)
both("slices from the end", lambda m, x: x[-2::-1, ..., :-1:2], CUBE)
both("integer arrays", lambda m, x, i: x[:, i, [[0], [-1]]], CUBE, ints((5,), -3, 3))
both("take", lambda m, x, i: m.take(x, i, 1), (2, 4), ints(M, -4, 4))
both("take_along_axis", lambda m, x, i: m.take_along_axis(x, i, 1), M, ints(("n", 4), 0, 3))
row("embedding", nf.embedding, (4, 2), ints(M, 0, 4), numpy=lambda table, ids: table[ids])
row("scatter", nf.scatter, (4, 3), ints(("n",), 0, 4), M)
row("scatter add", lambda x, i, v: nf.scatter(x, (..., i), v, add=True), M, ints((4,), 0, 3), (4,))
row("one_hot", lambda i: nf.one_hot(i, 4), ints(M, 0, 4), numpy=lambda i: np.eye(4)[i])

row("conv2d", lambda x, w: nf.conv2d(x, w, padding=1), IMAGES, (3, 2, 3, 3))
row("conv2d, same", lambda x, w: nf.conv2d(x, w, 2, "same"), IMAGES, (2, 2, 3, 2))
row("conv2d in groups", lambda x, w: nf.conv2d(x, w, (2, 1), 3, (1, 2), 2), IMAGES, (4, 1, 2, 2))
row("conv1d", lambda x, w: nf.conv1d(x, w, 3, dilation=2), SIGNALS, (3, 2, 2))
row("conv1d of any length", lambda x, w: nf.conv1d(x, w, 2, "same"), (2, 2, "n"), (3, 2, 3))
row("conv_transpose2d", lambda x, w: nf.conv_transpose2d(x, w, 2, 1, 1), IMAGES, (2, 1, 3, 3))
row("conv_transpose1d", lambda x, w: nf.conv_transpose1d(x, w, 3, groups=2), SIGNALS, (2, 2, 2))
row("max_pool2d", lambda x: nf.max_pool2d(x, 2), IMAGES)
row("max_pool2d, overlapping", lambda x: nf.max_pool2d(x, 3, 2, 1), IMAGES)
row("avg_pool2d", lambda x: nf.avg_pool2d(x, (3, 2), 1, (1, 0)), IMAGES)
row("max_pool1d", lambda x: nf.max_pool1d(x, 2, 3), SIGNALS)
row("avg_pool1d", lambda x: nf.avg_pool1d(x, 4, 2, "same"), SIGNALS)
row("upsample", lambda x: nf.upsample(x, 2), IMAGES, numpy=lambda x: x.repeat(2, 2).repeat(2, 3))
row("upsample, linear", lambda x: nf.upsample(x, 3, "linear"), SIGNALS)
row("attention", lambda *xs: nf.attention(*xs, causal=True), CUBE, CUBE, ("n", 3, 2))
row("attention, masked", nf.attention, CUBE, ("n", 2, 4), ("n", 2, 2), bools(("n", 3, 2)))

row("softmax_cross_entropy", nf.softmax_cross_entropy, M, ints(("n",), 0, 3))
row("softmax_cross_entropy, soft", nf.softmax_cross_entropy, M, Input(M, 0.1, 0.6))
row("categorical_cross_entropy", nf.categorical_cross_entropy, Input(M, 0.1, 0.9), POSITIVE)
row(
    "categorical_cross_entropy of a softmax",
    lambda x, labels: nf.categorical_cross_entropy(nf.softmax(x), labels),
    M,
    ints(("n",), 0, 3),
)
row("sigmoid_cross_entropy", nf.sigmoid_cross_entropy, M, Input(M, 0, 1))
row("mean_squared_error", nf.mean_squared_error, M, M, numpy=lambda a, b: np.mean((a - b) ** 2))
row("accuracy", nf.accuracy, M, ints(("n",), 0, 3))
row(
    "softmax_cross_entropy with options",
    lambda x, i, w: nf.softmax_cross_entropy(x, i, ignore_index=0, weight=w, reduction="sum"),
    M,
    ints(("n",), 0, 3),
    Input(V, 0.3, 2),
)
row(
    "softmax_cross_entropy, smoothed",
    lambda x, i: nf.softmax_cross_entropy(x, i, label_smoothing=0.1, reduction="none"),
    CUBE,
    ints(M, 0, 4),
)
row("accuracy of one column", nf.accuracy, ("n", 1), ints(("n",), 0, 2))

row("dropout", lambda x: nf.dropout(x, keep_prob=0.6, seed=1), M)
row("dropout, plain", lambda x: nf.dropout(x, keep_prob=0.6, inverted=False, seed=1), M)
for draw in (nf.random_uniform, nf.random_normal):
    row(draw.__name__, lambda x, f=draw: f(x.shape, dtype=x.dtype, seed=1), M, random=True)
row("random_integers", lambda x: nf.random_integers(x.shape, -5, 10**9, seed=1), M, random=True)
row("random_categorical", lambda x: nf.random_categorical(x, seed=1), ("n", 9, 8), random=True)
row("random_permutation", lambda x: nf.random_permutation(x.size + 9, seed=1), M, random=True)

named("logaddexp", M, V)
ABOVE, BELOW = Input(M, 0.3, 14), Input(M, -2.8, -2.2)
for name, theirs in {"lgamma": special.gammaln, "digamma": special.digamma}.items():
    row(name, getattr(nf, name), ABOVE, numpy=theirs, onnx=False)
    row(f"{name} below 0", getattr(nf, name), BELOW, numpy=theirs, onnx=False)
row("erfinv", nf.erfinv, UNIT, numpy=special.erfinv, onnx=False)
row("rotary", nf.rotary, CUBE)
row("rotary at positions", lambda *xs: nf.rotary(*xs, 50, interleaved=True), CUBE, ints(M, 0, 9))

named("sort", CUBE, axis=1)
named("sort", M, axis=0, note=" down")
row("argsort", nf.argsort, ints(("n", 7), 0, 3), numpy=lambda x: np.argsort(x, kind="stable"))
row("top_k", lambda x: nf.top_k(x, 2)[0], CUBE, numpy=lambda x: np.sort(x)[..., :-3:-1])
row("top_k of a long row", lambda x: nf.top_k(x, 9)[1], ints(("n", 70), 0, 30))

IDS = ints(("n",), 0, 3)
for segments in (nf.segment_sum, nf.segment_mean):
    row(segments.__name__, lambda x, ids, f=segments: f(x, ids, 3), M, IDS)
row("segment_softmax", lambda x, ids: nf.segment_softmax(x, ids, 3), M, IDS)
row(
    "segment_max",
    lambda x, ids: nf.maximum(nf.segment_max(x, ids, x.shape[0] + 3), -9),
    M,
    IDS,
)


def linalg(name, fn, *inputs, onnx=False):
    """A row whose `fn(module, *xs)` works with `nf.linalg` and with `np.linalg`."""
    row(
        name,
        functools.partial(fn, nf.linalg),
        *inputs,
        numpy=functools.partial(fn, np.linalg),
        onnx=onnx,
    )


def triangular(a, b, **options):
    return nf.linalg.solve_triangular(a + 5 * np.eye(3), b, **options)


SQUARES, FAR = ("n", 3, 3), 7 * np.eye(3)
linalg("solve", lambda m, a, b: m.solve(a + FAR, b), SQUARES, ("n", 3, 2))
linalg("solve for a vector", lambda m, a, b: m.solve(a + FAR, b), SQUARES, V)
linalg("inv", lambda m, a: m.inv(a + FAR), SQUARES)
linalg("det", lambda m, a: m.det(a), Input(SQUARES, -1, 1))
linalg("slogdet", lambda m, a: np.multiply(*m.slogdet(a - FAR)), SQUARES)
linalg("cholesky", lambda m, a: m.cholesky(a @ a.transpose(0, 2, 1) + np.eye(3)), SQUARES)
linalg("cholesky of a triangle", lambda m, a: m.cholesky(a + FAR, upper=True), SQUARES)
row("solve_triangular", triangular, SQUARES, ("n", 3, 2), onnx=False)
row(
    "solve_triangular, lower",
    lambda a, b: triangular(a, b, trans=1, lower=True, unit_diagonal=True),
    (3, 3),
    (3, "n"),
    onnx=False,
)

# Libraries choose different signs for the vectors, so these rows square them.
STEPS = 4 * np.eye(4) * np.arange(1, 5)


def eigh(m, a):
    values, vectors = m.eigh(a + STEPS[:3, :3])
    return vectors**2 + values[:, None] / 9


def qr(m, a):
    q, r = m.qr(a + STEPS[: a.shape[1], : a.shape[2]])
    return q**2 @ (r / 9) ** 2


def svd(m, a):
    u, s, vh = m.svd(a + STEPS[: a.shape[1], : a.shape[2]], full_matrices=False)
    return u**2 * s[:, None] / 9 @ vh**2


linalg("eigh", eigh, Input(SQUARES, -1, 1))
for shape in ("n", 4, 2), ("n", 2, 3):
    linalg(f"qr of {shape[1:]}", qr, Input(shape, -1, 1))
    linalg(f"svd of {shape[1:]}", svd, Input(shape, -1, 1))


def recurrence(x, w):
    def step(h, x):
        h = nf.tanh(h @ w + x)
        return h, h * x

    last, ys = nf.scan(step, w[0], x)
    return ys + last


def nested(x):
    def outer(total, part):
        inner = nf.scan(lambda c, v: (nf.sin(c) * v + total, None), total, part, reverse=True)[0]
        return inner, inner

    return nf.scan(outer, 0.5, x)[1]


def halving(x, limit):
    return nf.while_loop(lambda v: nf.sum(v * v) > 1, lambda v: nf.sin(v) / 1.5, x, limit)


row("scan", recurrence, M, (3, 3))
row("scan in a scan", nested, M)
row("cond", lambda x, y: nf.cond(nf.sum(y) > 0, lambda a: a * y, lambda a: nf.sin(a * y), x), M, V)
row("while_loop", lambda x: halving(x, 6), M)
row("while_loop without a bound", lambda x: nf.stop_gradient(halving(x, None)) > 0.1, M)
row("jacobian", lambda x: nf.jacobian(nf.tanh(x) * nf.sum(x), x), V)
