"""Finding the nodes that one call built, such as `nf.layer_norm`, or that are its gradient."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from nbflow.ir.graph import Kind, Node, Value
from nbflow.viz.graph.outline.outline import Item, Link

_MOST_SPELLED_OUT = 4
"""An element-wise gradient of this many nodes is worth reading, and is drawn node by node."""


@dataclass(eq=False)
class Call:
    """Nodes that are drawn as one item."""

    what: str
    results: tuple[Value, ...]
    """What the call returned. Its gradient may use more of its values."""
    item: Item | None = None
    links: set[Link] = field(default_factory=set)
    """Those that its item has so far."""


def has_bodies(node: Node) -> bool:
    """Whether it is a loop or a branch. Other ops that hold graphs are drawn as one box."""
    return node.op.kind in (Kind.SCAN, Kind.COND, Kind.WHILE)


def find_calls(
    nodes: Sequence[Node], results: Sequence[Value], unseen: Callable[[Node], bool]
) -> dict[Node, Call]:
    """The call of each node that is not drawn by itself. `unseen` nodes get no box anyway."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    by_age = sorted(nodes, key=lambda node: node.serial)
    for run, (_, alike) in enumerate(itertools.groupby(by_age, lambda node: node.origin)):
        for node in alike:
            origin = node.origin
            if origin.call and node.op.kind is not Kind.INPUT and not has_bodies(node):
                # A second derivative has the same stamps as the first, and is built later.
                groups[origin.stamp, run if origin.role == "gradient" else None].append(node)
    key_of = {node: key for key, members in groups.items() for node in members}
    uses = [(x, n) for n in nodes for x in n.inputs if key_of.get(x.node) != key_of.get(n)]
    leaving = {*results, *(x for x, _ in uses)}
    returned = {*results, *(x for x, n in uses if n.origin.stamp != x.node.origin.stamp)}
    calls: dict[Node, Call] = {}
    for members in groups.values():
        if len(members) == 1 and members[0].origin.role != "gradient":
            continue
        seen = [node for node in members if not unseen(node)]
        outputs = tuple(y for node in members for y in node.outputs if y in leaving)
        outputs = tuple(y for y in outputs if y in returned) or outputs
        origin = members[0].origin
        if origin.role == "gradient":
            if len(seen) > _MOST_SPELLED_OUT or {n.op.kind for n in seen} - {Kind.ELEMENTWISE}:
                calls |= dict.fromkeys(members, Call(f"grad of {origin.call}", outputs))
        elif len(seen) > 1 or (seen and any(y.node is not seen[0] for y in outputs)):
            calls |= dict.fromkeys(members, Call(origin.call, outputs))
    return calls
