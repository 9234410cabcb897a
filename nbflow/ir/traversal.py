"""Walking, rewriting and interpreting graphs. Nothing recurses: graphs get 100,000 nodes deep."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbflow.ir import dims, origin
from nbflow.ir.graph import Function, Kind, Node, Value
from nbflow.ir.types import Array

RewriteRule = Callable[[Node, tuple[Value, ...]], Sequence[Value]]


class OlderThan:
    """The values that existed when `next_serial()` returned `serial`."""

    def __init__(self, serial: int) -> None:
        self._serial = serial

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and value.node.serial < self._serial


def ordered(values: Iterable[Value], given: Container[Value] = ()) -> list[Node]:
    """The nodes that `values` need, each after its inputs. Nothing behind `given` is visited."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Any]] = [(None, iter(values))]
    while stack:
        node, inputs = stack[-1]
        for value in inputs:
            if value.node not in seen and value not in given:
                seen.add(value.node)
                stack.append((value.node, iter(value.node.inputs)))
                break
        else:
            stack.pop()
            if node is not None:
                order.append(node)
    return order


def functions(node: Node) -> dict[str, Function]:
    """The closed graphs among a node's attributes, such as a loop's body."""
    if Function not in map(type, node.attrs.values()):  # as in nearly every node of every pass
        return {}
    return {name: attr for name, attr in node.attrs.items() if isinstance(attr, Function)}


def everywhere(nodes: Iterable[Node]) -> Iterator[Node]:
    """`nodes`, and the nodes in their bodies at any depth."""
    for node in nodes:
        yield node
        for function in functions(node).values():
            yield from everywhere(ordered(function.results))


def rebuild(
    node: Node, inputs: tuple[Value, ...], attrs: Mapping[str, Any] | None = None
) -> tuple[Value, ...]:
    """The outputs of `node` on other inputs or attributes: its own, if nothing changed."""
    same = len(inputs) == len(node.inputs) and all(map(operator.is_, inputs, node.inputs))
    if attrs is None and same:
        return node.outputs
    outputs = Node(node.op, inputs, node.attrs if attrs is None else attrs).outputs
    for new, old in zip(outputs, node.outputs, strict=False):
        new.label = old.label
    return outputs


def rewrite(
    values: Sequence[Value],
    rule: RewriteRule = rebuild,
    replacements: Mapping[Value, Value] | None = None,
    keep: Container[Value] | None = None,
) -> list[Value]:
    """`values` in a new graph, where `rule(node, new_inputs)` stands in for each node.

    Whatever a rule builds inherits the origin of the node that it replaces. The walk stops at the
    values in `keep`, which are by default those that have `replacements`.
    """
    new = dict(replacements or {})
    with origin.inheriting_in_turn() as inherit:
        for node in ordered(values, (replacements or ()) if keep is None else keep):
            inherit(node.origin)
            outputs = rule(node, tuple(map(new.get, node.inputs, node.inputs)))
            if outputs is not node.outputs:
                for old, output in zip(node.outputs, outputs, strict=True):
                    new.setdefault(old, output)
    return [new.get(value, value) for value in values]


def inline(function: Function, arguments: Sequence[Value]) -> list[Value]:
    """The results of `function`, built on `arguments`."""
    bound = dict(zip(function.parameters, arguments, strict=True))
    return rewrite(function.results, replacements=bound)


def resized(node: Node, sizes: Mapping[str, dims.Dim]) -> dict[str, Any] | None:
    """The attributes of `node` with other `sizes` for some symbols; `None` if none occurs."""

    def fill(attr: Any) -> Any:
        if isinstance(attr, dims.Size):
            return dims.substitute(attr, sizes) if dims.symbols(attr) & sizes.keys() else attr
        if isinstance(attr, Function):
            old, split = [*attr.parameters, *attr.results], len(attr.parameters)
            new = rewrite(old, lambda n, inputs: rebuild(n, inputs, resized(n, sizes)))
            filled = Function(tuple(new[:split]), tuple(new[split:]))
            return attr if all(map(operator.is_, new, old)) else filled
        if type(attr) is tuple:
            items = tuple(map(fill, attr))
            return attr if all(map(operator.is_, items, attr)) else items
        return attr

    attrs = {name: fill(attr) for name, attr in node.attrs.items()} if sizes else {}
    return None if all(map(operator.is_, attrs.values(), node.attrs.values())) else attrs


def evaluate(node: Node, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of one node, computed in NumPy. All its sizes have to be known."""
    assert node.op.reference, f"{node.op.name} has no value of its own"
    with np.errstate(all="ignore"):
        result = node.op.reference(*inputs, **node.attrs)
    if node.op.kind is Kind.CHECK:
        assert node.op.fault
        if not np.all(result):
            raise node.op.fault(node, inputs[0][~result].flat[0].item())
        result = inputs[0]
    results = result if node.op.many else [result]
    return [np.asarray(r, out.dtype) for r, out in zip(results, node.outputs, strict=True)]


def interpret(function: Function, arguments: Sequence[Array]) -> list[Array]:
    """The results of `function`, computed node by node in NumPy."""
    known = dict(zip(function.parameters, arguments, strict=True))
    for node in ordered(function.results, known):
        outputs = evaluate(node, [known[value] for value in node.inputs])
        known.update(zip(node.outputs, outputs, strict=True))
    return [known[value] for value in function.results]
