"""`exp`, `log`, `tanh`, `erf` and `sin` for vectors, written in plain arithmetic.

LLVM would call the C library once for each lane. These work on whole vectors, and are within a few
units in the last place. Each series is a Taylor series on a range small enough for it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from nbflow.ir.scalar import Scalar, const, equal, fma, isnan, rint, select
from nbflow.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType

_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = -2.1219444005469058e-4
_PI = Fraction("3.141592653589793238462643383279502884197169399375105820974944592307816")


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Horner's rule. The coefficients are given from the constant term up."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def _clamp(x: Scalar, low: float, high: float) -> Scalar:
    """`x` limited to a range. NaN stays NaN."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def _bits_type(dtype: DType) -> DType:
    return INT32 if dtype == FLOAT32 else INT64


def _reduce_exponent(x: Scalar, biases: int) -> tuple[Scalar, Scalar]:
    """An integer and the float p with `exp(x) = 2**n * (1 + p)`.

    The integer's lowest bits hold n plus so many `biases` of the type's exponent.
    """
    info = np.finfo(x.dtype)
    # Adding this leaves no bits for a fraction, so it rounds, and n shows in the lowest bits.
    shifter = const(1.5 * 2.0**info.nmant + biases * (info.maxexp - 1), x.dtype)
    shifted = fma(x, 1 / math.log(2), shifter)
    n = shifted - shifter
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    degree = 7 if x.dtype == FLOAT32 else 13
    p = fma(r * r, _polynomial(r, [1 / math.factorial(k) for k in range(2, degree + 1)]), r)
    return shifted.view(_bits_type(x.dtype)), p


def exp(x: Scalar) -> Scalar:
    """The power of two comes in two halves, so that it overflows and underflows where it should."""
    info = np.finfo(x.dtype)
    limit = 0.8 * info.maxexp + 8
    exponents, p = _reduce_exponent(_clamp(x, -limit, limit), biases=2)
    half = (exponents >> 1) << info.nmant
    first, second = half.view(x.dtype), ((exponents << info.nmant) - half).view(x.dtype)
    return fma(first, p, first) * second


def _moderate_expm1(x: Scalar) -> Scalar:
    exponent, p = _reduce_exponent(x, biases=1)
    power = (exponent << np.finfo(x.dtype).nmant).view(x.dtype)
    return fma(power, p, power - 1)


def expm1(x: Scalar) -> Scalar:
    return select(abs(x) < 40, _moderate_expm1(x), exp(x) - 1)


def tanh(x: Scalar) -> Scalar:
    grown = _moderate_expm1(_clamp(x + x, -40, 40))
    return grown / (grown + 2)


def log(x: Scalar) -> Scalar:
    """With `x = 2**e * m` and m near 1, `log(m) = 2 * atanh((m - 1) / (m + 1))`."""
    info, whole = np.finfo(x.dtype), _bits_type(x.dtype)
    subnormal = x < float(info.smallest_normal)
    bits = select(subnormal, x * 2.0**info.nmant, x).view(whole)
    exponent = (bits - const(math.sqrt(0.5), x.dtype).view(whole)) >> info.nmant
    m = (bits - (exponent << info.nmant)).view(x.dtype)
    e = exponent.astype(x.dtype) - select(subnormal, const(info.nmant, x.dtype), 0)
    s = (m - 1) / (m + 1)
    terms = 5 if x.dtype == FLOAT32 else 11
    series = _polynomial(s * s, [2 / (2 * k + 1) for k in range(terms)])
    result = fma(e, _LN2_HIGH, fma(e, _LN2_LOW, s * series))
    special = select(equal(x, 0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def log1p(x: Scalar) -> Scalar:
    """The quotient makes up for what rounding `1 + x` lost."""
    u = 1 + x
    return select(equal(u, 1) | equal(u, math.inf), x, log(u) * (x / (u - 1)))


@functools.cache
def _erfc_fit() -> list[float]:
    """A polynomial in `t = 1 / (1 + x/2)` for `erfc(x) * exp(x*x)`, for x from 0.5 to 4."""
    x = np.linspace(0.5, 4, 200)
    scaled = [math.erfc(point) * math.exp(point * point) for point in x]
    return list(np.polynomial.polynomial.polyfit(1 / (1 + x / 2), scaled, 6))


def erf(x: Scalar) -> Scalar | None:
    if x.dtype != FLOAT32:
        return None
    taylor = [(-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(6)]
    near_zero = x * _polynomial(x * x, [2 / math.sqrt(math.pi) * c for c in taylor])
    size = abs(_clamp(x, -4, 4))
    far = 1 - exp(-size * size) * _polynomial(1 / fma(size, 0.5, 1), _erfc_fit())
    return select(size < 0.5, near_zero, select(x < 0, -far, far))


def _pieces_of_inverse_pi() -> list[float]:
    """Terms of 28 bits that add up to `1 / pi`. Each times a float32 is exact in float64."""
    bits = int(2**196 / _PI)
    return [math.ldexp(bits >> low & (2**28 - 1), low - 196) for low in range(168, -1, -28)]


def _sine(x: Scalar, shift: float) -> Scalar | None:
    """`sin(x + shift * pi)`. Whole periods are dropped from each exact part of `x / pi`."""
    if x.dtype != FLOAT32:
        return None
    parts = [x.astype(FLOAT64) * piece for piece in _pieces_of_inverse_pi()]
    halves = sum((fma(rint(part * 0.5), -2, part) for part in parts), const(shift, FLOAT64))
    whole = rint(halves)
    angle = ((halves - whole) * math.pi).astype(FLOAT32)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    near = angle * _polynomial(angle * angle, series)
    return select(equal(whole.astype(INT32) & 1, 0), near, -near)


def _first_if(wins: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """`a` if it wins or is NaN, and otherwise `b`."""
    winner = select(wins, a, b)
    return select(isnan(a), a, winner) if a.dtype.kind == "f" else winner


EXPANSIONS: dict[str, Callable[..., Scalar | None]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "log": log,
    "log1p": log1p,
    "erf": erf,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
    "max": lambda a, b: a | b if a.dtype == BOOL else _first_if(a > b, a, b),
    "min": lambda a, b: a & b if a.dtype == BOOL else _first_if(a < b, a, b),
}
"""A rule that returns `None` leaves that type to the C library."""
