"""Builders of error messages: the rule, the operands with their lines, and a remedy."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Sequence
from typing import cast

from nbflow.ir import dims, origin
from nbflow.ir.errors import ShapeError
from nbflow.ir.graph import Kind, Value

_ASSIGNMENT = re.compile(r"([^\W\d][\w.]*)\s*=(?!=)")


def name_of(value: Value) -> str:
    """What the user calls `value`: its label, a Python name bound to it, or else its op."""
    if value.label:
        return value.label
    node, frame = value.node, origin.user_frame()
    # A worker thread has no frame of the user's, but a notebook's names are those of __main__.
    for namespace in (frame.f_locals, frame.f_globals, vars(sys.modules["__main__"])):
        for name, bound in list(namespace.items()):
            if _stands_for(value, bound) and not name.startswith("_"):
                return str(name)
    assigned = _ASSIGNMENT.match(node.origin.source)
    if (
        assigned
        and node.op.kind is Kind.INPUT
        and node.origin.source.count(f"{node.op.name}(") == 1
    ):
        return assigned[1]
    if node.origin.call.removesuffix("_like") in ("zeros", "ones", "full", "eye", "arange"):
        return f"the {node.origin.call} result"  # their ops, such as broadcast, tell nothing
    return f"the {node.op.name}" if node.op.kind is Kind.INPUT else f"the {node.op.name} result"


def _stands_for(value: Value, bound: object) -> bool:
    """Whether `value` is the user's `bound`, or the compiler's copy of that input at fed sizes."""
    if not issubclass(type(bound), Value) or value.node.op.kind is not Kind.INPUT:
        return bound is value
    node = cast(Value, bound).node
    return bound is value or (node.origin is value.node.origin and node.op is value.node.op)


def lines_of(values: Sequence[Value]) -> str:
    """An indented table of the lines that built `values`."""
    names = [name_of(value) for value in values]
    width = max(map(len, names), default=0)
    rows = (f"  {n:<{width}}  {v.node.origin}" for n, v in zip(names, values, strict=True))
    return "\n".join(dict.fromkeys(rows))


def explain(rule: str, operands: Sequence[Value], remedy: str = "", *, types: bool = False) -> str:
    """A message that says which `rule` the shapes of `operands` break, or else their `types`."""
    facts = [f"{name_of(v)} is {v.dtype if types else dims.show(v.shape)}" for v in operands]
    listed = " and ".join(filter(None, [", ".join(facts[:-1]), *facts[-1:]]))
    headline = f"{rule}, but {listed}." if operands else f"{rule}."
    return "\n".join(filter(None, [headline, lines_of(operands), remedy]))


def shape_error(rule: str, operands: Sequence[Value], remedy: str = "") -> ShapeError:
    """The error for operands whose shapes break `rule`."""
    return ShapeError(explain(rule, operands, remedy))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep in nbflow the cause was found."""
    frame = origin.user_frame()
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno)


def counted(count: int, noun: str) -> str:
    """Such as `1 epoch` or `1,200 steps`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
