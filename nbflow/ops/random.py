"""Random draws and dropout.

A draw is the Threefry-2x32 hash (Salmon, Moraes, Dror and Shaw, 2011; 13 rounds) of an element's
row-major number, under a key that is fixed when the node is built, plus the step's tick. It has no
state, so it is the same on every back end, in any order, and with any number of threads.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbflow.ir import dims, habits
from nbflow.ir.errors import DTypeError, FeedError, GraphError
from nbflow.ir.graph import Node
from nbflow.ir.messages import explain, shape_error
from nbflow.ir.types import FLOAT32, INT32, INT64, UINT32, Array, DType, Type, as_dtype
from nbflow.ops.algebra.sorting import argsort
from nbflow.ops.core import seeds
from nbflow.ops.core.axes import one_axis
from nbflow.ops.core.batching import with_axis
from nbflow.ops.core.modes import if_training, tick
from nbflow.ops.core.promotion import broadcast_shape, cast, promote
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.scopes import scope
from nbflow.ops.core.sources import (
    as_tensor,
    checked_shape,
    constant,
    constant_op,
    full_like,
    iota_op,
    ones_like,
)
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.arithmetic import minimum
from nbflow.ops.elementwise.elementary import cos, log, log1p, sqrt
from nbflow.ops.elementwise.logic import where
from nbflow.ops.families import check, composite, elementwise
from nbflow.ops.shapes.gather_scatter import gather_op
from nbflow.ops.shapes.views import reshape

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_ROUNDS = 13
LEVELS = 2**24
"""A word of a draw is a whole number below this, which a float32 holds exactly."""


def threefry(counter: Any, key: Any, rounds: int = _ROUNDS) -> tuple[Any, Any]:
    """Two 32-bit words from two int64s. The same lines serve NumPy arrays and kernels."""
    keys = [key.astype(UINT32), (key >> 32).astype(UINT32)]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = counter.astype(UINT32) + keys[0], (counter >> 32).astype(UINT32) + keys[1]
    for done in range(1, rounds + 1):
        bits = _ROTATIONS[(done - 1) % 8]
        a = a + b
        b = ((b << bits) | (b >> (32 - bits))) ^ a
        if done % 4 == 0:
            a, b = a + keys[done // 4 % 3], b + keys[(done // 4 + 1) % 3] + done // 4
    return a, b


def _word(counter: Any, key: Any, word: int) -> Any:
    """One of an element's four words. The last two hash a negative number, which no element has."""
    return (threefry(counter if word < 2 else ~counter, key)[word % 2] >> 8).astype(INT32)


hash_op = elementwise("hash", takes="bits", gives=INT32, reference=_word, scalar=_word)


def _draw(key: Array, tick: Array, *, shape: tuple[int, ...], word: int) -> Any:
    own = shape[key.ndim :]
    keys = np.reshape(key + tick, key.shape + (1,) * len(own))
    return _word(np.arange(math.prod(own)).reshape(own), keys, word)


def _expand_draw(key: Tensor, tick: Tensor, *, shape: dims.Shape, word: int) -> Tensor:
    own = shape[key.ndim :]
    keys = reshape(key + tick, key.shape + (1,) * len(own)) if key.ndim else key + tick
    return hash_op(reshape(iota_op(size=dims.count(own)), own), keys, word=word)


def _batch_draw(node: Node, *values: Tensor, shape: dims.Shape, word: int) -> Tensor:
    key, tick = with_axis(node, values)
    return draw_op(key, tick, shape=(key.shape[0], *shape), word=word)


draw_op: TensorOp = composite(
    "draw",
    infer=lambda key, tick, shape, word: Type(shape, INT32),
    reference=_draw,
    expand=_expand_draw,
    vjp=None,
    batch=_batch_draw,
)
"""Random words. `key` and `tick` are scalars, or under `vmap` have the first dims of `shape`."""


def _key(seed: int | None) -> int:
    if seed is not None:
        return int(np.random.default_rng(seeds.checked(seed)).integers(2**63))
    stream = seeds.generator()
    key = int(stream.integers(2**63))
    # After nf.seed(n), the first number of the stream is the key that seed=n asks for.
    taken = np.random.default_rng(stream.bit_generator.seed_seq).integers(2**63)  # type: ignore[arg-type]
    return 2**63 - 1 - key if key == taken else key


def _words(shape: Any, seed: int | None, count: int) -> list[Tensor]:
    """`count` random words. The key is data, so that all draws of one shape share a kernel."""
    key, now = constant_op(value=np.array(_key(seed), INT64)), tick()
    key.label = "key"
    return [draw_op(key, now, shape=checked_shape(shape), word=word) for word in range(count)]


