"""`inspect`: what a graph is made of, in the names that its author used."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, cast

from nbflow import ops
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.origin import Scope
from nbflow.ir.traversal import everywhere, ordered
from nbflow.ops.core.record import LiftedOp, UserOp
from nbflow.ops.core.sources import placeholder_op
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.support import trees
from nbflow.transforms import bodies

_EXPORTED = {*ops.__all__, *ops.linalg.__all__}
_RENAMED = {"broadcast": "broadcast_to", "contract": "matmul", "slice": "index", "gather": "take"}
"""The public names of some ops that gradients and layers build without a public call."""


@dataclass(frozen=True, repr=False)
class Inspection:
    """A read-only view of a graph."""

    ops: Counter[str]
    """How often each public op was called. The body of a loop counts once."""
    variables: tuple[Variable, ...]
    """In the order in which they were made, like `placeholders`."""
    placeholders: tuple[Tensor, ...]
    outputs: Mapping[str, Any]
    """The result of each module call, by its path inside the outermost module.

    That module itself goes by its class. A path that comes again gets `#2`, `#3` and so on.
    """

    def __repr__(self) -> str:
        parts = {
            "ops": [f"{name} x{count}" for name, count in self.ops.most_common()],
            "variables": [x.name for x in self.variables],
            "placeholders": [x.name for x in self.placeholders],
            "outputs": list(self.outputs),
        }
        return "\n".join(f"{key}: {', '.join(names) or 'none'}" for key, names in parts.items())


def inspect(tensors: Any) -> Inspection:
    """The ops, variables, placeholders and module calls behind a tensor, or a tree of them.

    >>> x = nf.placeholder(("batch", 4))
    >>> graph = nf.inspect(nn.Sequential(nn.Dense(4, 8), nf.relu, nn.Dense(8, 2))(x))
    >>> graph.ops["matmul"], len(graph.variables), graph.outputs["layers.0"].shape
    (2, 4, (batch, 8))
    """
    nodes = sorted(ordered(bodies.tensors_in("inspect", tensors)[0]), key=lambda n: n.serial)
    values = [cast(Tensor, y) for node in nodes for y in node.outputs]
    return Inspection(
        _calls(nodes),
        tuple(x for x in values if isinstance(x, Variable)),
        tuple(x for x in values if x.node.op is placeholder_op),
        MappingProxyType(_module_results(nodes)),
    )


def _calls(nodes: Sequence[Node]) -> Counter[str]:
    """The nodes of one public call count once. A gradient's nodes count one by one."""
    calls: dict[Hashable, str] = {}
    for node in everywhere(nodes):
        origin = node.origin
        if node.op.kind is Kind.INPUT or not node.inputs:
            continue
        if origin.call and origin.role != "gradient":
            calls[origin.stamp] = origin.call
        elif name := _public_name(node):
            calls[node] = name
    return Counter(calls.values())


def _public_name(node: Node) -> str | None:
    """`None` for an op that users cannot call, such as the tracking of a running average."""
    op, rank = node.op, node.outputs[0].ndim if node.outputs else 0
    while isinstance(op, LiftedOp):
        op, rank = op.inner, rank - 1
    if isinstance(op, UserOp) or op.kind in (Kind.SCAN, Kind.COND, Kind.WHILE):
        return op.name
    names = f"{op.name}{rank - 2}d", op.name
    return next((name for name in names if name in _EXPORTED), _RENAMED.get(op.name))


def _module_results(nodes: Sequence[Node]) -> dict[str, Any]:
    present = set(nodes)
    # A rewritten graph has copies of a call's result. They keep the very origin that it has.
    copies = {(id(node.origin), node.op): node for node in nodes}

    def found(leaf: Any) -> Any:
        if not isinstance(leaf, Value) or leaf.node in present:
            return leaf
        copy = copies.get((id(leaf.node.origin), leaf.node.op))
        return copy.outputs[leaf.position] if copy and leaf.position < len(copy.outputs) else None

    calls: dict[int, tuple[str, Scope]] = {}
    for node in nodes:
        scopes = [each for each in node.origin.scope if getattr(each, "result", None) is not None]
        for depth, scope in enumerate(scopes):
            calls.setdefault(
                id(scope), (".".join(scopes[bool(scopes[0].kind) : depth + 1]) or str(scope), scope)
            )
    results, seen = {}, Counter[str]()
    for path, scope in calls.values():
        leaves, structure = trees.flatten(scope.result)
        if any(isinstance(leaf, Value) for leaf in map(found, leaves)):
            seen[path] += 1
            key = path if seen[path] == 1 else f"{path}#{seen[path]}"
            results[key] = trees.unflatten(structure, map(found, leaves))
    return results
