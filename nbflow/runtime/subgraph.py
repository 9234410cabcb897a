"""`Subgraph`: the nodes that a step runs for one choice of fed tensors, and plans for them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Mapping
from functools import partial
from typing import NamedTuple

from nbflow.compiler.padding.bounds import PaddedStep
from nbflow.compiler.padding.estimates import COSTS
from nbflow.compiler.passes import specialise
from nbflow.compiler.plan import Plan, make_plan
from nbflow.compiler.sizes import Sizes, all_nodes, dynamic_dims, require_possible
from nbflow.compiler.step_graph import StepGraph, cut_out
from nbflow.ir import dims
from nbflow.ir.graph import Node, Value
from nbflow.ir.implied import models_of
from nbflow.ir.traversal import ordered
from nbflow.ops.core.sources import placeholder_op
from nbflow.ops.core.tensor import Variable
from nbflow.runtime.execution.program import Program
from nbflow.runtime.feeds.conversion import bind_sizes, missing_feeds, missing_size
from nbflow.runtime.feeds.padding import Padding
from nbflow.runtime.memory.workspace import Scratch
from nbflow.runtime.setup import Setup
from nbflow.runtime.size_history import Loan, SizeHistory, batch_symbols
from nbflow.support.garbage import collector_paused
from nbflow.support.lru import recall

Shapes = tuple[tuple[int, ...], ...]

_MOST_ROUTES = 1024
_MOST_PADDED = 4


class Route(NamedTuple):
    """How feeds of some shapes are run, for as long as the step's history has this `version`."""

    version: object
    sizes: Sizes
    key: Hashable
    """Of its program."""
    padding: Padding | None = None
    obstacle: tuple[str, Node] | None = None
    """A symbol that should have been padded, and the node that does not allow it."""
    counted: bool = False
    """Whether the history has to be told of each padded run."""
    loan: Loan | None = None
    """If its bounds are larger than its own, which have no plan yet."""


