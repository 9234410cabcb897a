"""Activation functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbflow.ir import scalar
from nbflow.ir.habits import misfit
from nbflow.ir.scalar import Scalar
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.elementary import erf, erf_of_array, exp, tanh
from nbflow.ops.elementwise.logic import where
from nbflow.ops.families import elementwise

relu_op = elementwise(
    "relu",
    reference=lambda x, beta: np.where(x <= 0, 0, beta * x),
    scalar=lambda x, beta: scalar.select(x <= 0, 0, x if beta == 1 else beta * x),
    # Asking y instead of x lets a kernel drop x, which it would otherwise keep for this alone.
    vjp=lambda g, y, x, beta: where((y if beta > 0 else x) > 0, g * beta, 0),
)


def _slope(op: str, beta: float) -> float:
    if beta is False:
        raise misfit(
            f"The last argument of {op} is its slope, so False would make it 0",
            "Leave out PyTorch's inplace: the compiler reuses memory by itself.",
        )
    return float(beta)


def relu(x: Any, beta: float = 1.0) -> Tensor:
    """`beta * x` where x > 0, else 0.

    >>> nf.run(nf.relu([-1, 2])).tolist()
    [0.0, 2.0]
    """
    return relu_op(x, beta=_slope("relu", beta))


leaky_relu_op = elementwise(
    "leaky_relu",
    reference=lambda x, alpha, beta: np.where(x > 0, beta * x, alpha * x),
    scalar=lambda x, alpha, beta: scalar.select(x > 0, beta * x, alpha * x),
    vjp=lambda g, y, x, alpha, beta: where(x > 0, g * beta, g * alpha),
)


def leaky_relu(x: Any, alpha: float = 0.01, beta: float = 1.0) -> Tensor:
    """`beta * x` where x > 0, else `alpha * x`.

    >>> nf.run(nf.leaky_relu([-1, 2], 0.5)).tolist()
    [-0.5, 2.0]
    """
    return leaky_relu_op(x, alpha=float(alpha), beta=_slope("leaky_relu", beta))


elu_op = elementwise(
    "elu",
    reference=lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    scalar=lambda x, alpha: scalar.select(x > 0, x, alpha * scalar.expm1(x)),
    vjp=lambda g, y, x, alpha: where(x > 0, g, g * (y + alpha)),
)


def elu(x: Any, alpha: float = 1.0) -> Tensor:
    """x where x > 0, else `alpha * (exp(x) - 1)`.

    >>> round(float(nf.run(nf.elu(-1))), 3)
    -0.632
    """
    return elu_op(x, alpha=float(alpha))


sigmoid = elementwise(
    "sigmoid",
    "The logistic function, 1 / (1 + exp(-x)).",
    reference=lambda x: np.exp(-np.logaddexp(0, -x)),
    scalar=lambda x: 1 / (1 + scalar.exp(-x)),
    vjp=lambda g, y, x: g * y * (1 - y),
)

bipolar_sigmoid_op = elementwise(
    "bipolar_sigmoid",
    reference=lambda x, scale: scale / 2 * np.tanh(x / 2),
    scalar=lambda x, scale: scale / 2 * scalar.tanh(x * 0.5),
    vjp=lambda g, y, x, scale: g * scale * sigmoid(x) * sigmoid(-x),
)


def bipolar_sigmoid(x: Any, scale: float = 2.0) -> Tensor:
    """`scale * (sigmoid(x) - 0.5)`.

    >>> round(float(nf.run(nf.bipolar_sigmoid(1))), 3)
    0.462
    """
    return bipolar_sigmoid_op(x, scale=float(scale))


softplus = elementwise(
    "softplus",
    "log(1 + exp(x)), without overflow.",
    reference=lambda x: np.logaddexp(0, x),
    scalar=lambda x: scalar.maximum(x, 0) + scalar.log1p(scalar.exp(-abs(x))),
    vjp=lambda g, y, x: g * sigmoid(x),
)

silu = elementwise(
    "silu",
    "x * sigmoid(x).",
    reference=lambda x: x * np.exp(-np.logaddexp(0, -x)),
    scalar=lambda x: x / (1 + scalar.exp(-x)),
    vjp=lambda g, y, x: g * ((share := sigmoid(x)) + y * (1 - share)),
)

_STEEPNESS, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _bent(x: Any) -> Any:
    """The argument at which tanh follows erf(x / sqrt(2))."""
    return _STEEPNESS * (x + _CUBIC * x * x * x)


def _gelu(x: Array, approximate: bool) -> Any:
    return 0.5 * x * (1 + (np.tanh(_bent(x)) if approximate else erf_of_array(x * 0.5**0.5)))


def _gelu_element(x: Scalar, approximate: bool) -> Any:
    if approximate:  # (1 + tanh(u)) / 2 is the sigmoid of 2u, which takes fewer steps
        slope = scalar.fma(x * x, -2 * _STEEPNESS * _CUBIC, -2 * _STEEPNESS)
        return x / (1 + scalar.exp(x * slope))
    return 0.5 * x * (1 + scalar.erf(x * 0.5**0.5))


def _vjp_gelu(g: Tensor, y: Tensor, x: Tensor, approximate: bool) -> Tensor:
    if approximate:
        curve = tanh(_bent(x))
        flank = (1 - curve * curve) * x  # first, so that a huge x meets 0 before it is cubed
        return g * 0.5 * (1 + curve + _STEEPNESS * (flank + 3 * _CUBIC * flank * x * x))
    return g * 0.5 * (1 + erf(x * 0.5**0.5) + _STEEPNESS * x * exp(-0.5 * x * x))


gelu_op = elementwise("gelu", reference=_gelu, scalar=_gelu_element, vjp=_vjp_gelu)


def gelu(x: Any, approximate: bool | str = False) -> Tensor:
    """x times the normal distribution function of x, or its tanh approximation.

    >>> round(float(nf.run(nf.gelu(1))), 3)
    0.841
    """
    if approximate not in (False, True, None, "none", "tanh"):
        raise misfit(f'approximate is True or "tanh", or False or "none", not {approximate!r}')
    return gelu_op(x, approximate=approximate in (True, "tanh"))
