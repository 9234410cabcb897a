"""Ranges of numbers, and the diagonals and triangles of matrices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbflow.ir import dims, limits
from nbflow.ir.errors import GraphError
from nbflow.ir.messages import shape_error
from nbflow.ir.types import INT64, as_dtype
from nbflow.ops.algebra import reductions
from nbflow.ops.core.promotion import cast
from nbflow.ops.core.sources import as_tensor, constant, iota_op, zeros_like
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.logic import equal, where
from nbflow.ops.shapes.views import expand_dims, moveaxis


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    """The numbers from `start` up to but without `stop`. A bound may be a dynamic dim.

    >>> nf.run(nf.arange(1, 7, 2)).tolist()
    [1, 3, 5]
    """
    start, stop = (0, start) if stop is None else (start, stop)
    if step == 0:
        raise GraphError("The step of arange cannot be 0.")
    if not any(isinstance(end, dims.Size) for end in (start, stop)):
        with limits.allocating("arange", (max(math.ceil((stop - start) / step), 0),)):
            return constant(np.arange(start, stop, step), dtype)
    span = stop - start if step > 0 else start - stop
    count = span if (start, step) == (0, 1) else dims.larger((span - 1) // abs(step) + 1, 0)
    numbers = iota_op(size=count)
    numbers = numbers if (start, step) == (0, 1) else numbers * step + start
    return cast(numbers, INT64 if dtype is None else dtype)


def linspace(start: float, stop: float, num: int = 50, dtype: Any = None) -> Tensor:
    """`num` evenly spaced numbers, with both ends.

    >>> nf.run(nf.linspace(0, 1, 3)).tolist()
    [0.0, 0.5, 1.0]
    """
    with limits.allocating("linspace", (num,)):
        return constant(np.linspace(start, stop, num), dtype)


def offsets(rows: dims.Dim, columns: dims.Dim) -> Tensor:
    """For each element of a matrix, how far right of the main diagonal it is."""
    return iota_op(size=columns) - expand_dims(iota_op(size=rows), 1)


def eye(n: Any, m: Any = None, k: int = 0, dtype: Any = None) -> Tensor:
    """A matrix with ones on the diagonal `k`.

    >>> nf.run(nf.eye(2, 3, k=1)).tolist()
    [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    rows = dims.as_dim(n)
    return cast(equal(offsets(rows, rows if m is None else dims.as_dim(m)), k), as_dtype(dtype))


def tril(x: Any, k: int = 0) -> Tensor:
    """The matrices in `x`, with zeros above the diagonal `k`.

    >>> nf.run(nf.tril([[1, 2], [3, 4]])).tolist()
    [[1, 0], [3, 4]]
    """
    x = _matrices("tril", x)
    return where(offsets(*x.shape[-2:]) <= k, x, zeros_like(x))


def triu(x: Any, k: int = 0) -> Tensor:
    """The matrices in `x`, with zeros below the diagonal `k`.

    >>> nf.run(nf.triu([[1, 2], [3, 4]], k=1)).tolist()
    [[0, 2], [0, 0]]
    """
    x = _matrices("triu", x)
    return where(offsets(*x.shape[-2:]) >= k, x, zeros_like(x))


def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The diagonal of two axes, as a new last axis.

    >>> nf.run(nf.diagonal([[1, 2], [3, 4]])).tolist()
    [1, 4]
    """
    x = moveaxis(_matrices("diagonal", x), (axis1, axis2), (-2, -1))
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    along = iota_op(size=dims.smaller(*x.shape[-2:]))
    return x[..., along, along]


def trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum of a diagonal.

    >>> nf.run(nf.trace([[1, 2], [3, 4]])).tolist()
    5
    """
    return reductions.sum(diagonal(x, offset, axis1, axis2), -1)


def _matrices(op: str, x: Any) -> Tensor:
    tensor = as_tensor(x)
    if tensor.ndim < 2:
        raise shape_error(f"{op} needs at least two axes", [tensor], "Reshape it to a matrix.")
    return tensor