def _bits(words: list[Tensor]) -> Tensor:
    """Whole numbers that are uniform below 2**63, from three words."""
    high, middle, low = (cast(word, INT64) for word in words)
    return ((high & (2**15 - 1)) * LEVELS + middle) * LEVELS + low


def _below(width: Tensor, words: list[Tensor], *, narrow: bool) -> Tensor:
    """The remainder of a random number that is at least 2**23 times as wide, so nearly uniform."""
    rest = _bits(words[:3]) % width
    for place in () if narrow else range(24):
        # (2 * rest + bit) % width, without overflow.
        more = rest + (words[3] // 2**place & 1)
        rest = where(more >= width - rest, more - (width - rest), more + rest)
    return rest


def _covering(op: str, shape: Any, *parameters: Any) -> dims.Shape:
    """`shape`, widened to that of the parameters, so that no two elements share a draw."""
    shape = checked_shape(shape)
    given = [as_tensor(x) for x in parameters if not isinstance(x, int | float)]
    if (whole := broadcast_shape([shape, *(x.shape for x in given)])) is None:
        raise shape_error(f"{op} needs parameters that fit the shape {dims.show(shape)}", given)
    return whole


def _float_type(op: str, dtype: Any) -> DType:
    chosen = as_dtype(dtype)
    if chosen.kind != "f":
        raise DTypeError(f"{op} draws floats, not {chosen}. Use nf.random_integers, or nf.cast.")
    return chosen


def random_uniform(
    shape: Any, low: Any = 0.0, high: Any = 1.0, *, dtype: Any = None, seed: int | None = None
) -> Tensor:
    """Numbers that are uniform from `low` up to `high`, and new at each step.

    >>> noise = nf.run(nf.random_uniform((1000,), -1, 1))
    >>> bool(-1 <= noise.min() < -0.9 and 0.9 < noise.max() < 1)
    True
    """
    dtype, shape = (
        _float_type("random_uniform", dtype),
        _covering("random_uniform", shape, low, high),
    )
    with scope("random_uniform"):
        coarse, fine = (cast(word, dtype) for word in _words(shape, seed, 2))
        unit = (coarse if dtype == FLOAT32 else coarse + fine / LEVELS) / LEVELS
        plain = isinstance(low, int | float) and isinstance(high, int | float)
        if plain and abs(high - low) <= float(np.finfo(dtype).max):
            return low + (high - low) * unit
        low, high = as_tensor(low, dtype), as_tensor(high, dtype)
        return 2 * (low / 2 + (high / 2 - low / 2) * unit)  # the whole width may overflow


def random_normal(
    shape: Any, mean: Any = 0.0, std: Any = 1.0, *, dtype: Any = None, seed: int | None = None
) -> Tensor:
    """Normally distributed numbers that are new at each step, by the Box-Muller transform.

    >>> round(float(nf.run(nf.random_normal((10000,), mean=3, std=2)).std()))
    2
    """
    dtype, shape = _float_type("random_normal", dtype), _covering("random_normal", shape, mean, std)
    with scope("random_normal"):
        u, v = ((cast(word, dtype) + 1) / LEVELS for word in _words(shape, seed, 2))
        return mean + std * (sqrt(-2 * log(u)) * cos(2 * math.pi * v))


def _refusal(node: Node, element: float) -> FeedError:
    return FeedError(f"{node.attrs['rule']}, so the step was not committed.\n  {node.origin}")


_above_op = check(
    "above",
    reference=lambda x, bound, rule: x > bound,
    scalar=lambda x, bound, rule: x > bound,
    fault=_refusal,
)


def random_integers(
    shape: Any, low: Any, high: Any = None, *, dtype: Any = INT64, seed: int | None = None
) -> Tensor:
    """Whole numbers that are uniform from `low` up to but without `high`, and new at each step.

    Without `high`, they are from 0 up to `low`. A bound may be a dynamic dim or a tensor.

    >>> sorted(set(nf.run(nf.random_integers((100,), 1, 4)).tolist()))
    [1, 2, 3]
    """
    dtype, (low, high) = as_dtype(dtype), (0, low) if high is None else (low, high)
    bounds = [as_tensor(low), as_tensor(high)]
    if any(x.dtype.kind == "f" for x in bounds):
        raise DTypeError(explain("random_integers needs whole bounds", bounds, types=True))
    rule = "random_integers needs low < high, and at most 2**63 - 1 apart"
    width = cast(bounds[1], INT64) - cast(bounds[0], INT64)
    if isinstance(low, int | np.integer) and isinstance(high, int | np.integer):
        if not 0 < int(high) - int(low) < 2**63:
            raise GraphError(f"{rule}, but was given {low} and {high}.")
        narrow = int(high) - int(low) <= 2**40
        constant([low, int(high) - 1], dtype)  # which raises unless they fit the type
    else:
        narrow = all(isinstance(x, int | dims.Size) for x in (low, high))
        width = _above_op(width, bound=0, rule=rule)
    with scope("random_integers"):
        words = _words(_covering("random_integers", shape, *bounds), seed, 4)
        return cast(bounds[0] + _below(width, words, narrow=narrow), dtype)


def random_categorical(logits: Any, *, seed: int | None = None) -> Tensor:
    """For each row of `logits` (..., classes), a class that is drawn by `softmax(logits)`.

    A class whose logit is -inf is never drawn.

    >>> nf.run(nf.random_categorical([[0.0, -np.inf], [-np.inf, 5.0]])).tolist()
    [0, 1]
    """
    (logits,) = promote("random_categorical", [logits], "float")
    axis = one_axis("random_categorical", logits, -1)
    with scope("random_categorical"):
        rule = "random_categorical was given a row of logits with NaN, or with nothing but -inf"
        largest = _above_op(logits.max(axis, keepdims=True), bound=-math.inf, rule=rule)
        # The Gumbel-max trick. An unlikely class wins by a tiny `unit`, so that needs 48 bits.
        coarse, fine = (cast(word, logits.dtype) for word in _words(logits.shape, seed, 2))
        unit = minimum((coarse + (fine + 0.5) / LEVELS) / LEVELS, 1 - 1 / LEVELS)
        return (logits - largest - log(-log1p(-unit))).argmax(axis)


def random_permutation(n: Any, *, seed: int | None = None) -> Tensor:
    """The numbers below `n` in an order that is new at each step. `n` may be a dynamic dim.

    Given a tensor or an array instead, it shuffles the rows.

    >>> sorted(nf.run(nf.random_permutation(4)).tolist())
    [0, 1, 2, 3]
    """
    if hasattr(n, "__index__") and not getattr(n, "ndim", 0) and not isinstance(n, Tensor):
        with scope("random_permutation"):
            return argsort(_bits(_words([n], seed, 3)))
    rows = as_tensor(n)
    if not rows.ndim:
        remedy = "Its length has to be known before it runs, as x.shape[0] is."
        raise shape_error(
            "random_permutation needs an int, a dim or rows to shuffle", [rows], remedy
        )
    return gather_op(rows, random_permutation(rows.shape[0], seed=seed))


def dropout(
    x: Any,
    *,
    keep_prob: Any,
    inverted: bool = True,
    seed: int | None = None,
    return_mask: bool = False,
) -> Any:
    """In a training step, `x` with each element kept with the probability `keep_prob`.

    Inverted dropout divides by `keep_prob` in training; the other kind multiplies by it outside.
    `keep_prob` may be a variable. With `return_mask`, returns `(y, mask)`: 1 where `x` is kept.

    >>> y = nf.dropout(nf.ones(100), keep_prob=0.5)
    >>> sorted(set(nf.run(y, training=True).tolist())), set(nf.run(y).tolist())
    ([0.0, 2.0], {1.0})
    """
    (x,) = promote("dropout", [x], "float")
    keep_prob = checked_keep_prob(keep_prob)
    with scope("dropout"):
        (word,) = _words(x.shape, seed, 1)
        level = keep_prob * LEVELS
        kept = cast(
            word < (cast(level, INT32) if isinstance(level, Tensor) else int(level)), x.dtype
        )
        if inverted:
            y = x * if_training(kept * (1 / keep_prob), ones_like(x))
        else:
            y = x * if_training(kept, full_like(x, keep_prob))
        return (y, if_training(kept, ones_like(x))) if return_mask else y


_KEEP = "Write keep_prob=, the share that is kept. PyTorch's p and Keras's rate are 1 - keep_prob."
dropout = habits.with_advice(dropout, dict.fromkeys(["", "p", "rate"], _KEEP))


def checked_keep_prob(keep_prob: Any) -> Any:
    """A user's `keep_prob`: a float, or a tensor."""
    if isinstance(keep_prob, Tensor):
        return keep_prob
    if not 0 < keep_prob <= 1:
        raise GraphError(
            f"keep_prob is the share of elements that dropout keeps: above 0, and at most 1, but "
            f"{keep_prob} was given. To drop a fifth of them, use keep_prob=0.8."
        )
    return float(keep_prob)
