"""Comparisons, logic and `where`."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow.ir import scalar
from nbflow.ir.errors import DTypeError
from nbflow.ir.graph import Kind, Rule
from nbflow.ir.types import BOOL, Type
from nbflow.ops.core.promotion import Domain, broadcast_together, cast, common_shape, promote
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.sources import uniform_value
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.families import Elementwise, elementwise


def _logic(name: str, doc: str, rule: Rule, takes: Domain = "any") -> Elementwise:
    numpy, gives = getattr(np, name), None if takes == "bits" else BOOL
    return elementwise(name, doc, reference=numpy, scalar=rule, takes=takes, gives=gives)


equal = _logic("equal", "Where a equals b.", lambda a, b: scalar.equal(a, b))
not_equal = _logic("not_equal", "Where a differs from b.", lambda a, b: ~scalar.equal(a, b))
less = _logic("less", "a < b.", lambda a, b: a < b)
less_equal = _logic("less_equal", "a <= b.", lambda a, b: a <= b)
greater = _logic("greater", "a > b.", lambda a, b: a > b)
greater_equal = _logic("greater_equal", "a >= b.", lambda a, b: a >= b)

isnan = _logic("isnan", "Where x is NaN.", lambda x: scalar.isnan(x), "float")
isinf = _logic("isinf", "Where x is infinite.", lambda x: scalar.equal(abs(x), np.inf), "float")
isfinite = _logic("isfinite", "Where x is a finite number.", lambda x: abs(x) < np.inf, "float")

logical_and = _logic("logical_and", "Where both are true.", lambda a, b: a & b, "bool")
logical_or = _logic("logical_or", "Where either is true.", lambda a, b: a | b, "bool")
logical_xor = _logic("logical_xor", "Where exactly one is true.", lambda a, b: a ^ b, "bool")
logical_not = _logic("logical_not", "Where x is false.", lambda x: ~x, "bool")

bitwise_and = _logic("bitwise_and", "a & b.", lambda a, b: a & b, "bits")
bitwise_or = _logic("bitwise_or", "a | b.", lambda a, b: a | b, "bits")
bitwise_xor = _logic("bitwise_xor", "a ^ b.", lambda a, b: a ^ b, "bits")
invert = _logic("invert", "~x.", lambda x: ~x, "bits")


def _simplify_where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    known = uniform_value(condition)
    if known is not None:
        return x if known else y
    repeated = x.node.op is where_op and x.node.inputs[0] is condition
    return where(condition, x.node.inputs[1], y) if repeated else None


where_op = TensorOp(
    "where",
    Kind.ELEMENTWISE,
    infer=lambda condition, x, y: Type(common_shape("where", (condition, x, y)), x.dtype),
    reference=np.where,
    scalar=scalar.select,
    simplify=_simplify_where,
    picked=lambda condition, x, y: (None, condition, ~condition),
    vjp=lambda g, _, condition, x, y: (None, where(condition, g, 0), where(condition, 0, g)),
)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` where `condition` holds, else `y`. The branch not picked cannot spoil a gradient.

    >>> x = nf.constant([-4.0, 9.0])
    >>> nf.run(nf.where(x > 0, nf.sqrt(x), 0)).tolist()
    [0.0, 3.0]
    """
    if isinstance(condition, bool):
        raise DTypeError(
            f"where was given Python's {condition} as its condition. To compare the elements of "
            "tensors, use == or nf.equal, and combine the results with &, | and ~."
        )
    return where_op(
        *broadcast_together("where", [cast(condition, BOOL), *promote("where", [x, y])])
    )
