"""A compiled step: fetches and updates, ready to be called with feeds."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from nbflow.compiler.plan import Plan, make_plan
from nbflow.compiler.step_graph import StepGraph, cut_out
from nbflow.ir import dims, origin
from nbflow.ir.errors import DTypeError, FeedError, GraphError, OutOfMemoryError, StaleGraphWarning
from nbflow.ir.graph import Node, Value
from nbflow.ir.messages import explain, name_of, shape_error, warn
from nbflow.ir.traversal import ordered
from nbflow.ir.types import Array
from nbflow.ops.core.promotion import cast
from nbflow.ops.core.sources import as_tensor, placeholder_op
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.execution.executor import Job
from nbflow.runtime.execution.program import Program, Tracer
from nbflow.runtime.feeds.conversion import as_feed, bind_sizes, missing_feeds
from nbflow.runtime.feeds.resident import IN_PLACE_BYTES, Resident
from nbflow.runtime.memory.eviction import needs_of
from nbflow.runtime.memory.shortage import shortage, smaller_batch, tensors_on
from nbflow.runtime.memory.variables import Home
from nbflow.support import trees
from nbflow.support.garbage import collector_paused

if TYPE_CHECKING:
    from nbflow.runtime.session import Session

Feeds = Mapping[Any, Any]
Shapes = tuple[tuple[int, ...], ...]

_MOST_CUTS = 8


class Cut:
    """The graph of a step for one choice of fed tensors, and its programs by fed shapes."""

    def __init__(self, step: Step, fed: tuple[Value, ...], in_place: dict[Value, Value]) -> None:
        for tensor in fed:
            if not isinstance(tensor, Tensor):
                raise FeedError(
                    f"The keys of feeds are tensors, but one is {tensor!r}. Write {{x: array}}, "
                    "with the placeholder itself as the key."
                )
        self.fed = fed
        staged = tuple(tensor for tensor in fed if tensor not in in_place)
        whole = StepGraph(staged, step.fetches, step.updates)
        graph = cut_out(whole, training=step.training, clock=step.clock, stand_ins=in_place)
        nodes = ordered(graph.results)
        needed = dict.fromkeys(node.outputs[0] for node in nodes if node.op is placeholder_op)
        if missing := [tensor for tensor in needed if tensor not in set(graph.feeds)]:
            raise missing_feeds(missing)
        kept = {old: new for old, new in zip(staged, graph.feeds, strict=True) if new in needed}
        self.used = [fed.index(tensor) for tensor in kept]
        """The positions of the feeds that are staged."""
        self.graph = graph._replace(feeds=tuple(kept.values()))
        self.cells = list({node.origin.cell: None for node in nodes if node.origin.cell})
        self.programs: dict[Shapes, Program] = {}


class Step:
    """Call it with feeds. It compiles once for each set of fed shapes, and follows its session."""

    warns_if_stale = True

    def __init__(
        self,
        session: Session,
        fetches: Any,
        updates: Mapping[Variable, Any] | None,
        training: bool,
        clock: Variable,
    ) -> None:
        leaves, self._structure = trees.flatten(fetches)
        for leaf in leaves:
            if not isinstance(leaf, Tensor):
                raise DTypeError(
                    f"Fetches are tensors, or lists, tuples and dicts of them, but one is {leaf!r}."
                )
        self.session, self.training, self.clock = session, training, clock
        self.fetches: tuple[Value, ...] = tuple(leaves)
        self.updates = {old: _next_value(old, new) for old, new in (updates or {}).items()}
        self._cuts: dict[Hashable, Cut] = {}

    def __call__(self, feeds: Feeds | None = None) -> Any:
        """Run once. The fetches come back as NumPy arrays, in the structure they were given in."""
        job = None
        try:
            with self.session.lock:
                program, staged = self._prepare(feeds)
                if program.runs_here():
                    return trees.unflatten(self._structure, program.run(staged))
                self.session.faults.settle()
                job = Job(feeds, awaited=True)
                self.session.setup.executor.submit(job, program.pieces(staged, self.wrap))
            return job.result()
        except KeyboardInterrupt:
            if job:
                job.stop()
            raise

    def repeat(self, feeds: Feeds | None, times: int) -> None:
        """Run several times for the updates alone. It is faster than as many calls."""
        with self.session.lock:
            program, staged = self._prepare(feeds)
            if program.runs_here():
                return program.repeat(staged, times)
        for _ in range(times):
            self(feeds)

    def submit(self, feeds: Feeds | None = None) -> Future[Any]:
        """Start a run, and return the future of its fetches or its error. The feeds are copied.

        Steps that share a device run in the order in which they were called or submitted.
        """
        with self.session.lock:
            executor = self.session.setup.executor
            self.session.faults.settle()
            try:
                program, staged = self._prepare(feeds)
            except Exception as error:
                failed: Future[Any] = Future()
                failed.set_exception(error)
                return failed
            job = Job(feeds)
            copies = [data if isinstance(data, Home) else data.copy() for data in staged]
            executor.submit(job, program.pieces(copies, self.wrap))
        return job

    def plan(self, feeds: Feeds | None = None) -> Plan:
        """What would run for these feeds. Nothing is allocated, generated or run."""
        with self.session.lock:
            cut, data = self._bind(feeds)
            return self._plan(cut, bind_sizes(cut.fed, [array.shape for array in data]))

    def wrap(self, fetched: list[Array]) -> Any:
        """The fetches in the structure that they were given in."""
        return trees.unflatten(self._structure, fetched)

    def prepare_traced(self, feeds: Feeds | None, tracer: Tracer) -> tuple[Program, list[Any]]:
        """A program that is the caller's to unload, and what it is to run on."""
        cut, data = self._bind(feeds)
        staged = self._staged(cut, data)
        return self._load(cut, tuple([array.shape for array in data]), tracer), staged

    def _prepare(self, feeds: Feeds | None) -> tuple[Program, list[Array | Home]]:
        cut, data = self._bind(feeds)
        staged = self._staged(cut, data)  # first, since making room for them can evict programs
        shapes = tuple([array.shape for array in data])
        program = cut.programs.get(shapes)
        if program is None:
            with collector_paused():
                program = self._load(cut, shapes)
            self.session.programs.keep(cut, shapes, program)
        program.last_used = next(self.session.programs.uses)
        return program, staged

    def _staged(self, cut: Cut, data: list[Any]) -> list[Array | Home]:
        for cell in cut.cells:
            if cell.replaced and self.warns_if_stale:
                warn(_stale(cell), StaleGraphWarning)
        return [
            self.session.buffer_of(data[n]) if type(data[n]) is Resident else data[n]
            for n in cut.used
        ]

    def _load(self, cut: Cut, shapes: Shapes, tracer: Tracer | None = None) -> Program:
        session, sizes = self.session, bind_sizes(cut.fed, shapes)
        setup, state, plan = session.setup, session.state, self._plan(cut, sizes)
        setup.executor.wait(plan.arenas)  # a back end serves one thread at a time
        needs = needs_of(plan, setup, state)
        if device := session.programs.make_room(needs):
            remedy = smaller_batch(
                cut.fed, sizes, lambda other: needs_of(self._plan(cut, other), setup, state)
            )
            tensors = tensors_on(plan, device)
            raise OutOfMemoryError(shortage("This step", device, needs[device], tensors, remedy))
        program = Program(plan, setup, state, session.faults, tracer)
        for variable in cut.graph.updates:
            state.note_change(variable)
        return program

    def uses(self, cell: origin.CellRun) -> bool:
        """Whether it has run nodes of `cell`."""
        return any(cell in cut.cells for cut in self._cuts.values())

    def _bind(self, feeds: Feeds | None) -> tuple[Cut, list[Any]]:
        if feeds is None:
            feeds = {}
        elif not hasattr(feeds, "items"):
            raise FeedError(f"Feeds are a dict such as {{x: array}}, not a {type(feeds).__name__}.")
        data: list[Any] = []
        in_place: dict[Value, Value] = {}
        for tensor, given in feeds.items():
            if not isinstance(tensor, Tensor):
                break  # `Cut` refuses it
            if type(given) is not Resident:
                data.append(as_feed(tensor, given))
                continue
            resident = self.session.converted(given, tensor)
            data.append(resident)
            if resident.nbytes > IN_PLACE_BYTES:
                in_place[tensor] = resident.variable
        key = tuple(feeds), tuple(in_place.items())
        cut = self._cuts.get(key)
        if cut is None:
            with collector_paused():
                cut = self._cuts[key] = Cut(self, key[0], in_place)
            if len(self._cuts) > _MOST_CUTS:
                del self._cuts[next(iter(self._cuts))]
        return cut, data

    def _plan(self, cut: Cut, sizes: Mapping[str, int]) -> Plan:
        setup = self.session.setup
        targets = {name: device.backend.target for name, device in setup.devices.items()}
        cut_off = {x.node.origin for x in cut.fed if x.node.op is not placeholder_op}

        def place(node: Node) -> str:
            """A node that is fed does not run, so its device need not exist."""
            fed = cut_off and node.op is placeholder_op and node.origin in cut_off
            return (setup.find(node) or setup.default) if fed else setup.place(node)

        return make_plan(cut.graph, sizes, place, targets)


def _next_value(variable: Any, value: Any) -> Value:
    if not isinstance(variable, Variable):
        what = name_of(variable) if isinstance(variable, Value) else repr(variable)
        raise GraphError(f"Only a variable can be updated, but {what} is a key of updates.")
    with origin.within(role="update", device=variable.node.origin.device):
        tensor = as_tensor(value, variable.dtype)
        if tensor.dtype.kind == "f" and tensor.dtype != variable.dtype:
            rule = "An update needs the type of its variable"
            raise DTypeError(explain(rule, [variable, tensor], "Use nf.cast.", types=True))
        if dims.agree_shapes(variable.shape, tensor.shape) is None:
            raise shape_error("An update needs the shape of its variable", [variable, tensor])
        return cast(tensor, variable.dtype)


def _stale(cell: origin.CellRun) -> str:
    return (
        f"This uses nodes from an earlier run of the cell {cell.name!r}, which has been run again "
        f"since. Run the cells that build on {cell.name!r} again, to use its new nodes."
    )
