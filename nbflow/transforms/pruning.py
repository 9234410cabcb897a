"""Dropping the outputs of loops and branches that nothing reads, and the inputs that fed them.

A scan saves what any gradient could ask for. This is where a step stops paying for the rest.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from nbflow.ir.graph import Function, Kind, Node, Value
from nbflow.ir.traversal import functions, ordered, rebuild, rewrite
from nbflow.transforms.bodies import values_read


class _Kept(NamedTuple):
    """The positions of a node's inputs and outputs that stay, and its attributes for them."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    attrs: dict[str, Any]


def prune(values: Sequence[Value]) -> list[Value]:
    """`values` in a graph whose loops and branches, at any depth, compute only what is read."""
    read = set(values)
    kept: dict[Node, _Kept] = {}
    for node in reversed(ordered(values)):
        live = [y.position for y in node.outputs if y in read]
        if live and functions(node):
            kept[node] = _trim(node, live)
            read.update(_at(node.inputs, kept[node].inputs))
        elif live:
            read.update(node.inputs)

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if node not in kept:
            return rebuild(node, inputs)
        outputs, trimmed = list(node.outputs), kept[node]
        new = Node(node.op, _at(inputs, trimmed.inputs), node.attrs | trimmed.attrs)  # type: ignore[operator]
        for position, y in zip(trimmed.outputs, new.outputs, strict=True):
            y.label, outputs[position] = outputs[position].label, y
        return outputs

    return rewrite(values, rule) if kept else list(values)


def _trim(node: Node, live: list[int]) -> _Kept:
    if node.op.kind is Kind.SCAN:
        return _trim_scan(node, live)
    inner = functions(node)
    if node.op.kind is not Kind.COND:
        pruned = {name: f._replace(results=tuple(prune(f.results))) for name, f in inner.items()}
        return _Kept(range(len(node.inputs)), range(len(node.outputs)), pruned)
    cut = {name: _only(branch, live) for name, branch in inner.items()}
    used = sorted({k for branch in cut.values() for k in _used(branch)})
    attrs = {name: f._replace(parameters=_at(f.parameters, used)) for name, f in cut.items()}
    return _Kept([0, *(k + 1 for k in used)], live, attrs)


def _trim_scan(node: Node, live: list[int]) -> _Kept:
    """A carry stays if its last value is read, or if a result that stays is computed from it."""
    carries, sequences = node.attrs["carries"], node.attrs["sequences"]
    stops = [len(node.inputs) - 1] if "stop" in node.attrs else []
    while True:
        body = _only(node.attrs["body"], live)
        used = sorted({*_used(body), *(k for k in live if k < carries), *stops})
        state = [k for k in used if k < carries]
        if set(state) <= set(live):
            break
        live = sorted({*live, *state})
    attrs = {
        "body": body._replace(parameters=_at(body.parameters, used)),
        "carries": len(state),
        "sequences": sum(carries <= k < carries + sequences for k in used),
    }
    return _Kept(used, live, attrs)


def _only(function: Function, results: Iterable[int]) -> Function:
    return function._replace(results=tuple(prune(_at(function.results, results))))


def _used(function: Function) -> list[int]:
    read = set(values_read(function.results))
    return [k for k, x in enumerate(function.parameters) if x in read]


def _at(values: Sequence[Value], positions: Iterable[int]) -> tuple[Value, ...]:
    return tuple(values[k] for k in positions)
