"""The compiler's half of `nf.recompute`: the backward pass gets its own copy of marked nodes."""

from __future__ import annotations

from collections.abc import Sequence

from nbflow.ir import origin
from nbflow.ir.graph import Function, Kind, Node, Value
from nbflow.ir.traversal import functions, ordered, rebuild, rewrite
from nbflow.ops.core.record import TensorOp, like_first
from nbflow.ops.core.tensor import Variable
from nbflow.transforms.recomputation import region_of

after = TensorOp("after", Kind.VIEW, like_first, scalar=lambda position, source: position)
"""Its first operand, as a new value. What is built on it merges with no earlier node, and is
computed after the second operand."""

_NOT_COPIED = (Kind.INPUT, Kind.FORMULA, Kind.HOST)


def recompute(values: Sequence[Value]) -> list[Value]:
    """`values`, with gradients that read copies of what `nf.recompute` has marked."""
    nodes = ordered(values)
    arriving: dict[object, Value] = {}  # the gradient that reaches each region first
    for node in nodes:
        if node.origin.role == "gradient" and (region := region_of(node)):
            for x in node.inputs:
                outside = x.node.origin.role == "gradient" and region_of(x.node) is not region
                if outside and x.node.inputs:
                    arriving.setdefault(region, x)
    if not arriving and not any(map(functions, nodes)):
        return list(values)
    new: dict[Value, Value] = {}
    copies: dict[object, dict[Value, Value]] = {region: {} for region in arriving}

    def copy_of(x: Value, region: object) -> Value:
        known = copies[region]
        for node in ordered([x], _Outside(region, known)):
            with origin.inheriting(node.origin):
                for y in node.inputs:
                    if y not in known:
                        known[y] = (
                            after(new[y], new[arriving[region]]) if _is_computed(y) else new[y]
                        )
                inputs = [known[y] for y in node.inputs]
                again = Node(node.op, inputs, new[node.outputs[0]].node.attrs).outputs
            known.update(zip(node.outputs, again, strict=True))
        return known[x]

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        region = region_of(node) if node.origin.role == "gradient" else None
        if region in arriving and arriving[region] in new:
            pairs = zip(node.inputs, inputs, strict=True)
            inputs = tuple(copy_of(old, region) if _is_in(old, region) else x for old, x in pairs)
        bodies = {name: _inside(body) for name, body in functions(node).items()}
        changed = any(body != node.attrs[name] for name, body in bodies.items())
        outputs = rebuild(node, inputs, {**node.attrs, **bodies} if changed else None)
        new.update(zip(node.outputs, outputs, strict=True))
        return outputs

    # Each region's gradient comes before the rest of its backward pass, whatever that reads.
    return rewrite([*arriving.values(), *values], rule)[len(arriving) :]


def _inside(body: Function) -> Function:
    return body._replace(results=tuple(recompute(body.results)))


def _is_computed(x: Value) -> bool:
    """Not a weight or a literal. The tick of random draws counts, or their masks would be kept."""
    return x.node.op.kind is not Kind.FORMULA and not (isinstance(x, Variable) and x.ndim)


def _is_in(x: Value, region: object) -> bool:
    node = x.node
    copied = node.origin.role == "forward" and node.op.kind not in _NOT_COPIED
    return copied and region_of(node) is region


class _Outside:
    """The values at which copying stops: those of other regions, and those that have a copy."""

    def __init__(self, region: object, copied: dict[Value, Value]) -> None:
        self._region, self._copied = region, copied

    def __contains__(self, x: object) -> bool:
        return x in self._copied or not (isinstance(x, Value) and _is_in(x, self._region))
