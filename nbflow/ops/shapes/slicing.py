"""The slice, pad and concatenate ops, each of which is another's gradient."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow.ir import dims, scalar
from nbflow.ir.dims import Shape
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.index import Position
from nbflow.ir.messages import shape_error
from nbflow.ir.scalar import Operand, Scalar
from nbflow.ir.types import Array, Type
from nbflow.ops.core.batching import along_axes
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.tensor import Tensor

Ints = tuple[int, ...]


def _slices(starts: Ints, steps: Ints, shape: Ints) -> tuple[slice, ...]:
    return tuple(slice(a, a + n * s, s) for a, s, n in zip(starts, steps, shape, strict=True))


def _require_inside(x: Value, block: Shape, whole: Shape, starts: Shape, steps: Ints) -> None:
    """Compiled code trusts these bounds, so they are checked whenever they are known."""
    for axis, (size, limit, start, step) in enumerate(
        zip(block, whole, starts, steps, strict=True)
    ):
        room = [size, start, limit - 1 - start - (size - 1) * step] if size != 0 else []
        if any(isinstance(n, int) and n < 0 for n in room):
            rule = f"A slice of length {size} from position {start} must fit axis {axis}"
            raise shape_error(rule, [x], "Check the indices against the size of each axis.")


def _infer_slice(x: Value, *, starts: Shape, steps: Ints, shape: Shape) -> Type:
    _require_inside(x, shape, x.shape, starts, steps)
    return Type(shape, x.dtype)


def _batch_block(
    node: Node, x: Tensor, *, starts: Shape, steps: Ints, shape: Shape, **attrs: Any
) -> Any:
    block = {"starts": (0, *starts), "steps": (1, *steps), "shape": (x.shape[0], *shape)}
    return Node(node.op, [x], block | attrs).outputs


slice_op = TensorOp(
    "slice",
    Kind.WINDOW,
    infer=_infer_slice,
    batch=_batch_block,
    reference=lambda x, starts, steps, shape: x[_slices(starts, steps, shape)],
    scalar=lambda position, source, starts, steps, shape: tuple(
        index * step + start for index, start, step in zip(position, starts, steps, strict=True)
    ),
    simplify=lambda x, starts, steps, shape: x if shape == x.shape else None,
    vjp=lambda g, y, x, starts, steps, shape: pad_op(
        g, starts=starts, steps=steps, shape=x.shape, fill=0
    ),
)
"""The block of the given `shape` that begins at `starts`. `steps` are positive."""


def _infer_pad(x: Value, *, starts: Shape, steps: Ints, shape: Shape, fill: float) -> Type:
    _require_inside(x, x.shape, shape, starts, steps)
    return Type(shape, x.dtype)


def _pad(x: Array, *, starts: Ints, steps: Ints, shape: Ints, fill: float) -> Array:
    result = np.full(shape, fill, x.dtype)
    result[_slices(starts, steps, x.shape)] = x
    return result


def _padded(
    position: Position, x: Operand, *, starts: Ints, steps: Ints, shape: Ints, fill: Any
) -> Scalar:
    source, tests = [], []
    for index, size, start, step, limit in zip(
        position, x.shape, starts, steps, shape, strict=True
    ):
        source.append((index - start) // step)
        if start > 0:
            tests.append(scalar.index(index) >= start)
        if start + size * step < limit:
            tests.append(scalar.index(index) < start + size * step)
        if step > 1:
            tests.append(scalar.equal(scalar.index((index - start) % step), 0))
    if not tests:
        return x.at(tuple(source))
    inside = tests[0]
    for test in tests[1:]:
        inside &= test
    return scalar.select(inside, x.at(tuple(source), inside), fill)


pad_op: TensorOp = TensorOp(
    "pad",
    Kind.INDEXED,
    infer=_infer_pad,
    batch=_batch_block,
    reference=_pad,
    scalar=_padded,
    simplify=lambda x, starts, steps, shape, fill: x if shape == x.shape else None,
    vjp=lambda g, y, x, starts, steps, shape, fill: slice_op(
        g, starts=starts, steps=steps, shape=x.shape
    ),
)
"""The reverse of a slice: `x` set into a tensor of the given `shape` that is otherwise `fill`."""


def replaced(shape: tuple[Any, ...], axis: int, dim: Any) -> tuple[Any, ...]:
    """`shape` with another entry for `axis`."""
    return (*shape[:axis], dim, *shape[axis + 1 :])


def _infer_concatenate(*xs: Value, axis: int) -> Type:
    shape = replaced(xs[0].shape, axis, 0)
    total: dims.Dim = 0
    for x in xs:
        shared = dims.agree_shapes(shape, replaced(x.shape, axis, 0))
        if shared is None or x.ndim != len(shape):
            rule = f"concatenate needs shapes that differ only along axis {axis}"
            raise shape_error(rule, [xs[0], x], "Pad or reshape one of them, or change the axis.")
        shape, total = shared, total + x.shape[axis]
    return Type(replaced(shape, axis, total), xs[0].dtype)


def _concatenated(position: Position, *xs: Operand, axis: int) -> Scalar:
    at, start = scalar.index(position[axis]), 0
    result = scalar.const(0, xs[0].dtype)
    for x in xs:
        inside = (at >= start) & (at < start + x.shape[axis])
        element = x.at(replaced(position, axis, position[axis] - start), inside)
        result = scalar.select(inside, element, result)
        start += x.shape[axis]
    return result


def slice_along(x: Tensor, axis: int, start: dims.Dim, size: dims.Dim) -> Tensor:
    """`size` consecutive entries of one axis."""
    starts = replaced((0,) * x.ndim, axis, start)
    return slice_op(x, starts=starts, steps=(1,) * x.ndim, shape=replaced(x.shape, axis, size))


def _vjp_concatenate(g: Tensor, y: Tensor, *xs: Tensor, axis: int) -> list[Tensor]:
    parts = []
    start: dims.Dim = 0
    for x in xs:
        parts.append(slice_along(g, axis, start, x.shape[axis]))
        start = start + x.shape[axis]
    return parts


concatenate_op = TensorOp(
    "concatenate",
    Kind.INDEXED,
    infer=_infer_concatenate,
    reference=lambda *xs, axis: np.concatenate(xs, axis),
    scalar=_concatenated,
    vjp=_vjp_concatenate,
    batch=along_axes,
)
