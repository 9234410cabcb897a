"""Type promotion and broadcasting of operands, with explicit cast and broadcast nodes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from nbflow.ir import dims, scalar
from nbflow.ir.errors import DTypeError, ShapeError
from nbflow.ir.graph import Kind, Rule, Value
from nbflow.ir.messages import explain, shape_error, warn
from nbflow.ir.types import (
    BOOL,
    FLOAT64,
    INT64,
    DType,
    Type,
    as_dtype,
    default_float,
    nearest_dtype,
)
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.views import broadcast_op, broadcast_to

Domain = Literal["any", "number", "float", "bits", "bool"]
"""What an op computes on. "number" turns bools into integers; "bits" refuses floats."""


def _saturated(x: Any, dtype: DType, select: Rule) -> Any:
    """Floats as integers, for NumPy and for kernels. Processors differ on floats out of range."""
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    above = x >= float(high + 1)  # a power of two, which every float type holds exactly
    whole = select((x >= float(low)) & ~above, x, 0).astype(dtype)
    return select(above, high, select(x < float(low), low, whole))


def _cast_rule(select: Rule) -> Rule:
    def rule(x: Any, dtype: DType) -> Any:
        truncates = x.dtype.kind == "f" and dtype.kind in "iu"
        return _saturated(x, dtype, select) if truncates else x.astype(dtype)

    return rule


cast_op = TensorOp(
    "cast",
    Kind.ELEMENTWISE,
    infer=lambda x, dtype: Type(x.shape, dtype),
    reference=_cast_rule(np.where),
    scalar=_cast_rule(scalar.select),
    vjp=lambda g, y, x, dtype: cast(g, x.dtype),
)


def cast(x: Any, dtype: Any) -> Tensor:
    """`x` in another element type.

    A float becomes an integer by truncation towards zero. Out of range it gives the nearest end of
    the range, and NaN gives 0. An integer that is too large for its new type wraps round.

    >>> nf.run(nf.cast([-1.5, 2.9, 300.0, np.nan], "uint8")).tolist()
    [0, 2, 255, 0]
    """
    target = as_dtype(dtype)
    tensor = as_tensor(x, target if target.kind == "f" else None)
    if tensor.dtype.kind == "f" != target.kind:
        tensor = as_tensor(x, FLOAT64)  # data that the default float would round first
    return tensor if tensor.dtype == target else cast_op(tensor, dtype=target)


def promote(op: str, operands: Sequence[Any], domain: Domain = "any") -> list[Tensor]:
    """The operands as tensors of one type."""
    dtype = BOOL if domain == "bool" else _common_type(op, operands)
    if dtype.kind != "f" and domain == "float":
        dtype = default_float()
    elif dtype == BOOL and domain == "number":
        dtype = INT64
    elif dtype.kind == "f" and domain == "bits":
        tensors = [as_tensor(x) for x in operands]
        remedy = "Compare first, as in (x > 0) & (y > 0), or use nf.cast."
        raise DTypeError(explain(f"{op} needs bools or integers", tensors, remedy, types=True))
    return [cast(as_tensor(x, dtype), dtype) for x in operands]


def broadcast_together(op: str, operands: Sequence[Tensor]) -> list[Tensor]:
    """The operands, repeated to one shape by NumPy's rules. Only a literal 1 is repeated."""
    if all(x.shape == operands[0].shape for x in operands):
        return list(operands)
    shape = broadcast_shape([x.shape for x in operands])
    if shape is None:
        raise _mismatch(op, operands)
    for a, b in itertools.permutations(operands, 2):
        if a.ndim > b.ndim > 0:
            _notice_misalignment(op, a, b)
    stretched = []
    for x in operands:
        # Each keeps its own symbols, so that a misfit found later is reported by `op` itself.
        padded = (1,) * (len(shape) - x.ndim) + x.shape
        own = [whole if dim == 1 else dim for dim, whole in zip(padded, shape, strict=True)]
        stretched.append(broadcast_to(x, own))
    return stretched


def _notice_misalignment(op: str, long: Tensor, short: Tensor) -> None:
    """Warn if two operands start with the batch, which broadcasting from the right pulls apart."""
    batch, met = short.shape[0], long.shape[-short.ndim]
    unnamed = dims.show([batch, long.shape[0]]) == "(None, None)"
    if not (batch == long.shape[0] or unnamed) or batch in (1, met):
        return
    if met != 1 and isinstance(batch, dims.Size) and not unnamed:
        rule = f"{op} lines up the last axes, so it needs {batch} to equal {met}"
        warn(explain(rule, [long, short], "To line up the first axes, add one: x[..., None]."))
    compares = long.shape[1:] == (1,) and op in ("subtract", "equal", "not_equal")
    if compares and {_maker(long), _maker(short)} == {Kind.CONTRACTION, Kind.INPUT}:
        rule = f"{op} compares all pairs of rows unless the shapes are equal"
        warn(explain(rule, [long, short], "Drop the last axis with x[:, 0]."))


def _maker(x: Value) -> Kind:
    """The kind of op that gave `x` its shape. A view shows that the user chose that shape."""
    while x.node.op.kind is Kind.ELEMENTWISE:
        x = min(x.node.inputs, key=lambda operand: operand.node.op is broadcast_op)
    return x.node.op.kind


def broadcast_shape(shapes: Sequence[dims.Shape]) -> dims.Shape | None:
    """The shape to which all of `shapes` broadcast, if there is one."""
    result: list[dims.Dim] = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        shared: dims.Dim | None = 1
        for dim in column:
            if dim != 1 and shared is not None:
                shared = dim if shared == 1 else dims.agree(shared, dim)
        if shared is None:
            return None
        result.append(shared)
    return tuple(reversed(result))


def common_shape(op: str, operands: Sequence[Value]) -> dims.Shape:
    """The shape of operands that have been broadcast already."""
    shape = operands[0].shape
    for x in operands[1:]:
        shared = dims.agree_shapes(shape, x.shape)
        if shared is None:
            raise _mismatch(op, operands)
        shape = shared
    return shape


def _mismatch(op: str, operands: Sequence[Value]) -> ShapeError:
    return shape_error(
        f"{op} needs sizes that are equal or a literal 1, counted from the last axis",
        operands,
        "Reshape an operand, or give it an axis of size 1 with nf.expand_dims.",
    )


def _common_type(op: str, operands: Sequence[Any]) -> DType:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    floats = {x.dtype for x in tensors if x.dtype.kind == "f"}
    if len(floats) > 1:
        remedy = 'Convert one of them, as in nf.cast(x, "float32").'
        raise DTypeError(explain(f"{op} needs floats of one type", tensors, remedy, types=True))
    if floats:
        return floats.pop()
    # Python's ints and dynamic dims adapt to the integers that they meet, as in NumPy.
    weak = [x for x in operands if type(x) in (int, dims.Size)]
    types = [as_tensor(x).dtype for x in operands if type(x) not in (int, dims.Size)]
    return nearest_dtype(np.result_type(*types, *[0] * len(weak)))
