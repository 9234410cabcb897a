"""Graph-to-graph passes. None of them changes what NaN or infinity does."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from nbflow.compiler.kernels.loops import LARGE
from nbflow.compiler.target import Placer, Target
from nbflow.ir import dims
from nbflow.ir.errors import FedShapeError, ShapeError
from nbflow.ir.graph import Function, Kind, Node, Value, next_serial
from nbflow.ir.traversal import (
    OlderThan,
    RewriteRule,
    evaluate,
    functions,
    rebuild,
    resized,
    rewrite,
)
from nbflow.ops.core.record import LiftedOp
from nbflow.ops.core.sources import full, uniform_value, zeros
from nbflow.transforms.pruning import prune


def rewrite_everywhere(values: Sequence[Value], new_rule: Callable[[], RewriteRule]) -> list[Value]:
    """Rewrite a graph and the bodies of its loops and branches, each with a rule of its own."""
    return rewrite(values, _with_bodies(new_rule(), new_rule))


def _with_bodies(rule: RewriteRule, new_rule: Callable[[], RewriteRule]) -> RewriteRule:
    def with_bodies(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        bodies = {name: _rewrite_body(f, new_rule) for name, f in functions(node).items()}
        if bodies:
            node = Node(node.op, node.inputs, {**node.attrs, **bodies})
        return rule(node, inputs)

    return with_bodies


def _rewrite_body(body: Function, new_rule: Callable[[], RewriteRule]) -> Function:
    values = rewrite_everywhere([*body.parameters, *body.results], new_rule)
    return Function(tuple(values[: len(body.parameters)]), tuple(values[len(body.parameters) :]))


def specialise(values: Sequence[Value], sizes: Mapping[str, int]) -> list[Value]:
    """Put in the sizes that were fed. Each op's `infer` runs again, and now checks numbers."""

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        try:
            return rebuild(node, inputs, resized(node, sizes))
        except FedShapeError:
            raise
        except ShapeError as error:
            where = f"by {node.origin.call or node.op.name} in {node.origin}"
            raise FedShapeError(f"{error}\nFound at the fed sizes, {where}") from None

    return rewrite(values, rule) if sizes else list(values)


def claim(values: Sequence[Value], place: Placer, targets: Mapping[str, Target]) -> list[Value]:
    """Let the target of each node replace it, before it is expanded. See `Target.implements`."""

    def inside(body: Function, outer: Node) -> Function:
        # A loop or a branch runs whole on one device. A composite's body takes its place.
        where = place if outer.op.kind is Kind.COMPOSITE else lambda node: place(outer)
        return body._replace(results=tuple(claim(body.results, where, targets)))

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if isinstance(node.op, LiftedOp) and not functions(node):  # it stands for plain ops
            return _apply(node.op.expand, node, inputs, rule) or rebuild(node, inputs)
        if bodies := {name: inside(body, node) for name, body in functions(node).items()}:
            return rebuild(node, inputs, {**node.attrs, **bodies})
        new = rebuild(node, inputs)
        if node.op.kind not in (Kind.COMPOSITE, Kind.SCATTER, Kind.HOST):
            return new
        if any(0 in x.shape for x in (*inputs, *new)):
            return new
        return targets[place(node)].implements(new[0].node) or new

    return rewrite(values, rule)


def expand(values: Sequence[Value]) -> list[Value]:
    """Replace composite ops by simpler ones, and work on empty tensors by its known result."""

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        op, y = node.op, node.outputs[0]
        if op.kind is not Kind.INPUT and not op.many and 0 in y.shape:
            return [zeros(y.shape, y.dtype)]
        if op.kind in (Kind.REDUCTION, Kind.CONTRACTION) and 0 in inputs[0].shape:
            return [full(y.shape, int(bool(op.scalar and op.scalar() == "mul")), y.dtype)]
        return _apply(op.expand, node, inputs, everywhere) or rebuild(node, inputs)

    everywhere = _with_bodies(rule, lambda: rule)
    return rewrite(values, everywhere)


def simplify(values: Sequence[Value]) -> list[Value]:
    """Fold constants, apply each op's own identities, and merge nodes that are the same."""

    def new_rule() -> RewriteRule:
        seen: dict[Hashable, Sequence[Value]] = {}

        def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
            if node.op.kind in (Kind.INPUT, Kind.HOST):
                return rebuild(node, inputs)
            key = _identity(node, inputs)
            if key not in seen:
                seen[key] = (
                    _apply(_folder(node), node, inputs, rule)
                    or _apply(node.op.simplify, node, inputs, rule)
                    or rebuild(node, inputs)
                )
            return seen[key]

        return rule

    return rewrite_everywhere(values, new_rule)


def _apply(
    build: Callable[..., Any] | None, node: Node, inputs: tuple[Value, ...], rule: RewriteRule
) -> list[Value] | None:
    """What `build` puts in the place of `node`, with `rule` applied to the new nodes in turn."""
    if build is None:
        return None
    existing = OlderThan(next_serial())
    result = build(*inputs, **node.attrs)
    if result is None:
        return None
    outputs = rewrite(result if node.op.many else [result], rule, keep=existing)
    for new, old in zip(outputs, node.outputs, strict=True):
        if new not in existing:
            new.label = old.label
    return outputs


def _folder(node: Node) -> Callable[..., Value | None] | None:
    def fold(*inputs: Value, **attrs: Any) -> Value | None:
        known = [uniform_value(x) for x in inputs]
        if None in known:
            return None
        (result,) = evaluate(
            node, [np.array(v, x.dtype) for v, x in zip(known, inputs, strict=True)]
        )
        return full(node.outputs[0].shape, result, result.dtype)

    return fold if node.op.kind is Kind.ELEMENTWISE else None


def _identity(node: Node, inputs: tuple[Value, ...]) -> Hashable:
    """What two nodes have to share to be merged.

    Element-wise work is not shared between the forward and the backward pass, because doing it
    again inside a fused kernel is cheaper than keeping its result. Small indices and masks are.
    """
    role = None
    if node.op.kind is Kind.ELEMENTWISE:
        size = dims.count(node.outputs[0].shape)
        if any(x.dtype.kind == "f" for x in inputs) or not isinstance(size, int) or size >= LARGE:
            role = node.origin.role
    attrs = [repr(a) if isinstance(a, float) else a for a in node.attrs.values()]  # -0.0 == 0.0
    return node.op, inputs, *node.attrs, *attrs, node.origin.device, role


OPTIMISATIONS = (expand, simplify, prune)
"""What runs between specialising a graph and fusing it, in order."""
