"""ONNX export rules for the ops that move, reduce and multiply whole tensors."""

from __future__ import annotations

import string
from typing import Any

from nbflow import ops
from nbflow.formats.onnx.exporting.natives import integers, native
from nbflow.ir.dims import Shape
from nbflow.ir.graph import Rule
from nbflow.ir.types import FLOAT32, INT32, INT64, Type
from nbflow.ops.algebra.products import Subscripts
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.random import LEVELS
from nbflow.ops.shapes.slicing import pad_op, replaced
from nbflow.transforms import scan

Ints = tuple[int, ...]

_END = 2**63 - 1


def _slice(y: Tensor, x: Tensor, *, starts: Shape, steps: Ints, shape: Shape) -> Tensor:
    cut = [a for a in range(x.ndim) if (starts[a], shape[a]) != (0, x.shape[a])]
    bounds = [(starts[a], starts[a] + shape[a] * steps[a], a, steps[a]) for a in cut]
    return native("Slice", y.type, x, *map(integers, zip(*bounds, strict=True))) if cut else x


def _flip(y: Tensor, x: Tensor, *, axes: Ints) -> Tensor:
    bounds = [(-1, -_END, axis, -1) for axis in axes]
    return native("Slice", y.type, x, *map(integers, zip(*bounds, strict=True))) if axes else x


def _pad(y: Tensor, x: Tensor, *, starts: Shape, steps: Ints, shape: Shape, fill: Any) -> Tensor:
    if x.shape == shape:
        return x
    if max(steps) == 1:
        ends = [whole - start - n for whole, start, n in zip(shape, starts, x.shape, strict=True)]
        return native("Pad", y.type, x, integers([*starts, *ends]), ops.constant(fill, x.dtype))
    for axis, step in enumerate(steps):
        if step > 1:
            spaced = ops.expand_dims(x, axis + 1)
            spaced = _bordered(
                spaced, (0,) * spaced.ndim, replaced(spaced.shape, axis + 1, step), fill
            )
            x = ops.reshape(spaced, replaced(x.shape, axis, x.shape[axis] * step))
    # The gap after the last element may reach beyond the end, and is then cut off.
    roomy = tuple(whole + step - 1 for whole, step in zip(shape, steps, strict=True))
    return _slice(
        y, _bordered(x, starts, roomy, fill), starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape
    )


def _bordered(x: Tensor, starts: Shape, shape: Shape, fill: Any) -> Tensor:
    return pad_op(x, starts=starts, steps=(1,) * x.ndim, shape=shape, fill=fill)


def _gather(y: Tensor, x: Tensor, *indices: Tensor) -> Tensor:
    if len(indices) == 1:
        return native("Gather", y.type, x, *indices)
    return native("GatherND", y.type, x, ops.stack(indices, -1))


def _scatter(y: Tensor, table: Tensor, rows: Tensor, updates: Tensor, *, add: bool) -> Tensor:
    """A scatter that avoids ScatterND, whose threads in onnxruntime race on a repeated row."""
    at = ops.broadcast_to(ops.expand_dims(rows, 1), updates.shape)
    return native("ScatterElements", y.type, table, at, updates, reduction="add" if add else "none")


def _reduction(op_type: str) -> Rule:
    return lambda y, x, axes: native(op_type, y.type, x, integers(axes), keepdims=0)


def _contract(y: Tensor, a: Tensor, b: Tensor, *, subscripts: Subscripts) -> Tensor:
    letters = dict(zip(dict.fromkeys("".join(subscripts)), string.ascii_letters, strict=False))
    return native(
        "Einsum", y.type, a, b, equation=str(subscripts).translate(str.maketrans(letters))
    )


def _recurrence(y: Tensor, a: Tensor, b: Tensor, *, axis: int, start: int = 0) -> Tensor:
    def step(last: Tensor, row: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return (following := row[0] * last + row[1]), following

    rows = ops.moveaxis(a, axis, 0), ops.moveaxis(b, axis, 0)
    return ops.moveaxis(scan(step, ops.full(rows[0].shape[1:], start, y.dtype), rows)[1], 0, axis)


def _draw(y: Tensor, key: Tensor, tick: Tensor, *, shape: Shape, word: int) -> Tensor:
    """A random draw from the runtime's own generator, since an ONNX model has no tick."""
    unit = native("RandomUniformLike", Type(shape, FLOAT32), ops.zeros(shape, FLOAT32))
    return ops.minimum(ops.cast(unit * LEVELS, INT32), LEVELS - 1)


def _iota(y: Tensor, *, size: Any) -> Tensor:
    return native("Range", y.type, *(ops.constant(n, INT64) for n in (0, size, 1)))


RULES: dict[str, Rule] = {
    "argmax": lambda y, x, axes: native("ArgMax", y.type, x, axis=axes[0], keepdims=0),
    "broadcast": lambda y, x, shape, axes: native("Expand", y.type, x, integers(shape)),
    "concatenate": lambda y, *xs, axis: native("Concat", y.type, *xs, axis=axis),
    "contract": _contract,
    "cumprod": lambda y, x, axis: _recurrence(y, x, ops.zeros_like(x), axis=axis, start=1),
    "cumsum": lambda y, x, axis: native("CumSum", y.type, x, ops.constant(axis, INT64)),
    "draw": _draw,
    "flip": _flip,
    "gather": _gather,
    "iota": _iota,
    "log_softmax": lambda y, x, axis: native("LogSoftmax", y.type, x, axis=axis),
    "matmul": lambda y, a, b, subscripts: native("MatMul", y.type, a, b),
    "max": _reduction("ReduceMax"),
    "mean": _reduction("ReduceMean"),
    "min": _reduction("ReduceMin"),
    "pad": _pad,
    "prod": _reduction("ReduceProd"),
    "recurrence": _recurrence,
    "reshape": lambda y, x, shape: native("Reshape", y.type, x, integers(shape), allowzero=1),
    "scatter": _scatter,
    "size": lambda y, size, dtype: ops.cast(ops.reshape(integers([size]), ()), dtype),
    "slice": _slice,
    "softmax": lambda y, x, axis: native("Softmax", y.type, x, axis=axis),
    "sum": _reduction("ReduceSum"),
    "tick": lambda y: ops.constant(0, INT64),
    "transpose": lambda y, x, axes: native("Transpose", y.type, x, perm=axes),
}
