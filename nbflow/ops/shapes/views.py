"""Ops that rearrange all the elements of a tensor. Compiled, they only change an index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbflow.ir import dims
from nbflow.ir.dims import Shape
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.index import ZERO, Position, ravel, unravel
from nbflow.ir.messages import shape_error
from nbflow.ir.types import Type
from nbflow.ops.core.axes import one_axis, several_axes
from nbflow.ops.core.record import TensorOp, like_first
from nbflow.ops.core.sources import as_tensor, checked_shape
from nbflow.ops.core.tensor import Tensor


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    """The same axes, once another has been added in front."""
    return tuple(axis + 1 for axis in axes)


def _infer_reshape(x: Value, *, shape: Shape) -> Type:
    if dims.agree(dims.count(x.shape), dims.count(shape)) is None:
        raise shape_error(
            f"reshape to {dims.show(shape)} needs {dims.count(shape)} elements",
            [x],
            f"Choose a shape with {dims.count(x.shape)} elements; one of its dims may be -1.",
        )
    return Type(shape, x.dtype)


def _locate_reshape(position: Position, source: tuple[int, ...], *, shape: Any) -> Position:
    if [n for n in source if n != 1] != [n for n in shape if n != 1]:
        return unravel(ravel(position, shape), source)
    moving = (index for index, size in zip(position, shape, strict=True) if size != 1)
    return tuple(ZERO if size == 1 else next(moving) for size in source)


def _simplify_reshape(x: Tensor, *, shape: Shape) -> Tensor | None:
    if x.node.op is reshape_op:
        return reshape(x.node.inputs[0], shape)
    return x if x.shape == shape else None


reshape_op = TensorOp(
    "reshape",
    Kind.VIEW,
    infer=_infer_reshape,
    reference=lambda x, shape: x.reshape(shape),
    scalar=_locate_reshape,
    simplify=_simplify_reshape,
    vjp=lambda g, y, x, shape: reshape(g, x.shape),
    batch=lambda node, x, shape: reshape(x, (x.shape[0], *shape)),
)


def _simplify_transpose(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    if x.node.op is transpose_op:
        return transpose(x.node.inputs[0], [x.node.attrs["axes"][axis] for axis in axes])
    return None


transpose_op = TensorOp(
    "transpose",
    Kind.VIEW,
    infer=lambda x, axes: Type(tuple(x.shape[axis] for axis in axes), x.dtype),
    reference=lambda x, axes: x.transpose(axes),
    scalar=lambda position, source, axes: tuple(position[axes.index(a)] for a in range(len(axes))),
    simplify=_simplify_transpose,
    vjp=lambda g, y, x, axes: transpose(g, np.argsort(axes)),
    batch=lambda node, x, axes: transpose(x, (0, *shifted(axes))),
)


def _infer_broadcast(x: Value, *, shape: Shape, axes: tuple[int, ...]) -> Type:
    """`axes` are fixed when the node is built, so a batch of one never changes the gradient."""
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    kept = tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))
    if dims.agree_shapes(padded, kept) is None:
        raise shape_error(
            f"Broadcasting to {dims.show(shape)} needs each size to match or be a literal 1",
            [x],
            "Shapes are aligned at their last axes. Use nf.expand_dims to add an axis of size 1.",
        )
    return Type(shape, x.dtype)


def _locate_broadcast(position: Position, source: tuple[int, ...], **attrs: Any) -> Position:
    aligned = position[len(position) - len(source) :]
    return tuple(ZERO if size == 1 else index for index, size in zip(aligned, source, strict=True))


def _batch_broadcast(node: Node, x: Tensor, *, shape: Shape, axes: tuple[int, ...]) -> Tensor:
    padded = expand_dims(x, range(1, len(shape) + 2 - x.ndim))
    return broadcast_op(padded, shape=(x.shape[0], *shape), axes=shifted(axes))


broadcast_op: TensorOp = TensorOp(
    "broadcast",
    Kind.VIEW,
    infer=_infer_broadcast,
    reference=lambda x, shape, axes: np.broadcast_to(x, shape),
    scalar=_locate_broadcast,
    vjp=lambda g, y, x, shape, axes: reshape(g.sum(axes), x.shape),
    batch=_batch_broadcast,
)

flip_op = TensorOp(
    "flip",
    Kind.VIEW,
    infer=like_first,
    reference=lambda x, axes: np.flip(x, axes),
    scalar=lambda position, source, axes: tuple(
        index * -1 + (source[a] - 1) if a in axes else index for a, index in enumerate(position)
    ),
    vjp=lambda g, y, x, axes: flip(g, axes),
    batch=lambda node, x, axes: flip(x, shifted(axes)),
)


def reshape(x: Any, shape: Any) -> Tensor:
    """The same elements, in row-major order, in another shape. One dim may be -1.

    >>> nf.reshape(nf.placeholder(("batch", 2, 3)), (-1, 3)).shape
    (2*batch, 3)
    """
    x, shape = as_tensor(x), dims.as_shape(shape)
    if shape.count(-1) == 1:
        free = x.size // dims.count(dim for dim in shape if dim != -1)
        shape = tuple(free if dim == -1 else dim for dim in shape)
    return x if shape == x.shape else reshape_op(x, shape=checked_shape(shape))


def transpose(x: Any, axes: Sequence[int] | Any = None) -> Tensor:
    """`x` with its axes in the order `axes`; reversed by default.

    >>> nf.transpose(nf.zeros((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    x = as_tensor(x)
    order = tuple(range(x.ndim))[::-1] if axes is None else several_axes("transpose", x, axes)
    if len(order) != x.ndim:
        raise shape_error(f"transpose was given {len(order)} axes", [x], "Name each axis once.")
    return x if order == tuple(range(x.ndim)) else transpose_op(x, axes=order)


def broadcast_to(x: Any, shape: Any) -> Tensor:
    """`x` repeated along new leading axes, and along its axes of size 1.

    >>> nf.run(nf.broadcast_to([[1], [2]], (2, 3))).tolist()
    [[1, 1, 1], [2, 2, 2]]
    """
    x, shape = as_tensor(x), checked_shape(shape)
    if x.shape == shape:
        return x
    added = len(shape) - x.ndim
    axes = tuple(a for a in range(len(shape)) if a < added or x.shape[a - added] == 1 != shape[a])
    return broadcast_op(x, shape=shape, axes=axes)


def expand_dims(x: Any, axis: int | Sequence[int]) -> Tensor:
    """`x` with new axes of size 1, at the positions `axis` of the result.

    >>> nf.expand_dims(nf.zeros((2, 3)), (0, -1)).shape
    (1, 2, 3, 1)
    """
    x = as_tensor(x)
    rank = x.ndim + np.size(axis)
    axes, old = several_axes("expand_dims", x, axis, rank), iter(x.shape)
    return reshape(x, [1 if a in axes else next(old) for a in range(rank)])


def squeeze(x: Any, axis: int | Sequence[int] | None = None) -> Tensor:
    """`x` without the axes `axis`; by default, without all whose size is a literal 1.

    >>> nf.squeeze(nf.zeros((1, 3, 1)), 0).shape
    (3, 1)
    """
    x = as_tensor(x)
    ones = [a for a, dim in enumerate(x.shape) if dim == 1]
    axes = several_axes("squeeze", x, ones if axis is None else axis)
    if any(dims.agree(x.shape[a], 1) is None for a in axes):
        raise shape_error(f"squeeze needs axis {axis} to have size 1", [x], "Index it instead.")
    return reshape(x, [dim for a, dim in enumerate(x.shape) if a not in axes])


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged.

    >>> nf.swapaxes(nf.zeros((2, 3, 4)), 0, -1).shape
    (4, 3, 2)
    """
    x = as_tensor(x)
    a, b = one_axis("swapaxes", x, axis1), one_axis("swapaxes", x, axis2)
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """`x` with the axes `source` moved to `destination`, and the others in their order.

    >>> nf.moveaxis(nf.zeros((2, 3, 4)), -1, 0).shape
    (4, 2, 3)
    """
    x = as_tensor(x)
    moved, places = several_axes("moveaxis", x, source), several_axes("moveaxis", x, destination)
    if len(moved) != len(places):
        raise shape_error(f"moveaxis needs a place for each of the axes {source}", [x])
    at = dict(zip(places, moved, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in moved)
    return transpose(x, [at[axis] if axis in at else next(others) for axis in range(x.ndim)])


def flip(x: Any, axis: int | Sequence[int] | None = None) -> Tensor:
    """`x` with the entries of `axis` in reverse order; of every axis by default.

    >>> nf.run(nf.flip([[1, 2], [3, 4]], axis=1)).tolist()
    [[2, 1], [4, 3]]
    """
    x = as_tensor(x)
    return flip_op(x, axes=several_axes("flip", x, axis))


def flatten(x: Any) -> Tensor:
    """(N, ...) as (N, features), row-major.

    >>> nf.flatten(nf.placeholder(("batch", 28, 28))).shape
    (batch, 784)
    """
    x = as_tensor(x)
    return reshape(x, (x.shape[one_axis("flatten", x, 0)], dims.count(x.shape[1:])))


def unflatten(x: Any, shape: Any) -> Tensor:
    """(N, features) as (N, *shape), row-major.

    >>> nf.unflatten(nf.placeholder(("batch", 784)), (28, -1)).shape
    (batch, 28, 28)
    """
    x, shape = as_tensor(x), dims.as_shape(shape)
    free = dims.count(x.shape[1:]) // dims.count(dim for dim in shape if dim != -1)
    rows = x.shape[one_axis("unflatten", x, 0)]
    return reshape(x, (rows, *(free if dim == -1 else dim for dim in shape)))