class Subgraph:
    """What `whole` needs once its feeds cut it off. Those in `in_place` are read from variables."""

    def __init__(
        self, whole: StepGraph, in_place: Mapping[Value, Value], *, training: bool, clock: Variable
    ) -> None:
        self.fed = whole.feeds
        staged = [position for position, x in enumerate(self.fed) if x not in in_place]
        whole = whole._replace(feeds=tuple(self.fed[position] for position in staged))
        cut = partial(cut_out, clock=clock, stand_ins=in_place)
        graph = cut(whole, training=training)
        nodes = ordered(graph.results)
        needed = dict.fromkeys(node.outputs[0] for node in nodes if node.op is placeholder_op)
        if missing := [tensor for tensor in needed if tensor not in set(graph.feeds)]:
            raise missing_feeds(missing)
        self._require_sizes(graph)
        kept = {at: new for at, new in zip(staged, graph.feeds, strict=True) if new in needed}
        self.graph = graph._replace(feeds=tuple(kept.values()))
        self.used = list(kept)
        """The positions in `fed` of the feeds that are staged."""
        self.cells = list({node.origin.cell: None for node in nodes if node.origin.cell})
        models = _pruned(whole, nodes)
        self._implied = models and cut(StepGraph(whole.feeds, models, {}), training=False).fetches
        self.programs: dict[Hashable, Program] = {}
        self.scratch = Scratch()
        self.routes: dict[Shapes, Route] = {}
        self.forced = 0
        """How many programs have been compiled that padding should have spared."""
        self.crowded_out = deque[Hashable](maxlen=_MOST_ROUTES)
        """The keys of the latest programs that had to make way for others of this step."""
        self.pushed_out = deque[Hashable](maxlen=_MOST_ROUTES)
        """Those of the latest that had to make room on a device."""
        self._padded: dict[Hashable, PaddedStep] = {}
        self._batch: list[str] | None = None

    def route(self, shapes: Shapes, history: SizeHistory, setup: Setup) -> Route:
        """Decide how to run `shapes`, and remember it. No cache has a say in that."""
        sizes = bind_sizes(self.fed, shapes)
        if sizes and history.batch is None and self._batch is None:
            self._batch = batch_symbols(self.fed, sizes, self.graph.results)
        symbols = history.padding(sizes, self._batch or ())
        route = Route(history.version, sizes, shapes)
        symbols = {name: bound for name, bound in symbols.items() if sizes[name]}
        if symbols and setup.backend != "reference":
            route = self._padded_route(route, symbols, history, kind=setup.default[:3])
        if len(self.routes) >= _MOST_ROUTES:
            self.routes.clear()
        self.routes[shapes] = route
        return route

    def forget_bounds(self) -> None:
        """For a change of set-up: they depend on the kind of device."""
        self.routes.clear()
        self._padded.clear()

    def plan(self, sizes: Sizes, setup: Setup) -> Plan:
        """The plan for exactly these sizes."""
        if sizes:
            specialise(self._implied, sizes)
        return self._plan(self.graph, sizes, setup)

    def padded_plan(self, padding: Padding, setup: Setup) -> Plan:
        """The plan for all sizes up to the bounds of `padding`."""
        return self._plan(padding.step.graph, padding.step.compiled_at(padding.bounds), setup)

    def _padded_route(
        self, exact: Route, symbols: Mapping[str, int | None], history: SizeHistory, kind: str
    ) -> Route:
        """The route that pads `symbols`, some of which have a settled bound, or else `exact`."""
        sizes, loan = exact.sizes, None
        varying = {name: size for name, size in sizes.items() if name in symbols}
        fixed = {name: size for name, size in sizes.items() if name not in symbols}
        settled = {name: bound for name, bound in symbols.items() if bound}
        skipped = frozenset(varying.keys() - settled.keys())
        form = tuple(fixed.items()), skipped
        with collector_paused():
            build = partial(PaddedStep, self.graph, self._implied, fixed, kind, skipped)
            step = recall(self._padded, form, build, _MOST_PADDED)
        if not step.allows(varying):  # the exact plan has the error
            return exact
        choose = partial(step.bounds, varying, settled, history.usual)
        bounds, obstacle = choose()
        if fixed | bounds in history.too_large:
            bounds, obstacle = choose("none")
        if obstacle and bounds == varying:
            return exact._replace(obstacle=obstacle)

        def waste(other: Sizes) -> float:
            larger = {name: other[name] for name in bounds}
            suits = fixed.items() <= other.items() and not step.refuser(varying, larger)
            return step.waste(bounds, larger) if suits else math.inf

        if settled.keys() != varying.keys():
            roomy = choose("idle").sizes if COSTS[kind].skips else bounds
            loan = history.borrow(fixed | bounds, fixed | roomy, waste)
        bounds = {name: loan.borrowed[name] for name in bounds} if loan else bounds
        key, padding = (form, frozenset(bounds.items())), Padding(step, sizes, bounds)
        return Route(exact.version, sizes, key, padding, obstacle, history.counts(sizes), loan)

    def _plan(self, graph: StepGraph, sizes: Sizes, setup: Setup) -> Plan:
        targets = {name: device.backend.target for name, device in setup.devices.items()}
        cut_off = {x.node.origin for x in self.fed if x.node.op is not placeholder_op}

        def place(node: Node) -> str:
            """A node that is fed does not run, so its device need not exist."""
            fed = cut_off and node.op is placeholder_op and node.origin in cut_off
            return (setup.find(node) or setup.default) if fed else setup.place(node)

        if sizes:
            require_possible(graph.results, sizes)
        return make_plan(graph, sizes, place, targets)

    def _require_sizes(self, graph: StepGraph) -> None:
        given = set().union(*(dims.symbols(dim) for x in self.fed for dim in x.shape))
        users = {
            dim: node for node in [*all_nodes(graph.results)][::-1] for dim in dynamic_dims(node)
        }
        for dim, node in users.items():
            for name in sorted(dims.symbols(dim) - given):
                raise missing_size(name, node)


def _pruned(whole: StepGraph, running: list[Node]) -> tuple[Value, ...]:
    """The values that the graph has only taken a shape from. A copy of a node has its origin."""
    if all(isinstance(dim, int) for x in whole.feeds for dim in x.shape):
        return ()
    models = models_of(ordered(whole.results, set(whole.feeds)))
    copies = {(node.op, id(node.origin)) for node in running}
    return tuple(x for x in models if (x.node.op, id(x.node.origin)) not in copies)
