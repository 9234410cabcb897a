"""Random draws and dropout.

A draw is the Threefry-2x32 hash (Salmon, Moraes, Dror and Shaw, 2011; 13 rounds) of an element's
row-major number, under a key that is fixed when the node is built, plus the step's tick. It has no
state, so it is the same on every back end, in any order, and with any number of threads.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbflow.ir import dims
from nbflow.ir.errors import DTypeError, GraphError
from nbflow.ir.graph import Node
from nbflow.ir.types import FLOAT32, INT32, INT64, UINT32, Array, DType, Type, as_dtype
from nbflow.ops.core import seeds
from nbflow.ops.core.batching import with_axis
from nbflow.ops.core.modes import if_training, tick
from nbflow.ops.core.promotion import cast, promote
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.scopes import scope
from nbflow.ops.core.sources import checked_shape, constant_op, full_like, iota_op, ones_like
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.elementary import cos, log, sqrt
from nbflow.ops.families import composite, elementwise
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
    return (threefry(counter, key)[word] >> 8).astype(INT32)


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


def _words(shape: Any, seed: int | None, count: int) -> list[Tensor]:
    """`count` random words. The key is data, so that all draws of one shape share a kernel."""
    stream = seeds.generator() if seed is None else np.random.default_rng(seeds.checked(seed))
    key, now = constant_op(value=np.array(stream.integers(2**63), INT64)), tick()
    key.label = "key"
    return [draw_op(key, now, shape=checked_shape(shape), word=word) for word in range(count)]


def _float_type(op: str, dtype: Any) -> DType:
    chosen = as_dtype(dtype)
    if chosen.kind != "f":
        raise DTypeError(f"{op} draws floats, not {chosen}. Put the draw through nf.cast.")
    return chosen


def random_uniform(
    shape: Any, low: Any = 0.0, high: Any = 1.0, *, dtype: Any = None, seed: int | None = None
) -> Tensor:
    """Numbers that are uniform from `low` up to `high`, and new at each step."""
    dtype = _float_type("random_uniform", dtype)
    with scope("random_uniform"):
        coarse, fine = (cast(word, dtype) for word in _words(shape, seed, 2))
        unit = (coarse if dtype == FLOAT32 else coarse + fine / LEVELS) / LEVELS
        return low + (high - low) * unit


def random_normal(
    shape: Any, mean: Any = 0.0, std: Any = 1.0, *, dtype: Any = None, seed: int | None = None
) -> Tensor:
    """Normally distributed numbers that are new at each step, by the Box-Muller transform."""
    dtype = _float_type("random_normal", dtype)
    with scope("random_normal"):
        u, v = ((cast(word, dtype) + 1) / LEVELS for word in _words(shape, seed, 2))
        return mean + std * (sqrt(-2 * log(u)) * cos(2 * math.pi * v))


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
