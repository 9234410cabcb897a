"""Rotary position embeddings (Su and others, 2021)."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow.ir.errors import GraphError
from nbflow.ir.messages import shape_error
from nbflow.ops.core.promotion import broadcast_shape, cast, promote
from nbflow.ops.core.sources import as_tensor, constant, iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.elementary import cos, sin
from nbflow.ops.shapes.views import expand_dims, flip, reshape


def rotary(
    x: Any, positions: Any = None, base: float = 10000, *, interleaved: bool = False
) -> Tensor:
    """Queries or keys (..., time, depth), with pairs of features turned by their position.

    Pair i turns by `position / base ** (2 * i / depth)`. It is the features i and i + depth / 2,
    as in Llama, or with `interleaved` 2i and 2i + 1. `positions` is (time,) or (batch, time), or
    has the axes of `x` but the last. By default it counts from 0.

    >>> nf.run(nf.rotary([[1.0, 0.0], [1.0, 0.0]])).astype(float).round(2).tolist()
    [[1.0, 0.0], [0.54, 0.84]]
    """
    (x,) = promote("rotary", [x], "float")
    if x.ndim < 2 or not isinstance(depth := x.shape[-1], int) or depth % 2:
        raise shape_error("rotary needs (..., time, depth), with a fixed and even depth", [x])
    if not base > 0:
        raise GraphError(f"rotary needs a base above 0, but {base!r} was given.")
    given = iota_op(size=x.shape[-2]) if positions is None else as_tensor(positions)
    # (batch, time) is the same for all heads.
    at = expand_dims(given, range(1, x.ndim - 2)) if given.ndim == 2 else given
    shared = broadcast_shape([at.shape, x.shape[:-1]])
    if (
        shared is None
        or len(shared) >= x.ndim
        or any(a == 1 != b for a, b in zip(x.shape, shared, strict=False))
    ):
        raise shape_error("rotary needs one position for each step of time", [x, given])
    speeds = constant(float(base) ** (-np.arange(0, depth, 2) / max(depth, 1)), x.dtype)
    axis = -1 if interleaved else -2
    angles = expand_dims(expand_dims(cast(at, x.dtype), -1) * speeds, axis)
    pairs = reshape(x, (*x.shape[:-1], *((depth // 2, 2) if interleaved else (2, depth // 2))))
    signs = constant([-1, 1] if interleaved else [[-1], [1]], x.dtype)
    return reshape(pairs * cos(angles) + flip(pairs, axis) * (signs * sin(angles)), x.shape)
