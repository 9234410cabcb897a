"""Padding the bodies of loops and branches, which take the true sizes as one more input."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nbflow import ops
from nbflow.compiler.padding.masks import TrueSizes
from nbflow.ir.dims import Size
from nbflow.ir.graph import Function, Kind, Node, Value
from nbflow.ir.traversal import functions
from nbflow.ir.types import BOOL
from nbflow.ops.core.sources import iota_op, placeholder_op
from nbflow.transforms.control.branches import cond_op

PadBody = Callable[[Sequence[Value], TrueSizes], list[Value]]


def padded_control(
    node: Node, inputs: tuple[Value, ...], true: TrueSizes, pad: PadBody
) -> Sequence[Value]:
    """A scan, a cond or a while loop with `pad` applied to its bodies."""
    attrs, inputs = dict(node.attrs), (*inputs, true.vector)
    for name, body in functions(node).items():
        vector = placeholder_op(shape=true.vector.shape, dtype=true.vector.dtype)
        results = pad(body.results, TrueSizes(vector, true.places))
        attrs[name] = Function((*body.parameters, vector), tuple(results))
    if node.op.kind is Kind.SCAN and isinstance(length := attrs["length"], Size):
        carries, is_true = attrs["carries"], iota_op(size=length) < true.of(length)
        attrs |= {"body": _skipping(attrs["body"], carries), "sequences": attrs["sequences"] + 1}
        inputs = (*inputs[:carries], is_true, *inputs[carries:])
    return Node(node.op, inputs, attrs).outputs


def _skipping(body: Function, carries: int) -> Function:
    """`body` with a new first sequence of bools. Where it is false, the carries stay."""
    is_true = placeholder_op(shape=(), dtype=BOOL)
    outer = [placeholder_op(shape=x.shape, dtype=x.dtype) for x in body.parameters]
    nothing = [ops.zeros(y.shape, y.dtype) for y in body.results[carries:]]
    skip = body._replace(results=(*body.parameters[:carries], *nothing))
    results = cond_op.outputs(is_true, *outer, if_true=body, if_false=skip)
    return Function((*outer[:carries], is_true, *outer[carries:]), results)
