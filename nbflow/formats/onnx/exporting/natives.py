"""Nodes that stand for ONNX ops, so that a rule can mix them with nbflow's own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nbflow.ir.dims import Dim
from nbflow.ir.graph import Kind
from nbflow.ir.types import INT64, Type
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.tensor import Tensor

native_op = TensorOp(
    "native", Kind.COMPOSITE, infer=lambda *xs, op_type, result, attributes: result
)

integers_op = TensorOp("integers", Kind.FORMULA, infer=lambda dims: Type((len(dims),), INT64))


def native(op_type: str, result: Type, *inputs: Tensor, **attributes: Any) -> Tensor:
    """One ONNX node, whose output has the type `result`."""
    return native_op(*inputs, op_type=op_type, result=result, attributes=attributes)


def integers(dims: Iterable[Dim]) -> Tensor:
    """An operand that holds sizes or axes. Dynamic dims are read from the model's inputs."""
    return integers_op(dims=tuple(dims))
