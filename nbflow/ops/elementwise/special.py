"""Special functions of probability: `logaddexp`, `lgamma` and its derivatives, and `erfinv`.

The references are SciPy's. Kernels work in float64, so a float32 result is right to its last bit
or two even where terms cancel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbflow.ir import scalar
from nbflow.ir.scalar import Scalar
from nbflow.ir.types import FLOAT64, Array
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.activations import sigmoid
from nbflow.ops.elementwise.elementary import exp
from nbflow.ops.elementwise.logic import equal, isinf, where
from nbflow.ops.families import Elementwise, elementwise

_BERNOULLI: dict[int, float] = {
    2: 1 / 6,
    4: -1 / 30,
    6: 1 / 42,
    8: -1 / 30,
    10: 5 / 66,
    12: -691 / 2730,
    14: 7 / 6,
}

_SHIFT = 10
"""Stirling's series has all its digits from here up. A recurrence takes smaller arguments there."""

_ROOT_PI = math.sqrt(math.pi)


def _scipy(name: str, *arrays: Any) -> Any:
    import scipy.special

    return getattr(scipy.special, name)(*(np.asarray(x, FLOAT64) for x in arrays))


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    total = scalar.const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _power(x: Scalar, n: int) -> Scalar:
    return math.prod([x] * n, start=scalar.const(1, x.dtype))


def _logaddexp(a: Scalar, b: Scalar) -> Scalar:
    gap = scalar.select(scalar.equal(a, b), 0, abs(a - b))  # they may both be infinite
    return scalar.maximum(a, b) + scalar.log1p(scalar.exp(-gap))


def _vjp_logaddexp(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    lead = where(equal(a, b) & isinf(a), 0, a - b)
    return g * sigmoid(lead), g * sigmoid(-lead)


logaddexp = elementwise(
    "logaddexp",
    """`log(exp(a) + exp(b))`, without overflow.

    >>> float(nf.run(nf.logaddexp(1000.0, 0.0)))
    1000.0
    """,
    reference=np.logaddexp,
    scalar=_logaddexp,
    vjp=_vjp_logaddexp,
)


def _lgamma(given: Scalar) -> Scalar:
    x = given.astype(FLOAT64)
    z = scalar.select(x < 0, 1 - x, x)
    w = scalar.select(z < _SHIFT, z + _SHIFT, z)
    skipped = scalar.select(z < _SHIFT, math.prod((z + k for k in range(1, _SHIFT)), start=z), 1)
    series = _polynomial(1 / (w * w), [b / (k * (k - 1)) for k, b in _BERNOULLI.items()]) / w
    stirling = (w - 0.5) * (scalar.log(w) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    direct = stirling - scalar.log(skipped)
    sine = abs(scalar.sin(math.pi * (x - scalar.rint(x))))
    y = scalar.select(x < 0, math.log(math.pi) - scalar.log(sine) - direct, direct)
    y = scalar.select(scalar.equal(x, 1) | scalar.equal(x, 2), 0, y)
    return scalar.select(scalar.equal(x, -math.inf), math.inf, y).astype(given.dtype)


lgamma = elementwise(
    "lgamma",
    """The logarithm of the absolute value of the gamma function: `log((x - 1)!)` for a whole x.

    >>> round(float(nf.run(nf.exp(nf.lgamma(5.0)))))
    24
    """,
    reference=lambda x: np.where(np.isinf(x), np.inf, _scipy("gammaln", x)),
    scalar=_lgamma,
    vjp=lambda g, y, x: g * digamma(x),
)


def _polygamma(given: Scalar, order: int) -> Scalar:
    """The derivative of this order of the digamma function."""
    x, sign, factorial = given.astype(FLOAT64), (-1) ** (order + 1), math.factorial
    z, shift = scalar.select(x < 0, 1 - x, x), _SHIFT + 2 * order
    skipped = sum(_power(1 / (z + k), order + 1) for k in range(shift))
    r = 1 / (z + shift)
    terms = [b * factorial(k + order - 1) / factorial(k) for k, b in _BERNOULLI.items()]
    series = _power(r, order + 1) * (factorial(order) / 2 + r * _polynomial(r * r, terms))
    leading = factorial(order - 1) * _power(r, order) if order else -scalar.log(z + shift)
    direct = sign * (factorial(order) * skipped + leading + series)
    # The reflection formula. Each derivative of the cotangent is a polynomial in it.
    cotangent = np.polynomial.Polynomial([0, 1])
    for _ in range(order):
        cotangent = cotangent.deriv() * np.polynomial.Polynomial([-1, 0, -1])
    angle = math.pi * (x - scalar.rint(x))
    slope = _polynomial(scalar.cos(angle) / scalar.sin(angle), np.asarray(cotangent.coef).tolist())
    reflected = -sign * direct - math.pi ** (order + 1) * slope
    at_pole = sign * math.inf if order else math.nan
    y = scalar.select(x < 0, scalar.select(scalar.equal(angle, 0), at_pole, reflected), direct)
    return y.astype(given.dtype)


def _polygamma_of_array(x: Array, order: int) -> Any:
    return (-1) ** (order + 1) * math.factorial(order) * _scipy("zeta", order + 1, x)


polygamma_op: Elementwise = elementwise(
    "polygamma",
    reference=_polygamma_of_array,
    scalar=_polygamma,
    vjp=lambda g, y, x, order: g * polygamma_op(x, order=order + 1),
)

digamma: Elementwise = elementwise(
    "digamma",
    """The derivative of `lgamma`.

    >>> round(float(nf.run(nf.digamma(1.0))), 4)
    -0.5772
    """,
    reference=lambda x: _scipy("digamma", x),
    scalar=lambda x: _polygamma(x, 0),
    vjp=lambda g, y, x: g * polygamma_op(x, order=1),
)


def _erfinv(given: Scalar) -> Scalar:
    """Winitzki's approximation, which is within 0.2%, and then three steps towards the root."""
    x = abs(given.astype(FLOAT64))
    logarithm = scalar.log((1 - x) * (1 + x))
    b = 2 / (math.pi * 0.147) + logarithm / 2
    y = start = scalar.sqrt(scalar.maximum(scalar.sqrt(b * b - logarithm / 0.147) - b, 0))
    for _ in range(3):
        step = (scalar.erf(y) - x) * (_ROOT_PI / 2) * scalar.exp(y * y)
        y = y - step / (1 + y * step)  # Halley's method
    if given.dtype == FLOAT64:
        y = scalar.select(start > 2.5, _far_out(start, 1 - x), y)
    y = scalar.select(x < 1e-8, x * (_ROOT_PI / 2), scalar.select(scalar.equal(x, 1), math.inf, y))
    return scalar.select(given < 0, -y, y).astype(given.dtype)


def _far_out(y: Scalar, rest: Scalar) -> Scalar:
    """Where erf rounds to nearly 1: Newton's method on log(erfc), from its continued fraction."""
    target = scalar.log(rest * _ROOT_PI)
    for _ in range(3):
        fraction = y
        for k in range(36, 0, -1):
            fraction = y + k / 2 / fraction
        y = y - (y * y + scalar.log(fraction) + target) / (2 * fraction)
    return y


erfinv = elementwise(
    "erfinv",
    """The inverse of `erf`, for x from -1 to 1.

    >>> round(float(nf.run(nf.erfinv(nf.erf(0.5)))), 4)
    0.5
    """,
    reference=lambda x: _scipy("erfinv", x),
    scalar=_erfinv,
    vjp=lambda g, y, x: g * (_ROOT_PI / 2) * exp(y * y),
)
