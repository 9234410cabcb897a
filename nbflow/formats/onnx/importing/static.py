"""Working out, at import, the tensors that say what shape another tensor has.

Exporters compute shapes in the graph: Shape, Gather, Mul, Concat, and then Reshape. Those become
ordinary nodes like any others. Where a converter needs numbers, it asks for them here, and the
nodes behind the tensor are evaluated on arrays whose elements may be dynamic dims. Nothing then
refers to those nodes, so they are not part of the imported graph.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from nbflow.formats.onnx.protocol import UnsupportedError
from nbflow.ir import dims
from nbflow.ir.dims import Dim, Size
from nbflow.ir.errors import ShapeError
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.traversal import evaluate, functions, ordered
from nbflow.ir.types import Array
from nbflow.ops.core.sources import size_op, variable_op

_FINEST_FRACTION = 1024
"""A float that needs a larger denominator is rounded, so sizes times it are not exact."""


def known(tensor: Value, *, weights: bool = False) -> Array | None:
    """The value of `tensor`, or `None` if it depends on more than constants and shapes.

    With `weights`, a variable counts as its first value.
    """
    nodes = ordered([tensor])
    if not all(_is_static(node) or (weights and node.op is variable_op) for node in nodes):
        return None
    values: dict[Value, Array] = {}
    try:
        for node in nodes:
            values[node.outputs[0]] = _value(node, [values[x] for x in node.inputs])
    except (_UndecidedError, ShapeError):
        return None
    return values[tensor]


def listed(tensor: Value, what: str) -> list[Any]:
    """The elements of an operand that has to be known at import: numbers, or dynamic dims."""
    value = known(tensor, weights=True)
    if value is None or any(isinstance(element, _Ratio) for element in value.flat):
        raise UnsupportedError(
            f"it is unsupported to compute its {what} from data, because nbflow has to know every "
            "shape before a step runs; make that operand a constant, or compute it from shapes"
        )
    return [e.item() if isinstance(e, np.generic) else e for e in value.flat]


def single(tensor: Value, what: str) -> Any:
    """The one element of an operand that has to be known at import."""
    (element,) = listed(tensor, what)
    return element


def _is_static(node: Node) -> bool:
    if node.op.reference is None or node.op.many or node.op.kind is Kind.HOST or functions(node):
        return False
    return all(isinstance(dim, int) for dim in node.outputs[0].shape)


class _UndecidedError(Exception):
    """The answer depends on the sizes that will be fed."""


@dataclass(frozen=True)
class _Ratio:
    """A size that has been cast to a float, and perhaps scaled."""

    top: Dim
    bottom: int = 1


def _value(node: Node, inputs: Sequence[Array]) -> Array:
    op, y = node.op, node.outputs[0]
    if op is variable_op:
        return np.asarray(node.attrs["value"])
    if op is size_op:
        result = _cast(node.attrs["size"], y.dtype)
    elif all(x.dtype != object for x in inputs):
        return evaluate(node, inputs)[0]
    elif op.name in _ARITHMETIC:
        rule = _ARITHMETIC[op.name]
        result = np.frompyfunc(lambda *xs: rule(*xs, **node.attrs), len(inputs), 1)(*inputs)
    elif _only_moves(node, inputs):
        assert op.reference
        result = op.reference(*inputs, **node.attrs)
    else:
        raise _UndecidedError
    array = np.asarray(result, object)
    symbolic = any(isinstance(element, Size | _Ratio) for element in array.flat)
    return array if symbolic else array.astype(y.dtype)


def _only_moves(node: Node, inputs: Sequence[Array]) -> bool:
    """Whether NumPy's own code is right for dims, as it only moves, adds or multiplies them."""
    if node.op.name in ("sum", "prod"):
        return node.outputs[0].dtype.kind != "f"
    if node.op.name == "where":
        return inputs[0].dtype != object
    if node.op.name == "gather":
        return all(ids.dtype != object for ids in inputs[1:])
    return node.op.kind in (Kind.VIEW, Kind.WINDOW) or node.op.name in ("concatenate", "pad")


def _cast(x: Any, dtype: Any) -> Any:
    if dtype.kind == "f":
        return _Ratio(x) if isinstance(x, Size) else x
    if dtype.kind == "b":
        return not _equal(x, 0)
    return _floor(x).top if isinstance(x, _Ratio) else x


def _ratio(x: Any) -> _Ratio:
    if isinstance(x, _Ratio | Size):
        return x if isinstance(x, _Ratio) else _Ratio(x)
    if not math.isfinite(x) or (exact := Fraction(x)).denominator > _FINEST_FRACTION:
        raise _UndecidedError
    return _Ratio(exact.numerator, exact.denominator)


def _floor(x: Any) -> _Ratio:
    return _Ratio(_ratio(x).top // _ratio(x).bottom)


def _exactly(
    whole: Callable[[Any, Any], Any], fractional: Callable[[_Ratio, _Ratio], _Ratio] | None = None
) -> Callable[[Any, Any], Any]:
    """An operation on two dims, and on ratios if it has a rule for them."""

    def rule(a: Any, b: Any) -> Any:
        if not isinstance(a, _Ratio) and not isinstance(b, _Ratio):
            return whole(a, b)
        if fractional is None:
            raise _UndecidedError
        return fractional(_ratio(a), _ratio(b))

    return rule


def _quotient(a: _Ratio, b: _Ratio) -> _Ratio:
    if not isinstance(b.top, int) or b.top <= 0:
        raise _UndecidedError
    return _Ratio(a.top * b.bottom, a.bottom * b.top)


def _bounds(x: Any) -> tuple[float, float]:
    """The least and the most that `x` can be. What grows with the fed sizes is not negative."""
    if isinstance(x, _Ratio):
        raise _UndecidedError
    if not isinstance(x, Size):
        return x, x
    if all(times > 0 for factors, times in x.terms.items() if factors):
        return max(x.terms.get((), 0), 0), math.inf
    return -math.inf, math.inf


def _less(a: Any, b: Any) -> bool:
    (least_a, most_a), (least_b, most_b) = _bounds(a), _bounds(b)
    if isinstance(gap := a - b, int):
        return gap < 0
    if most_a < least_b or least_a >= most_b:
        return most_a < least_b
    raise _UndecidedError


def _equal(a: Any, b: Any) -> bool:
    return not (_less(a, b) or _less(b, a))


_subtract = _exactly(
    operator.sub, lambda a, b: _Ratio(a.top * b.bottom - b.top * a.bottom, a.bottom * b.bottom)
)

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "cast": _cast,
    "add": lambda a, b: _subtract(a, _subtract(0, b)),
    "subtract": _subtract,
    "negative": lambda x: _subtract(0, x),
    "multiply": _exactly(operator.mul, lambda a, b: _Ratio(a.top * b.top, a.bottom * b.bottom)),
    "divide": _exactly(operator.truediv, _quotient),
    "floor_divide": _exactly(operator.floordiv),
    "remainder": _exactly(operator.mod),
    "minimum": _exactly(dims.smaller),
    "maximum": _exactly(dims.larger),
    "abs": lambda x: -x if _less(x, 0) else x,
    "floor": _floor,
    "ceil": lambda x: _subtract(0, _floor(_subtract(0, x))),
    "equal": _equal,
    "not_equal": lambda a, b: not _equal(a, b),
    "less": _less,
    "less_equal": lambda a, b: not _less(b, a),
    "greater": lambda a, b: _less(b, a),
    "greater_equal": lambda a, b: not _less(a, b),
}
