"""The keys under which the variables of a graph are listed and saved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from nbflow.ir.graph import Node, Value
from nbflow.ir.traversal import functions, ordered
from nbflow.ops.core.tensor import Variable


def variables_by_key(tensors: Iterable[Value]) -> dict[str, Variable]:
    """The variables that `tensors` need, by their paths in the modules that were called for them.

    Only the graph of `tensors` counts, so wrapping one of its modules in another changes no key.
    """
    nodes = ordered(tensors)
    calls = {id(s): s.paths for node in _with_bodies(nodes) for s in node.origin.scope if s.paths}
    paths: dict[Variable, str] = {}
    for held in sorted(calls.values(), key=len, reverse=True):
        for path, variable in held.items():
            paths[variable] = max(paths.get(variable, path), path, key=lambda p: p.count("."))
    names = {v: "/".join([*v.node.origin.scope, path]) for v, path in paths.items()}
    return by_path((x for node in nodes if isinstance(x := node.outputs[0], Variable)), names)


def by_path(
    variables: Iterable[Variable], names: Mapping[Variable, str] | None = None
) -> dict[str, Variable]:
    """Variables under `names` or else their own, numbered as they were made where those repeat."""
    seen = Counter[str]()
    named = {}
    for variable in sorted(set(variables), key=lambda variable: variable.node.serial):
        name = (names or {}).get(variable, variable.name)
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = variable
    return named


def _with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in functions(node).values():
            yield from _with_bodies(ordered(body.results))
