"""The gather and scatter ops, which read and write at indices held in tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow.ir import dims
from nbflow.ir.errors import OutOfRangeError
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.index import Position
from nbflow.ir.messages import lines_of, name_of, shape_error
from nbflow.ir.scalar import Operand, Scalar
from nbflow.ir.types import INT64, Array, Type
from nbflow.ops.core.batching import mapped, with_axis
from nbflow.ops.core.promotion import cast, common_shape
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.sources import full, iota_op, zeros, zeros_like
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.logic import equal, where
from nbflow.ops.families import check
from nbflow.ops.shapes.views import broadcast_to, expand_dims, reshape


def _out_of_range(node: Node, element: int) -> OutOfRangeError:
    user, what, low, size = (node.attrs[key] for key in ("user", "what", "low", "size"))
    (ids,) = node.inputs
    remedy = f"Use values from {low} to {size - 1}." if size else "That axis is empty."
    room = f"{size - 1} steps" if what == "length" else f"size {size}"
    if not isinstance(size, int):  # a padded step that was queued among others
        room, remedy = "the size that was fed", "Fetch something from the step to see that size."
    if element < 0 and user in ("softmax_cross_entropy", "accuracy"):
        remedy += f" To leave such examples out, pass ignore_index={element}."
    return OutOfRangeError(
        f"{user} was given the {what} {element} in {name_of(ids)}, which is out of range for "
        f"{room}.\n  {node.origin}\n{lines_of([ids])}\n{remedy}"
    )


in_range_op = check(
    "in_range",
    reference=lambda x, low, size, **attrs: (x >= low) & (x < size),
    scalar=lambda x, low, size, **attrs: (x >= low) & (x < size),
    fault=_out_of_range,
)


def in_range(ids: Tensor, size: dims.Dim, user: str, what: str, *, wrap: bool = False) -> Tensor:
    """`ids` as int64, with a check that fails the step in the name of the op `user`.

    With `wrap`, negative ids count from the end.
    """
    source = ids.node
    while source.op.kind is Kind.VIEW:
        source = source.inputs[0].node
    ids = in_range_op(cast(ids, INT64), low=-size if wrap else 0, size=size, user=user, what=what)
    return where(ids < 0, ids + size, ids) if wrap and source.op is not iota_op else ids


def _infer_gather(x: Value, *indices: Value) -> Type:
    shape = common_shape("Indexing", indices)
    if 0 in x.shape[: len(indices)] and isinstance(n := dims.count(shape), int) and n:
        raise shape_error("Indexing needs an axis that is not empty", [x])
    return Type(shape + x.shape[len(indices) :], x.dtype)


def _gathered(position: Position, x: Operand, *indices: Operand) -> Scalar:
    rank = len(indices[0].shape)
    return x.pick([ids.at(position[:rank]) for ids in indices], position[rank:])


def _vjp_gather(g: Tensor, y: Tensor, x: Tensor, *indices: Tensor) -> list[Tensor | None]:
    rows = indices[0]
    for ids, size in zip(indices[1:], x.shape[1:], strict=False):
        rows = rows * size + ids
    width = dims.count(x.shape[len(indices) :])
    table = zeros((dims.count(x.shape[: len(indices)]), width), g.dtype)
    summed = scatter_op(table, reshape(rows, rows.size), reshape(g, (rows.size, width)), add=True)
    return [reshape(summed, x.shape), *[None] * len(indices)]


def _batch_gather(node: Node, *values: Tensor) -> Tensor:
    """A table for each entry of the new axis is one larger table, with one more index."""
    table, *indices = with_axis(node, values)
    if not mapped(node, values)[0]:
        return gather_op(values[0], *indices)
    entries = expand_dims(iota_op(size=table.shape[0]), range(1, indices[0].ndim))
    return gather_op(table, broadcast_to(entries, indices[0].shape), *indices)


gather_op: TensorOp = TensorOp(
    "gather",
    Kind.INDEXED,
    infer=_infer_gather,
    reference=lambda x, *indices: x[indices],
    scalar=_gathered,
    vjp=_vjp_gather,
    batch=_batch_gather,
)
"""`x[i, j, ...]` for int64 tensors of one shape that have been through `in_range`."""


def _infer_scatter(table: Value, rows: Value, updates: Value, *, add: bool) -> Type:
    if dims.agree_shapes(rows.shape + table.shape[1:], updates.shape) is None:
        raise shape_error("scatter needs one update for each index", [rows, updates])
    return table.type


def _scatter(table: Array, rows: Array, updates: Array, *, add: bool) -> Array:
    result = table.copy()
    if add:
        np.add.at(result, rows, updates)
    else:
        result[rows] = updates
    return result


def _vjp_scatter(
    g: Tensor, y: Tensor, table: Tensor, rows: Tensor, updates: Tensor, *, add: bool
) -> tuple[Any, ...]:
    if add:
        return g, None, gather_op(g, rows)
    order = expand_dims(iota_op(size=rows.shape[0]), 1)
    writers = scatter_op(full((table.shape[0], 1), -1), rows, order, add=False)
    survived = equal(gather_op(writers, rows), order)
    kept = scatter_op(g, rows, zeros_like(updates), add=False)
    return kept, None, where(survived, gather_op(g, rows), 0)


def _batch_scatter(node: Node, *values: Tensor, **attrs: Any) -> Tensor:
    """The tables are laid end to end."""
    tables, rows, updates = with_axis(node, values)
    count, length, width = tables.shape
    rows = reshape(rows + expand_dims(iota_op(size=count), 1) * length, rows.size)
    table, updates = reshape(tables, (count * length, width)), reshape(updates, (rows.size, width))
    return reshape(scatter_op(table, rows, updates, **attrs), tables.shape)


scatter_op: TensorOp = TensorOp(
    "scatter", Kind.SCATTER, _infer_scatter, _scatter, _vjp_scatter, batch=_batch_scatter
)
"""A table (V, D) with `updates` (N, D) added to, or written over, its `rows` (N,), in order."""
