"""Converters for the ONNX ops that work element by element."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from nbflow import ops
from nbflow.formats.onnx.protocol import chosen, dtype_of
from nbflow.ir.graph import Rule
from nbflow.ops.core.sources import uniform_value
from nbflow.ops.core.tensor import Tensor


def _divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers are divided as in C: the quotient is rounded towards zero."""
    if a.dtype.kind != "i":
        return a / b if a.dtype.kind == "f" else a // b
    whole = abs(a) // abs(b)
    return ops.where((a < 0) ^ (b < 0), -whole, whole)


def _modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not fmod or a.dtype.kind == "u":
        return a % b
    rest = abs(a) % abs(b)
    return ops.where(a < 0, -rest, rest)


def _power(a: Tensor, b: Tensor) -> Tensor:
    """Pow. The exponent may have any type. The result has that of the base."""
    dtype = a.dtype if a.dtype.kind == "f" else np.float64
    exponent = uniform_value(b) if not b.ndim else None
    result = ops.power(ops.cast(a, dtype), ops.cast(b, dtype) if exponent is None else exponent)
    exact = a.dtype.kind != "f" and b.dtype.kind != "f"
    return ops.cast(ops.where(b < 0, result, ops.round(result)) if exact else result, a.dtype)


def _shift(x: Tensor, by: Tensor, *, direction: str) -> Tensor:
    """BitShift. A count that is negative, or the type's width or more, leaves only the sign."""
    width = 8 * x.dtype.itemsize
    powers = ops.constant(np.uint64(1) << np.arange(width - 1, dtype=np.uint64), np.int64)
    valid = (by >= 0) & (by < width)
    count = ops.cast(ops.where(valid, by, width - 1), np.int64)
    # Two factors, because 2**63 is not an int64.
    first, second = powers[count // 2], powers[count - count // 2]
    wide = ops.cast(x, np.int64)
    shifted = {
        "LEFT": ops.where(valid, wide * first * second, 0),
        "RIGHT": ops.where(valid | (x < 0), wide // first // second, 0),
    }
    return ops.cast(chosen("direction", direction, shifted), x.dtype)


def _is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ops.isinf(x) & ops.where(x < 0, bool(detect_negative), bool(detect_positive))


def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "") -> Tensor:
    """Cast. `saturate` and `round_mode` concern only 8-bit floats."""
    return ops.cast(x, dtype_of(to))


def _arcsinh(x: Tensor) -> Tensor:
    """Asinh, in a form that is exact near zero, and has its slope there."""
    sign = ops.where(x < 0, ops.constant(-1, x.dtype), 1)
    size = sign * x
    return sign * ops.log1p(size + size * (size / (1 + ops.sqrt(1 + size * size))))


def _selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return gamma * ops.elu(x, alpha)


def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.clip(alpha * x + beta, 0, 1)


def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return ops.gelu(x, chosen("approximation", approximate, {"none": False, "tanh": True}))


def _folding(op: Rule) -> Rule:
    return lambda *xs: functools.reduce(op, xs)


def _keeping_type(op: Rule) -> Rule:
    """The converter for a function that ONNX also defines on integers."""

    def convert(x: Tensor) -> Any:
        return op(x) if x.dtype.kind == "f" else ops.cast(op(ops.cast(x, np.float64)), x.dtype)

    return convert


_SAME_MEANING = {
    "Abs": "abs",
    "Acos": "arccos",
    "Add": "add",
    "And": "logical_and",
    "Asin": "arcsin",
    "Atan": "arctan",
    "Atanh": "arctanh",
    "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "invert",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Equal": "equal",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "IsNaN": "isnan",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Log": "log",
    "Log1p": "log1p",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "logical_not",
    "Or": "logical_or",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Sub": "subtract",
    "Tan": "tan",
    "Tanh": "tanh",
    "Where": "where",
    "Xor": "logical_xor",
}
"""The ONNX ops that are an nbflow function under another name."""

TABLE: dict[str, Rule] = {
    **{name: getattr(ops, own) for name, own in _SAME_MEANING.items()},
    "Acosh": lambda x: ops.log(x + ops.sqrt(x - 1) * ops.sqrt(x + 1)),
    "Asinh": _arcsinh,
    "BitShift": _shift,
    "Cast": _cast,
    "CastLike": lambda x, like, saturate=1, round_mode="": ops.cast(x, like.dtype),
    "Clip": ops.clip,
    "Div": _divide,
    "Elu": ops.elu,
    "Erf": _keeping_type(ops.erf),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "Identity": lambda x: x,
    "IsInf": _is_infinite,
    "LeakyRelu": lambda x, alpha=0.01: ops.leaky_relu(x, alpha),
    "Max": _folding(ops.maximum),
    "Mean": lambda *xs: functools.reduce(ops.add, xs) / len(xs),
    "Min": _folding(ops.minimum),
    "Mod": _modulo,
    "Pow": _power,
    "PRelu": lambda x, slope: ops.where(x < 0, slope * x, x),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: ops.relu(x) if x.dtype.kind == "f" else ops.maximum(x, 0),
    "Selu": _selu,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sum": _folding(ops.add),
    "ThresholdedRelu": lambda x, alpha=1.0: ops.where(x > alpha, x, 0),
}
