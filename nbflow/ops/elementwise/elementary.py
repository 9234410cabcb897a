"""Roots, exponentials, trigonometry and rounding, element by element."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbflow.ir import scalar
from nbflow.ir.graph import Rule
from nbflow.ir.scalar import Scalar
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.arithmetic import maximum, negative, sign, stop_gradient
from nbflow.ops.elementwise.logic import equal, isfinite, isinf, where
from nbflow.ops.families import Elementwise, elementwise, rounding

sqrt = elementwise(
    "sqrt",
    "The square root.",
    reference=np.sqrt,
    scalar=lambda x: scalar.sqrt(x),
    vjp=lambda g, y, x: g / (2 * y),
)

exp: Elementwise = elementwise(
    "exp",
    "e to the power x.",
    reference=np.exp,
    scalar=lambda x: scalar.exp(x),
    vjp=lambda g, y, x: g * y,
)

expm1 = elementwise(
    "expm1",
    "exp(x) - 1, without losing digits near 0.",
    reference=np.expm1,
    scalar=lambda x: scalar.expm1(x),
    vjp=lambda g, y, x: g * exp(x),
)

log = elementwise(
    "log",
    "The natural logarithm.",
    reference=np.log,
    scalar=lambda x: scalar.log(x),
    vjp=lambda g, y, x: g / x,
)

log1p = elementwise(
    "log1p",
    "log(1 + x), without losing digits near 0.",
    reference=np.log1p,
    scalar=lambda x: scalar.log1p(x),
    vjp=lambda g, y, x: g / (1 + x),
)

tanh = elementwise(
    "tanh",
    "The hyperbolic tangent.",
    reference=np.tanh,
    scalar=lambda x: scalar.tanh(x),
    vjp=lambda g, y, x: g * (1 - y * y),
)

sin: Elementwise = elementwise(
    "sin",
    "The sine of x, in radians.",
    reference=np.sin,
    scalar=lambda x: scalar.sin(x),
    vjp=lambda g, y, x: g * cos(x),
)

cos: Elementwise = elementwise(
    "cos",
    "The cosine of x, in radians.",
    reference=np.cos,
    scalar=lambda x: scalar.cos(x),
    vjp=lambda g, y, x: -g * sin(x),
)


def _hyperbolic(x: Scalar, usual: Scalar) -> Scalar:
    """`usual`, or exp(x) / 2 for a large x. That is finite for a little longer than exp(x) is."""
    root = scalar.exp(x * 0.5)
    return scalar.select(x > 40, root * 0.5 * root, usual)


def _sinh(x: Scalar) -> Scalar:
    size = _hyperbolic(abs(x), (scalar.expm1(abs(x)) - scalar.expm1(-abs(x))) / 2)
    return scalar.select(x < 0, -size, size)


sinh: Elementwise = elementwise(
    "sinh",
    "The hyperbolic sine.",
    reference=np.sinh,
    scalar=_sinh,
    vjp=lambda g, y, x: g * cosh(x),
)

cosh: Elementwise = elementwise(
    "cosh",
    "The hyperbolic cosine.",
    reference=np.cosh,
    scalar=lambda x: _hyperbolic(abs(x), (scalar.exp(x) + scalar.exp(-x)) / 2),
    vjp=lambda g, y, x: g * sinh(x),
)


def _vjp_arctan2(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Both are scaled first, so that their squares neither overflow nor vanish."""
    scale = stop_gradient(maximum(abs(a), abs(b)))
    a, b = (where(isinf(x), sign(x), x / scale) for x in (a, b))
    share = g / (a * a + b * b) / scale
    return share * b, -share * a


arctan2 = elementwise(
    "arctan2",
    "The angle of the point (b, a), from -pi to pi.",
    reference=np.arctan2,
    scalar=lambda a, b: scalar.atan2(a, b),
    vjp=_vjp_arctan2,
)


def erf_of_array(x: Array) -> Any:
    from scipy import special

    return special.erf(x)


erf = elementwise(
    "erf",
    "The error function.",
    reference=erf_of_array,
    scalar=lambda x: scalar.erf(x),
    vjp=lambda g, y, x: g * (2 / math.sqrt(math.pi)) * exp(-(x * x)),
)

floor = rounding("floor", "Rounds down.", np.floor, lambda x: scalar.floor(x))
ceil = rounding("ceil", "Rounds up.", np.ceil, lambda x: -scalar.floor(-x))
round = rounding(
    "round",
    "The nearest whole number; a half goes to the even one.",
    np.rint,
    lambda x: scalar.rint(x),
)


def _logarithm(x: Any, base: int) -> Tensor:
    """Whole powers get whole results, so that `floor` of one is right."""
    y = log(x) / math.log(base)
    return y + stop_gradient(where(equal(base ** round(y), x) & isfinite(y), round(y) - y, 0))


def log2(x: Any) -> Tensor:
    """The logarithm to base 2.

    >>> round(float(nf.run(nf.log2(8))), 3)
    3.0
    """
    return _logarithm(x, 2)


def log10(x: Any) -> Tensor:
    """The logarithm to base 10.

    >>> round(float(nf.run(nf.log10(100))), 3)
    2.0
    """
    return _logarithm(x, 10)


def tan(x: Any) -> Tensor:
    """The tangent of x, in radians.

    >>> round(float(nf.run(nf.tan(np.pi / 4))), 3)
    1.0
    """
    return sin(x) / cos(x)


def arctan(x: Any) -> Tensor:
    """The inverse tangent.

    >>> round(float(nf.run(nf.arctan(1))), 3)
    0.785
    """
    return arctan2(x, 1)


def _other_leg(x: Any, root: Rule = sqrt) -> Any:
    """sqrt(1 - x * x), without losing digits near 1."""
    return root((1 - x) * (1 + x))


arcsin_op = elementwise(
    "arcsin",
    reference=np.arcsin,
    scalar=lambda x: scalar.atan2(x, _other_leg(x, scalar.sqrt)),
    vjp=lambda g, y, x: g / _other_leg(x),
)
arcsin_op.expand = lambda x: arctan2(x, _other_leg(x))  # for ONNX

arccos_op = elementwise(
    "arccos",
    reference=np.arccos,
    scalar=lambda x: scalar.atan2(_other_leg(x, scalar.sqrt), x),
    vjp=lambda g, y, x: -g / _other_leg(x),
)
arccos_op.expand = lambda x: arctan2(_other_leg(x), x)


def arcsin(x: Any) -> Tensor:
    """The inverse sine.

    >>> round(float(nf.run(nf.arcsin(1))), 3)
    1.571
    """
    return arcsin_op(x)


def arccos(x: Any) -> Tensor:
    """The inverse cosine.

    >>> round(float(nf.run(nf.arccos(-1))), 3)
    3.142
    """
    return arccos_op(x)


def arctanh(x: Any) -> Tensor:
    """The inverse of `tanh`.

    >>> round(float(nf.run(nf.arctanh(0.5))), 3)
    0.549
    """
    return (log1p(x) - log1p(negative(x))) / 2
