"""NumPy's indexing, for reading and for writing."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from nbflow.ir import dims
from nbflow.ir.dims import Dim
from nbflow.ir.errors import DTypeError, GraphError, OutOfRangeError
from nbflow.ir.messages import explain, shape_error
from nbflow.ir.types import BOOL, INT64
from nbflow.ops.core.axes import one_axis
from nbflow.ops.core.promotion import broadcast_together, cast, promote
from nbflow.ops.core.sources import as_tensor, iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.gather_scatter import gather_op, in_range, scatter_op
from nbflow.ops.shapes.slicing import slice_op
from nbflow.ops.shapes.views import broadcast_to, expand_dims, flip, moveaxis, reshape

_ALL = slice(None)


def getitem(x: Tensor, index: Any) -> Tensor:
    """`x[index]`, with ints, slices, `None`, `...` and arrays of integers."""
    written = [item for part in _parts(index) for item in _items(part, x)]
    items = _one_for_each_axis(x, written)
    if not any(isinstance(item, Tensor) for item in items):
        return _sliced(x, items)
    axes = [axis for axis, item in enumerate(items) if _picks(item)]
    block = _sliced(x, [_ALL if _picks(item) else item for item in items])
    picked = _gathered("Indexing", block, axes, [as_tensor(items[axis]) for axis in axes])
    # NumPy puts the new axes first, unless the arrays were written side by side.
    places = [place for place, item in enumerate(written) if _picks(item)]
    start = axes[0] if places[-1] - places[0] == len(places) - 1 else 0
    rank = picked.ndim - (block.ndim - len(axes))
    return moveaxis(picked, range(rank), range(start, start + rank))


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """The entries of `axis` at `indices`; of the flattened `x` by default.

    >>> nf.run(nf.take([[1, 2], [3, 4]], [1, 1, 0], axis=1)).tolist()
    [[2, 2, 1], [4, 4, 3]]
    """
    x, ids = as_tensor(x), _integers("take", indices)
    x, axis = (reshape(x, -1), 0) if axis is None else (x, one_axis("take", x, axis))
    picked = _gathered("take", x, [axis], [ids])
    return moveaxis(picked, range(ids.ndim), range(axis, axis + ids.ndim))


def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Tensor:
    """For each position on the other axes, the entries of `axis` at that position's `indices`.

    >>> nf.run(nf.take_along_axis([[1, 2], [3, 4]], [[1], [0]])).tolist()
    [[2], [3]]
    """
    x, ids = as_tensor(x), _integers("take_along_axis", indices)
    x, axis = (reshape(x, -1), 0) if axis is None else (x, one_axis("take_along_axis", x, axis))
    if ids.ndim != x.ndim:
        remedy = f"Give the indices an axis {axis} with nf.expand_dims."
        raise shape_error("take_along_axis needs operands of one rank", [x, ids], remedy)
    ids = in_range(ids, x.shape[axis], "take_along_axis", "index", wrap=True)
    return gather_along("take_along_axis", x, ids, axis)


def gather_along(op: str, x: Tensor, ids: Tensor, axis: int) -> Tensor:
    """`take_along_axis` for `ids` that are known to be in range."""
    grid = [expand_dims(iota_op(size=n), range(1, x.ndim - a)) for a, n in enumerate(x.shape)]
    grid[axis] = ids
    return gather_op(x, *broadcast_together(op, grid))


def embedding(table: Any, ids: Any) -> Tensor:
    """The rows of `table` (tokens, features) for `ids` (...). A negative id is an error.

    >>> nf.run(nf.embedding([[0.0, 0.5], [1.0, 1.5]], [1, 1, 0])).tolist()
    [[1.0, 1.5], [1.0, 1.5], [0.0, 0.5]]
    """
    table = as_tensor(table)
    tokens = table.shape[one_axis("embedding", table, 0)]
    return gather_op(table, in_range(_integers("embedding", ids), tokens, "embedding", "token id"))


def scatter(x: Any, index: Any, values: Any, *, add: bool = False) -> Tensor:
    """A copy of `x` after `x[index] = values`, or after `np.add.at(x, index, values)`.

    Where an index repeats, the last value is kept, or with `add` they all add up.

    >>> nf.run(nf.scatter([0, 0, 0], [2, 0, 2], [1, 2, 3], add=True)).tolist()
    [2, 0, 4]
    """
    x, values = promote("scatter", [x, values], "number" if add else "any")
    # Whatever the index leaves alone at the end of the shape moves as whole rows.
    items = [item for part in _parts(index) for item in _items(part, x)]
    _one_for_each_axis(x, items)
    whole = any(item is ... for item in items)
    rank = x.ndim if whole else sum(item is not None for item in items)
    count, width = dims.count(x.shape[:rank]), dims.count(x.shape[rank:])
    rows = getitem(reshape(iota_op(size=count), x.shape[:rank]), tuple(items))
    updates = reshape(broadcast_to(values, rows.shape + x.shape[rank:]), (rows.size, width))
    table = scatter_op(reshape(x, (count, width)), reshape(rows, rows.size), updates, add=bool(add))
    return reshape(table, x.shape)


def _parts(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _items(part: Any, x: Tensor) -> list[Any]:
    """One part of an index as `None`, `...`, a slice, a dim, or tensors of integers."""
    if part is None or part is ... or isinstance(part, slice | dims.Size):
        return [part]
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return [int(part)]
    if not isinstance(part, Tensor) and (mask := np.asarray(part)).dtype == BOOL and mask.ndim:
        return [*map(as_tensor, np.nonzero(mask))]
    return [_integers("Indexing", part)]


def _integers(op: str, indices: Any) -> Tensor:
    ids = as_tensor(indices)
    if ids.dtype.kind in "iu" or ids.size == 0:
        return cast(ids, INT64)
    remedy = (
        "A mask would make the shape depend on data. Use nf.where(mask, x, 0) instead."
        if ids.dtype == BOOL
        else 'Give the indices the type "int64", or use nf.cast.'
    )
    raise DTypeError(explain(f"{op} needs integer indices", [ids], remedy, types=True))


def _picks(item: Any) -> bool:
    return isinstance(item, Tensor | int | dims.Size)


def _one_for_each_axis(x: Tensor, items: list[Any]) -> list[Any]:
    dots = [place for place, item in enumerate(items) if item is ...]
    if len(dots) > 1:
        raise GraphError("An index can hold ... only once. Write : for the other axes.")
    named = sum(item is not None and item is not ... for item in items)
    if named > x.ndim:
        raise shape_error(f"An index of {named} parts needs as many axes", [x], "Drop an index.")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[_ALL] * (x.ndim - named), *items[at + 1 :]]


def _gathered(op: str, x: Tensor, axes: list[int], indices: list[Tensor]) -> Tensor:
    pairs = zip(indices, axes, strict=True)
    checked = [in_range(ids, x.shape[axis], op, "index", wrap=True) for ids, axis in pairs]
    return gather_op(moveaxis(x, axes, range(len(axes))), *broadcast_together(op, checked))


def _sliced(x: Tensor, items: list[Any]) -> Tensor:
    ranges: list[tuple[Dim, int, Dim]] = []
    shape: list[Dim] = []
    for item in items:
        axis = len(ranges)
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            start, stop, step = _bound(item.start), _bound(item.stop), item.step
            step = 1 if step is None else operator.index(step)
            if step < 0:
                x = flip(x, axis)
                start, stop = (None if end is None else -1 - end for end in (start, stop))
            ranges.append(_range(start, stop, abs(step), x.shape[axis]))
            shape.append(ranges[-1][2])
        else:
            ranges.append((_position(x, axis, item), 1, 1))
    starts, steps, block = (tuple(each[part] for each in ranges) for part in range(3))
    if block != x.shape:
        x = slice_op(x, starts=starts, steps=steps, shape=block)
    return reshape(x, shape)


def _bound(bound: Any) -> Dim | None:
    if isinstance(bound, Tensor):
        raise DTypeError(
            "The bounds of a slice cannot be tensors, because its size has to be known before it "
            "runs. Write x[start + nf.arange(size)] for a window at a position that is data."
        )
    return bound if bound is None or isinstance(bound, dims.Size) else operator.index(bound)


def _from_start(index: Dim, size: Dim) -> Dim:
    """A dynamic index counts from the end if it is negative whatever is fed, as `-time` is."""
    parts = [index] if isinstance(index, int) else index.terms.values()
    return size + index if all(part < 0 for part in parts) else index


def _range(start: Dim | None, stop: Dim | None, step: int, size: Dim) -> tuple[Dim, int, Dim]:
    if not step:
        raise GraphError("The step of a slice cannot be 0.")
    first = 0 if start is None else _from_start(start, size)
    first = first if start is None or first == start else dims.larger(first, 0)
    end = size if stop is None else dims.smaller(_from_start(stop, size), size)
    count = (end - first + step - 1) // step
    return first, step, count if (first, end) == (0, size) else dims.larger(count, 0)


def _position(x: Tensor, axis: int, index: Dim) -> Dim:
    size = x.shape[axis]
    if isinstance(index, int) and isinstance(size, int) and not -size <= index < size:
        remedy = f"Use an index from {-size} to {size - 1}." if size else "That axis is empty."
        raise OutOfRangeError(explain(f"The index {index} has to fit axis {axis}", [x], remedy))
    return _from_start(index, size)
