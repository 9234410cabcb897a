"""Ops that place elements by a dynamic size, written again as gathers at computed positions.

Each function takes an op's operands and attributes, and gives the same result from other ops, or
`None` if the op is right as it is at any bound. None of them knows of padding: the sizes in their
arithmetic become true sizes when the padder goes through what they have built.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from nbflow import ops
from nbflow.ir import dims
from nbflow.ir.dims import Dim, Shape, Size
from nbflow.ir.graph import Op, Rule
from nbflow.ops.core.sources import iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.gather_scatter import gather_op
from nbflow.ops.shapes.slicing import concatenate_op, pad_op, replaced, slice_op
from nbflow.ops.shapes.views import flip_op, reshape_op


def _positions(shape: Shape, axis: int) -> Tensor:
    """Each element's position on `axis`, in a shape that broadcasts to `shape`."""
    return ops.expand_dims(iota_op(size=shape[axis]), range(1, len(shape) - axis))


def _taken(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """`take`, without its check. Kernels clamp the positions."""
    return ops.moveaxis(gather_op(ops.moveaxis(x, axis, 0), positions), 0, axis)


def _shifted(x: Tensor, axis: int, by: Dim, size: Dim, before: Any) -> Tensor:
    """`size` entries of `axis`: `by` of them from `before`, and then those of `x`."""
    moved = _taken(x, axis, iota_op(size=size) - by)
    return ops.where(_positions(moved.shape, axis) < by, before, moved)


def _reshape(x: Tensor, *, shape: Shape) -> Tensor | None:
    """Merging (batch, time) would leave each row's padding among the true elements."""
    old, new = _disturbed(x.shape, shape)
    if not old:
        return None
    head = shape[:new]
    terms = (_positions(head, axis) * dims.count(head[axis + 1 :]) for axis in range(new))
    flat = ops.broadcast_to(sum(terms, ops.constant(0, "int64")), head)
    if x.node.op is iota_op:  # such as the element numbers of a random draw
        width = dims.count(shape[new:])
        within = ops.reshape(iota_op(size=width), shape[new:])
        return ops.expand_dims(flat, range(new, len(shape))) * width + within
    source, places = x.shape[:old], [flat]
    for size in reversed(source[1:]):
        before = places[0] // size  # a remainder would take another division
        places[:1] = before, places[0] - before * size
    return gather_op(ops.reshape(x, (*source, *shape[new:])), *places)


def _disturbed(old: Shape, new: Shape) -> tuple[int, int]:
    """How many leading axes of each shape it takes to cover all that a reshape mixes up.

    Two shapes split into groups of axes with equal counts. A group is left alone by padding if
    only its first axis is dynamic, on both sides.
    """
    counts = [[dims.count(shape[:end]) for end in range(len(shape) + 1)] for shape in (old, new)]
    cuts = [(i, counts[1].index(n)) for i, n in enumerate(counts[0]) if n in counts[1]]
    found = 0, 0
    for (i, j), (k, m) in itertools.pairwise([*cuts, (len(old), len(new))]):
        groups = ([dim for dim in group if dim != 1] for group in (old[i:k], new[j:m]))
        if any(isinstance(dim, Size) for group in groups for dim in group[1:]):
            found = k, m
    return found


def _flip(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    dynamic = [axis for axis in axes if isinstance(x.shape[axis], Size)]
    for axis in dynamic:
        x = _taken(x, axis, (x.shape[axis] - 1) - iota_op(size=x.shape[axis]))
    static = tuple(axis for axis in axes if axis not in dynamic)
    return (flip_op(x, axes=static) if static else x) if dynamic else None


def _slice(x: Tensor, *, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Tensor | None:
    for axis in _dynamic_axes(starts):
        x = _taken(x, axis, iota_op(size=shape[axis]) * steps[axis] + starts[axis])
        rest = {"starts": replaced(starts, axis, 0), "steps": replaced(steps, axis, 1)}
        return slice_op(x, shape=shape, **rest)
    return None


def _pad(x: Tensor, *, starts: Shape, shape: Shape, fill: Any, steps: Any) -> Tensor | None:
    for axis in _dynamic_axes(starts):
        x = pad_op(x, starts=replaced(starts, axis, 0), steps=steps, shape=shape, fill=fill)
        return _shifted(x, axis, starts[axis], shape[axis], ops.constant(fill, x.dtype))
    return None


def _concatenate(*xs: Tensor, axis: int) -> Tensor | None:
    """Only the padding of the last part ends up after all true elements."""
    if not _dynamic_axes([x.shape[axis] for x in xs[:-1]]):
        return None
    first, *rest = xs
    total, start = sum(x.shape[axis] for x in xs), first.shape[axis]
    joined = _taken(_never_empty(first, axis), axis, iota_op(size=total))
    for x in rest:
        joined = _shifted(_never_empty(x, axis), axis, start, total, joined)
        start += x.shape[axis]
    return joined


def _never_empty(x: Tensor, axis: int) -> Tensor:
    """`x`, with one more entry if `axis` may have none, since a gather has to read something."""
    size = x.shape[axis]
    if size.symbol if isinstance(size, Size) else size:
        return x
    return ops.pad(x, [(0, int(a == axis)) for a in range(x.ndim)])


def _dynamic_axes(shape: Sequence[Dim]) -> list[int]:
    return [axis for axis, dim in enumerate(shape) if isinstance(dim, Size)]


AS_GATHERS: dict[Op, Rule] = {
    reshape_op: _reshape,
    flip_op: _flip,
    slice_op: _slice,
    pad_op: _pad,
    concatenate_op: _concatenate,
}
