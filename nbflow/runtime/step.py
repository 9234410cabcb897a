"""`Step`: fetches and updates, compiled when they are called with feeds."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from nbflow.compiler.plan import Plan
from nbflow.compiler.step_graph import StepGraph
from nbflow.ir import dims, origin
from nbflow.ir.errors import DTypeError, FeedError, GraphError, StaleGraphWarning
from nbflow.ir.graph import Value
from nbflow.ir.messages import explain, name_of, shape_error, warn
from nbflow.ir.types import Array
from nbflow.ops.core.promotion import cast
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.context import Context
from nbflow.runtime.execution.executor import Job
from nbflow.runtime.execution.program import Program, Run, Tracer
from nbflow.runtime.feeds.conversion import as_feed, bind_sizes, not_a_dict
from nbflow.runtime.feeds.names import warn_if_misaligned, warn_if_reordered
from nbflow.runtime.feeds.padding import Padding
from nbflow.runtime.feeds.resident import IN_PLACE_BYTES, Resident
from nbflow.runtime.loading import load, load_route
from nbflow.runtime.memory.migration import buffer_of, converted
from nbflow.runtime.memory.variables import VariableBuffer
from nbflow.runtime.memory.workspace import Staged
from nbflow.runtime.size_history import SizeHistory
from nbflow.runtime.subgraph import Shapes, Subgraph
from nbflow.support import trees
from nbflow.support.garbage import collector_paused

Feeds = Mapping[Any, Any]

_MOST_SUBGRAPHS = 8
_shape = attrgetter("shape")


class Step:
    """Call it with feeds. It compiles if no plan suits their shapes, and follows its session."""

    warns_if_stale = True
    advises = True
    """Whether a refusal looks for a batch size that would fit, which takes a few more plans."""

    def __init__(
        self,
        context: Context,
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
                    + "\nCall it on its input, and fetch the result: net(x)." * callable(leaf)
                )
        if updates is None and _holds_updates(fetches):
            warn("These updates are fetched, so they change nothing. Pass them as updates=.")
        if updates is not None and not isinstance(updates, Mapping):
            raise DTypeError(
                f"updates is a dict of variables and their next values, not a "
                f"{type(updates).__name__}. For an optimiser, pass optimizer.updates(loss)."
            )
        self.context, self.training, self.clock = context, training, clock
        self.fetches: tuple[Value, ...] = tuple(leaves)
        self.updates = {old: _next_value(old, new) for old, new in (updates or {}).items()}
        self._single = isinstance(fetches, Tensor)
        self._subgraphs: dict[Hashable, Subgraph] = {}
        self.sizes = SizeHistory()
        """It decides which shapes are padded. A fit puts its own here."""

    def __call__(self, feeds: Feeds | None = None) -> Any:
        """Run once. The fetches come back as NumPy arrays, in the structure they were given in."""
        job, context = None, self.context
        try:
            with context.lock.in_turn():
                program, staged, padding = self.prepare(feeds)
                if program.runs_here():
                    return self._results(padding, program.run(Run(staged, context.faults, padding)))
                context.faults.settle()
                job = self.job(staged, padding, feeds, awaited=True)
                context.setup.executor.submit(job, program.pieces)
            return job.result()
        except KeyboardInterrupt:
            if job:
                job.stop()
            raise

    def repeat(self, feeds: Feeds | None, times: int) -> None:
        """Run several times for the updates alone. It is faster than as many calls."""
        while times:
            with self.context.lock.in_turn():
                program, staged, padding = self.prepare(feeds)
                if program.runs_here():
                    together = 1 if padding and self.sizes.counts(padding.sizes) else times
                    self.sizes.calls, times = self.sizes.calls + together - 1, times - together
                    program.repeat(Run(staged, self.context.faults, padding), together)
                    continue
                self.context.faults.settle()
                job = self.job(staged, padding, feeds, awaited=True)
                self.context.setup.executor.submit(job, program.pieces)
            job.result()
            times -= 1

    def submit(self, feeds: Feeds | None = None) -> Future[Any]:
        """Start a run, and return the future of its fetches or its error. The feeds are copied.

        Steps that share a device run in the order in which they were called or submitted.
        """
        with self.context.lock.in_turn():
            executor = self.context.setup.executor
            self.context.faults.settle()
            try:
                program, staged, padding = self.prepare(feeds)
            except Exception as error:
                failed: Future[Any] = Future()
                failed.set_exception(error)
                return failed
            copies = [data if isinstance(data, VariableBuffer) else data.copy() for data in staged]
            job = self.job(copies, padding, feeds)
            executor.submit(job, program.pieces)
        return job

    def plan(self, feeds: Feeds | None = None) -> Plan:
        """The plan for exactly these feeds' sizes. Nothing is allocated, generated or run."""
        with self.context.lock.in_turn():
            subgraph, _, shapes = self._bind(feeds)
            return subgraph.plan(bind_sizes(subgraph.fed, shapes), self.context.setup)

    def prepare(
        self, feeds: Feeds | None, tracer: Tracer | None = None
    ) -> tuple[Program, Staged, Padding | None]:
        """The program for `feeds`, and its inputs. A traced one is the caller's to unload."""
        context, history, (subgraph, data, shapes) = self.context, self.sizes, self._bind(feeds)
        for cell in subgraph.cells:
            if cell.replaced and self.warns_if_stale:
                warn(_stale(cell), StaleGraphWarning)
        staged = []
        for n in subgraph.used:  # first, since making room for them can evict programs
            staged.append(buffer_of(context, data[n]) if type(data[n]) is Resident else data[n])
        if tracer:
            return load(context, subgraph, bind_sizes(subgraph.fed, shapes), tracer), staged, None
        route = subgraph.routes.get(shapes)
        if route is None or route.version is not history.version:
            route = subgraph.route(shapes, history, context.setup)
        program = subgraph.programs.get(route.key)
        if program is None:
            with collector_paused():
                program, route = load_route(context, subgraph, shapes, history, advise=self.advises)
        program.last_used = next(context.programs.uses)
        history.calls += 1
        if route.padding:
            staged = route.padding.padded(staged)
            if route.counted:
                history.count(route.sizes, route.padding.waste)
                if route.loan:
                    history.charge(route.loan)
        return program, staged, route.padding

    def job(
        self, staged: Staged, padding: Padding | None, feeds: Feeds | None, *, awaited: bool = False
    ) -> Job:
        """One run for the executor. Its failed checks are its own, and end up in its future."""
        run = Run(staged, None, padding)
        return Job(run, feeds, partial(self._results, padding), awaited=awaited)

    def uses(self, cell: origin.CellRun) -> bool:
        """Whether it has run nodes of `cell`."""
        return any(cell in subgraph.cells for subgraph in self._subgraphs.values())

    def _results(self, padding: Padding | None, fetched: list[Array]) -> Any:
        if padding and not padding.full:
            fetched = padding.trimmed(fetched)
        return fetched[0] if self._single else trees.unflatten(self._structure, fetched)

    def _bind(self, feeds: Feeds | None) -> tuple[Subgraph, list[Any], Shapes]:
        """The subgraph for the tensors that are fed, the data in their types, and its shapes."""
        if feeds is None:
            feeds = {}
        elif type(feeds) is not dict and (not hasattr(feeds, "items") or hasattr(feeds, "iloc")):
            raise not_a_dict(feeds, [*self.fetches, *self.updates.values()])
        data: list[Any] = []
        in_place: dict[Value, Value] = {}
        named = False
        for tensor, given in feeds.items():
            if not isinstance(tensor, Tensor):
                raise FeedError(
                    f"The keys of feeds are tensors, but one is {tensor!r}. Write {{x: array}}, "
                    "with the placeholder itself as the key."
                )
            if type(given) is np.ndarray and given.dtype is tensor.dtype:
                data.append(given)
            elif type(given) is Resident:
                data.append(resident := converted(self.context, given, tensor))
                if resident.nbytes > IN_PLACE_BYTES:
                    in_place[tensor] = resident.variable
            else:
                if hasattr(given, "iloc"):
                    named = True
                    warn_if_reordered(tensor, given)
                data.append(as_feed(tensor, given))
        if named:
            warn_if_misaligned(feeds)
        fed = tuple(feeds)
        key = (fed, *in_place.items()) if in_place else fed
        subgraph = self._subgraphs.get(key)
        if subgraph is None:
            with collector_paused():
                whole = StepGraph(fed, self.fetches, self.updates)
                subgraph = Subgraph(whole, in_place, training=self.training, clock=self.clock)
            self._subgraphs[key] = subgraph
            self.context.programs.subgraphs.add(subgraph)
            if len(self._subgraphs) > _MOST_SUBGRAPHS:
                del self._subgraphs[next(iter(self._subgraphs))]
        return subgraph, data, tuple(map(_shape, data))


def _holds_updates(fetches: Any) -> bool:
    """Whether a whole step of an optimiser is among them, as TensorFlow would have it."""
    if isinstance(fetches, Mapping) and fetches and all(isinstance(k, Variable) for k in fetches):
        return all(
            isinstance(y, Tensor) and y.node.origin.role == "update" for y in fetches.values()
        )
    parts = fetches.values() if isinstance(fetches, Mapping) else fetches
    return isinstance(fetches, Mapping | list | tuple) and any(map(_holds_updates, parts))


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
