"""Converters for the ONNX ops that read or write at positions that are data."""

from __future__ import annotations

from collections.abc import Sequence

from nbflow import ops
from nbflow.formats.onnx.protocol import chosen
from nbflow.ir import dims
from nbflow.ir.graph import Rule
from nbflow.ops.core.axes import one_axis
from nbflow.ops.core.sources import iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.gather_scatter import gather_op, in_range, scatter_op


def positions(shape: dims.Shape, axis: int) -> Tensor:
    """In a tensor of this `shape`, each element's own position along `axis`."""
    along = ops.expand_dims(iota_op(size=shape[axis]), range(1, len(shape) - axis))
    return ops.broadcast_to(along, shape)


def _element_indices(op: str, x: Tensor, ids: Tensor, axis: int) -> list[Tensor]:
    """An index for every axis of `x`. Along the others, `ids` may be shorter than `x`."""
    axis = one_axis(op, x, axis)
    return [
        in_range(ids if a == axis else positions(ids.shape, a), size, op, "index", wrap=a == axis)
        for a, size in zip(range(ids.ndim), x.shape, strict=True)
    ]


def _tuple_indices(op: str, x: Tensor, ids: Tensor, batch_dims: int = 0) -> list[Tensor]:
    """An index for each leading axis of `x`, from `ids` (..., axes)."""
    batch = [
        in_range(positions(ids.shape[:-1], a), x.shape[a], op, "index") for a in range(batch_dims)
    ]
    return batch + [
        in_range(ids[..., n], x.shape[batch_dims + n], op, "index", wrap=True)
        for n in range(ids.shape[-1])
    ]


def _scatter(x: Tensor, indices: Sequence[Tensor], updates: Tensor, reduction: str) -> Tensor:
    """`x` with `updates` (N..., rest) at `x[indices]`."""
    leading, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    rows = ops.zeros(updates.shape[: updates.ndim - len(rest)], "int64")
    for ids, size in zip(indices, leading, strict=True):
        rows = rows * size + ids
    table = ops.reshape(x, (dims.count(leading), dims.count(rest)))
    flat = ops.reshape(updates, (rows.size, dims.count(rest)))
    if reduction == "max":
        largest = ops.segment_max(flat, ops.reshape(rows, rows.size), table.shape[0])
        return ops.reshape(ops.cast(ops.maximum(table, largest), x.dtype), x.shape)
    add = chosen("reduction", reduction, {"none": False, "add": True})
    return ops.reshape(scatter_op(table, ops.reshape(rows, rows.size), flat, add=add), x.shape)


def _reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    time, own = positions(x.shape, time_axis), lengths[positions(x.shape, batch_axis)]
    return ops.take_along_axis(x, ops.where(time < own, own - 1 - time, time), time_axis)


TABLE: dict[str, Rule] = {
    "Gather": lambda x, ids, axis=0: ops.take(x, ids, axis),
    "GatherElements": lambda x, ids, axis=0: gather_op(
        x, *_element_indices("GatherElements", x, ids, axis)
    ),
    "GatherND": lambda x, ids, batch_dims=0: gather_op(
        x, *_tuple_indices("GatherND", x, ids, batch_dims)
    ),
    "ReverseSequence": _reverse_sequence,
    "ScatterElements": lambda x, ids, updates, axis=0, reduction="none": _scatter(
        x, _element_indices("ScatterElements", x, ids, axis), updates, reduction
    ),
    "ScatterND": lambda x, ids, updates, reduction="none": _scatter(
        x, _tuple_indices("ScatterND", x, ids), updates, reduction
    ),
}
