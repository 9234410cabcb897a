"""`Subgraph`: the nodes that a step runs for one choice of fed tensors."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from nbflow.compiler.plan import Plan, make_plan
from nbflow.compiler.step_graph import StepGraph
from nbflow.ir.graph import Node, Value
from nbflow.ir.traversal import ordered
from nbflow.ops.core.sources import placeholder_op
from nbflow.runtime.execution.program import Program
from nbflow.runtime.feeds.conversion import missing_feeds
from nbflow.runtime.setup import Setup


class Subgraph:
    """`graph` has a feed for each of `fed` that is not in `in_place`. Needless ones are dropped."""

    def __init__(self, graph: StepGraph, fed: tuple[Value, ...], in_place: Mapping[Value, Value]):
        nodes = ordered(graph.results)
        needed = dict.fromkeys(node.outputs[0] for node in nodes if node.op is placeholder_op)
        if missing := [tensor for tensor in needed if tensor not in set(graph.feeds)]:
            raise missing_feeds(missing)
        staged = [position for position, tensor in enumerate(fed) if tensor not in in_place]
        kept = {at: new for at, new in zip(staged, graph.feeds, strict=True) if new in needed}
        self.fed, self.graph = fed, graph._replace(feeds=tuple(kept.values()))
        self.used = list(kept)
        """The positions in `fed` of the feeds that are staged."""
        self.cells = list({node.origin.cell: None for node in nodes if node.origin.cell})
        self.programs: dict[Hashable, Program] = {}

    def plan(self, sizes: Mapping[str, int], setup: Setup) -> Plan:
        targets = {name: device.backend.target for name, device in setup.devices.items()}
        cut_off = {x.node.origin for x in self.fed if x.node.op is not placeholder_op}

        def place(node: Node) -> str:
            """A node that is fed does not run, so its device need not exist."""
            fed = cut_off and node.op is placeholder_op and node.origin in cut_off
            return (setup.find(node) or setup.default) if fed else setup.place(node)

        return make_plan(self.graph, sizes, place, targets)
