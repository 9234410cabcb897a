"""Padding the bodies of loops and branches, which take the true sizes as one more input."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nbflow.compiler.padding.masks import TrueSizes
from nbflow.ir.dims import Size
from nbflow.ir.graph import Function, Kind, Node, Value
from nbflow.ir.traversal import functions
from nbflow.ops.core.sources import placeholder_op

PadBody = Callable[[Sequence[Value], TrueSizes], list[Value]]


def padded_control(
    node: Node, inputs: tuple[Value, ...], true: TrueSizes, pad: PadBody
) -> Sequence[Value]:
    """A scan, a cond or a while loop with `pad` applied to its bodies."""
    attrs = dict(node.attrs)
    for name, body in functions(node).items():
        vector = placeholder_op(shape=true.vector.shape, dtype=true.vector.dtype)
        results = pad(body.results, TrueSizes(vector, true.places))
        attrs[name] = Function((*body.parameters, vector), tuple(results))
    if node.op.kind is Kind.SCAN and isinstance(attrs["length"], Size):
        attrs["stop"] = true.place(attrs["length"])
    return Node(node.op, (*inputs, true.vector), attrs).outputs
