"""Stable sorting. The one op finds the order; the values follow by a gather, as do gradients."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from nbflow.ir import dims
from nbflow.ir.graph import Value
from nbflow.ir.messages import shape_error
from nbflow.ir.types import INT64, Type
from nbflow.ops.algebra import reductions
from nbflow.ops.core.axes import one_axis
from nbflow.ops.core.batching import same_op
from nbflow.ops.core.sources import as_tensor, iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.logic import equal, isnan, where
from nbflow.ops.families import on_host
from nbflow.ops.shapes.indexing import gather_along
from nbflow.ops.shapes.slicing import slice_along
from nbflow.ops.shapes.views import expand_dims, flip, moveaxis, reshape

_MOST_COUNTED = 64
"""Up to this length, comparing all pairs in a kernel is cheaper than a call to NumPy."""


def _infer(x: Value) -> Type:
    one_axis("argsort", x, -1)
    return Type(x.shape, INT64)


def _by_counting(x: Tensor) -> Tensor | None:
    """An element's place is the number of those that go before it."""
    if not isinstance(size := x.shape[-1], int) or size > _MOST_COUNTED:
        return None
    positions = iota_op(size=size)
    own, other = expand_dims(x, -1), expand_dims(x, -2)
    earlier = positions < expand_dims(positions, 1)
    before = (other < own) | (equal(other, own) & earlier)
    if x.dtype.kind == "f":
        before |= isnan(own) & (earlier | ~isnan(other))
    places = expand_dims(reductions.sum(before, -1), -2)
    return reductions.sum(where(equal(places, expand_dims(positions, 1)), positions, 0), -1)


argsort_op = on_host(
    "argsort",
    infer=_infer,
    reference=lambda x: np.argsort(x, kind="stable"),
    expand=_by_counting,
    vjp=None,
    batch=same_op,
)
"""The positions that sort the last axis, with NaN last."""


def _along(op: str, x: Any, axis: int | None) -> tuple[Tensor, int]:
    x = as_tensor(x)
    return (reshape(x, -1), 0) if axis is None else (x, one_axis(op, x, axis))


def argsort(x: Any, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The positions that sort `x` along `axis`. Equal elements keep their order; NaN is largest.

    >>> nf.run(nf.argsort([3, 1, 3, 2])).tolist()
    [1, 3, 0, 2]
    """
    x, axis = _along("argsort", x, axis)
    rows = moveaxis(x, axis, -1)
    if not descending:
        return moveaxis(argsort_op(rows), -1, axis)
    return moveaxis(rows.shape[-1] - 1 - flip(argsort_op(flip(rows, -1)), -1), -1, axis)


def sort(x: Any, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """`x` in order along `axis`; flattened first if that is `None`. NaN is largest.

    >>> nf.run(nf.sort([3, 1, 3, 2])).tolist()
    [1, 2, 3, 3]
    """
    x, axis = _along("sort", x, axis)
    return gather_along("sort", x, argsort(x, axis, descending=descending), axis)


class TopK(NamedTuple):
    """The largest elements along an axis, and their positions."""

    values: Tensor
    indices: Tensor


def top_k(x: Any, k: Any, axis: int = -1) -> TopK:
    """The `k` largest elements along `axis`, largest first, and their positions.

    Of equal elements, the earlier comes first.

    >>> [part.tolist() for part in nf.run(nf.top_k([3, 1, 3, 7], 2))]
    [[7, 3], [3, 0]]
    """
    x, axis = _along("top_k", x, axis)
    if hasattr(k, "__index__") and not isinstance(k, dims.Size):
        k = operator.index(k)
    room = [k, x.shape[axis] - k] if isinstance(k, int | dims.Size) else [-1]
    if any(isinstance(n, int) and n < 0 for n in room):
        rule = f"top_k needs a whole number k from 0 up to the size of axis {axis}, not {k!r}"
        raise shape_error(rule, [x])
    indices = slice_along(argsort(x, axis, descending=True), axis, 0, k)
    return TopK(gather_along("top_k", x, indices, axis), indices)
