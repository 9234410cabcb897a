"""ONNX export rules for the ops that work element by element."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from nbflow import ops
from nbflow.formats.onnx.exporting.natives import native, native_op
from nbflow.formats.onnx.protocol import ELEMENT_TYPES
from nbflow.ir.graph import Rule
from nbflow.ir.types import BOOL, FLOAT32, DType, Type
from nbflow.ops.core.promotion import broadcast_shape
from nbflow.ops.core.tensor import Tensor
from nbflow.transforms import scan


def _applied(op_type: str, y: Tensor, *xs: Tensor, **attributes: Any) -> Tensor:
    """An element-wise ONNX node, without our broadcast nodes: ONNX broadcasts by itself."""
    operands = list(xs)
    for position, x in enumerate(xs):
        if x.node.op is native_op and x.node.attrs["op_type"] == "Expand":
            bare: list[Any] = [*operands[:position], x.node.inputs[0], *operands[position + 1 :]]
            if broadcast_shape([operand.shape for operand in bare]) == y.shape:
                operands = bare
    return native(op_type, y.type, *operands, **attributes)


def _cast(y: Tensor, x: Tensor, *, dtype: DType) -> Tensor:
    """Cast. ONNX leaves a float beyond an integer type's range undefined, and nbflow saturates."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return native("Cast", y.type, x, to=ELEMENT_TYPES[dtype])
    ends = np.iinfo(dtype)
    above = x >= float(ends.max + 1)
    inside = ops.where(above | ops.isnan(x), 0, ops.maximum(x, float(ends.min)))
    truncated = native("Cast", y.type, inside, to=ELEMENT_TYPES[dtype])
    return ops.where(above, ops.constant(ends.max, dtype), truncated)


def _remainder(y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if y.dtype.kind != "f":
        return _applied("Mod", y, a, ops.where(ops.equal(b, 0), 1, b))
    rest = _applied("Mod", y, a, b, fmod=1)
    return ops.where(ops.not_equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _floor_divide(y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    by_zero = ops.equal(b, 0)
    if y.dtype.kind == "f":
        return ops.where(by_zero, a / b, ops.round((a - a % b) / b))
    return ops.where(by_zero, 0, _applied("Div", y, a - a % b, ops.where(by_zero, 1, b)))


def _expm1(y: Tensor, x: Tensor) -> Tensor:
    half = ops.tanh(x / 2)
    return ops.where(abs(x) < 0.5, 2 * half / (1 - half), ops.exp(x) - 1)


def _log1p(y: Tensor, x: Tensor) -> Tensor:
    """log(1 + x). The last factor undoes the rounding of 1 + x."""
    rounded = 1 + x
    return ops.where(
        ops.equal(rounded, 1) | ops.equal(x, math.inf), x, ops.log(rounded) * (x / (rounded - 1))
    )


def _arctan2(y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    ratio = ops.where(ops.equal(a, 0) & ops.equal(b, 0), 0, a / abs(b))
    angle = ops.cast(native("Atan", Type(y.shape, FLOAT32), ops.cast(ratio, FLOAT32)), y.dtype)
    if y.dtype != FLOAT32:  # one step of Newton's method supplies the other digits
        sin, cos, slope = ops.sin(angle), ops.cos(angle), ops.clip(ratio, -1e300, 1e300)
        angle = angle + (slope * cos - sin) / (cos + slope * sin)
    return ops.where(b < 0, ops.where(a < 0, -math.pi - angle, math.pi - angle), angle)


def _single_or(op_type: str, formula: Rule) -> Rule:
    """The rule for an op that onnxruntime has only in float32."""
    return lambda y, x: _applied(op_type, y, x) if x.dtype == FLOAT32 else formula(x)


def _erf_series(x: Tensor) -> Tensor:
    """erf as a series of positive terms, by Horner's rule. Beyond 6, it is 1 to the last bit."""
    x = ops.clip(x, -6, 6)
    odd = ops.constant(range(301, 1, -2), x.dtype)
    total, _ = scan(lambda rest, n: (1 + rest * (2 * x * x) / n, None), ops.ones_like(x), odd)
    return 2 / math.sqrt(math.pi) * x * ops.exp(-x * x) * total


def _leaky_relu(y: Tensor, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    if beta == 1 and x.dtype == FLOAT32:
        return _applied("LeakyRelu", y, x, alpha=alpha)
    return ops.where(x > 0, beta * x, alpha * x)


def _gelu(y: Tensor, x: Tensor, *, approximate: bool) -> Tensor:
    if x.dtype == FLOAT32:
        return _applied("Gelu", y, x, approximate="tanh" if approximate else "none")
    bent = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
    return 0.5 * x * (1 + (ops.tanh(bent) if approximate else ops.erf(x * 0.5**0.5)))


def _bitwise(name: str) -> Rule:
    return lambda y, *xs: _applied(name if y.dtype == BOOL else f"Bitwise{name}", y, *xs)


_SAME_MEANING = {
    "abs": "Abs",
    "add": "Add",
    "ceil": "Ceil",
    "cos": "Cos",
    "divide": "Div",
    "equal": "Equal",
    "exp": "Exp",
    "floor": "Floor",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "log": "Log",
    "logical_and": "And",
    "logical_not": "Not",
    "logical_or": "Or",
    "logical_xor": "Xor",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negative": "Neg",
    "power": "Pow",
    "round": "Round",
    "sigmoid": "Sigmoid",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "subtract": "Sub",
    "tanh": "Tanh",
    "where": "Where",
}

RULES: dict[str, Rule] = {
    **{name: functools.partial(_applied, op_type) for name, op_type in _SAME_MEANING.items()},
    "arctan2": _arctan2,
    "bipolar_sigmoid": lambda y, x, scale: scale / 2 * ops.tanh(x / 2),
    "bitwise_and": _bitwise("And"),
    "bitwise_or": _bitwise("Or"),
    "bitwise_xor": _bitwise("Xor"),
    "cast": _cast,
    "clip": lambda y, x, low, high: ops.minimum(ops.maximum(x, low), high),
    "cosh": _single_or("Cosh", lambda x: (ops.exp(x) + ops.exp(-x)) / 2),
    "elu": lambda y, x, alpha: ops.where(x > 0, x, alpha * ops.expm1(x)),
    "erf": _single_or("Erf", _erf_series),
    "expm1": _expm1,
    "floor_divide": _floor_divide,
    "gelu": _gelu,
    "invert": _bitwise("Not"),
    "isfinite": lambda y, x: ~(ops.isnan(x) | ops.isinf(x)),
    "isinf": lambda y, x: ops.equal(abs(x), math.inf),
    "isnan": lambda y, x: ops.not_equal(x, x),
    "leaky_relu": _leaky_relu,
    "log1p": _log1p,
    "not_equal": lambda y, a, b: ~ops.equal(a, b),
    "relu": lambda y, x, beta: _applied("Relu", y, x) if beta == 1 else beta * ops.relu(x),
    "remainder": _remainder,
    "silu": lambda y, x: x * ops.sigmoid(x),
    "sinh": _single_or("Sinh", lambda x: (ops.expm1(x) - ops.expm1(-x)) / 2),
    "softplus": _single_or("Softplus", lambda x: ops.relu(x) + ops.log1p(ops.exp(-abs(x)))),
    "square": lambda y, x: x * x,
    "stop_gradient": lambda y, x: x,
}
