"""`a ** b`, with derivatives that are finite wherever the mathematics is."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow.ir import scalar
from nbflow.ir.scalar import Scalar
from nbflow.ir.types import Array
from nbflow.ops.core.sources import ones_like, uniform_value
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.elementary import log
from nbflow.ops.elementwise.logic import equal, where
from nbflow.ops.families import elementwise

_MOST_FACTORS = 8


def _reference(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


def _element(a: Scalar, b: Scalar) -> Scalar:
    if a.dtype.kind == "f":
        return scalar.power(a, b)
    result, square = scalar.const(1, a.dtype), a
    for bit in range(int(np.iinfo(a.dtype).max).bit_length()):
        result = scalar.select(scalar.equal(b & (1 << bit), 0), result, result * square)
        square = square * square
    return scalar.select((b < 0) & ~scalar.equal(abs(a), 1), 0, result)


def _simplify(a: Tensor, b: Tensor) -> Tensor | None:
    """A small whole power is a few products."""
    n = uniform_value(b)
    if n is None or n not in range(-_MOST_FACTORS if a.dtype.kind == "f" else 0, _MOST_FACTORS + 1):
        return None
    result, factor = ones_like(a), 1 / a if n < 0 else a
    for _ in range(abs(int(n))):
        result = result * factor
    return result


def _vjp(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """At a = 0, neither 0 * 0**-1 nor 0 * log(0) may be computed: both slopes are 0 there."""
    safe = where(equal(a, 0), 1, a)
    return g * (b * where(equal(b, 0), safe, a) ** (b - 1)), g * y * log(safe)


power_op = elementwise(
    "power", takes="number", reference=_reference, scalar=_element, simplify=_simplify, vjp=_vjp
)


def power(a: Any, b: Any) -> Tensor:
    """a ** b. Integers stay integers, unless b is a negative Python number.

    >>> nf.run(nf.power([2, 3], 2)).tolist()
    [4, 9]
    """
    return power_op(a, float(b) if isinstance(b, int) and b < 0 else b)
