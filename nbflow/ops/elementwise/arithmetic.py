"""Element-wise arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow.ir import dims, scalar
from nbflow.ir.messages import shape_error
from nbflow.ir.scalar import Scalar
from nbflow.ir.types import BOOL
from nbflow.ops.core.promotion import promote
from nbflow.ops.core.sources import as_tensor, uniform_value
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.logic import equal, where
from nbflow.ops.families import Elementwise, elementwise

add = elementwise(
    "add",
    "a + b.",
    takes="any",
    reference=np.add,
    scalar=lambda a, b: a | b if a.dtype == BOOL else a + b,
    vjp=lambda g, y, a, b: (g, g),
)

subtract = elementwise(
    "subtract",
    "a - b.",
    takes="number",
    reference=np.subtract,
    scalar=lambda a, b: a - b,
    vjp=lambda g, y, a, b: (g, -g),
)

multiply = elementwise(
    "multiply",
    "a * b.",
    takes="any",
    reference=np.multiply,
    scalar=lambda a, b: a & b if a.dtype == BOOL else a * b,
    # 0 * x stays as it is, because x may be NaN.
    simplify=lambda a, b: a if uniform_value(b) == 1 else b if uniform_value(a) == 1 else None,
    vjp=lambda g, y, a, b: (g * b, g * a),
)

divide = elementwise(
    "divide",
    "a / b, always in floats.",
    reference=np.divide,
    scalar=lambda a, b: a / b,
    simplify=lambda a, b: a if uniform_value(b) == 1 else None,
    vjp=lambda g, y, a, b: (g / b, -(g / b) * y),
)

negative = elementwise(
    "negative",
    "-x.",
    takes="number",
    reference=np.negative,
    scalar=lambda x: -x,
    vjp=lambda g, y, x: -g,
)

square = elementwise(
    "square",
    "x * x.",
    takes="number",
    reference=np.square,
    scalar=lambda x: x * x,
    vjp=lambda g, y, x: g * (2 * x),
)

abs = elementwise(
    "abs",
    "The absolute value. Its slope at 0 is 0.",
    takes="number",
    reference=np.abs,
    scalar=lambda x: x.__abs__(),
    vjp=lambda g, y, x: g * sign(x),
)

sign: Elementwise = elementwise(
    "sign",
    "-1, 0 or 1; NaN for NaN.",
    takes="number",
    reference=np.sign,
    scalar=lambda x: scalar.select(x > 0, 1, scalar.select(x < 0, -1, x)),
)


def _share(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`g` where a > b, and half of it where they tie."""
    return where(a > b, g, where(equal(a, b), g / 2, 0))


maximum = elementwise(
    "maximum",
    "The larger of a and b. They share the gradient where they are equal.",
    takes="any",
    reference=np.maximum,
    scalar=lambda a, b: scalar.maximum(a, b),
    vjp=lambda g, y, a, b: (_share(g, a, b), _share(g, b, a)),
)

minimum = elementwise(
    "minimum",
    "The smaller of a and b. They share the gradient where they are equal.",
    takes="any",
    reference=np.minimum,
    scalar=lambda a, b: scalar.minimum(a, b),
    vjp=lambda g, y, a, b: (_share(g, b, a), _share(g, a, b)),
)


def _divmod(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """Python's `divmod`. As in NumPy, an integer divided by 0 gives 0, where hardware traps."""
    if a.dtype.kind == "f":
        rest = scalar.rem(a, b)
        whole = scalar.select(scalar.equal(b, 0), a / b, scalar.rint((a - rest) / b))
    else:
        minus_one = (b < 0) & scalar.equal(b, -1)
        safe = scalar.select(scalar.equal(b, 0) | minus_one, 1, b)
        rest = scalar.rem(a, safe)
        whole = scalar.select(scalar.equal(b, 0) | minus_one, a * b, a / safe)
    overshot = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return scalar.select(overshot, whole - 1, whole), scalar.select(overshot, rest + b, rest)


floor_divide = elementwise(
    "floor_divide",
    "a // b, rounded down as in Python.",
    takes="number",
    reference=np.floor_divide,
    scalar=lambda a, b: _divmod(a, b)[0],
)

remainder = elementwise(
    "remainder",
    "a % b, with the sign of b as in Python.",
    takes="number",
    reference=np.remainder,
    scalar=lambda a, b: _divmod(a, b)[1],
    vjp=lambda g, y, a, b: (g, -g * (a // b)),
)


def bias_add(x: Any, b: Any) -> Tensor:
    """`x + b`, for a bias `b` (features,) with one entry for each entry of the last axis of `x`.

    >>> nf.run(nf.bias_add([[1, 2], [3, 4]], [10, 20])).tolist()
    [[11, 22], [13, 24]]
    """
    x, b = promote("bias_add", [x, b], "number")
    if b.ndim != 1 or dims.agree_shapes(x.shape[-1:], b.shape) is None:
        remedy = "For a bias on another axis, add it yourself: x + b[:, None, None] for images."
        raise shape_error(
            "bias_add needs one entry for each feature on the last axis", [x, b], remedy
        )
    return x + b


stop_gradient_op = elementwise(
    "stop_gradient", takes="any", reference=lambda x: x, scalar=lambda x: x, simplify=lambda x: x
)


def stop_gradient(x: Any) -> Tensor:
    """`x`, treated as a constant by `nf.grad`.

    >>> x = nf.constant(3.0)
    >>> nf.run(nf.grad(x * nf.stop_gradient(x), x)).tolist()
    3.0
    """
    return stop_gradient_op(as_tensor(x))
