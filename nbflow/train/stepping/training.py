"""The compiled training step, and the step that measures its layers."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, cast

from nbflow.ir import dims
from nbflow.ir.errors import OutOfMemoryError
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.messages import warn
from nbflow.ir.traversal import RewriteRule, ordered, rebuild
from nbflow.ops.core import modes
from nbflow.ops.core.tensor import Tensor
from nbflow.optim.optimizer import Updates
from nbflow.runtime.size_history import FitHistory
from nbflow.runtime.step import Step
from nbflow.support.interrupts import uninterrupted
from nbflow.train.data.forms import Columns
from nbflow.train.data.sources import Batch, Source
from nbflow.train.monitoring.postmortem import Suspect
from nbflow.train.monitoring.probe import Probe
from nbflow.train.monitoring.statistics import Statistics
from nbflow.train.monitoring.watching import unwatch
from nbflow.train.objective import Objective, Phase
from nbflow.train.parallel import spread_rows
from nbflow.train.stepping import runs as graphs
from nbflow.train.stepping.runs import Run
from nbflow.train.stepping.step_log import StepLog
from nbflow.train.stepping.tally import Tally
from nbflow.train.stepping.totals import Rows

_SLIDING = ("cumsum", "conv", "max_pool", "avg_pool")


class Training:
    """All phases of a step are one graph with one commit, so a step is taken whole or not at all.

    Statistics come from a step of their own that commits nothing. Were they extra fetches of the
    training step, it would be fused differently, and could round differently.
    """

    def __init__(
        self, objective: Objective, log: StepLog, source: Source, devices: Sequence[str]
    ) -> None:
        self._objective, self._log, self._session = objective, log, source.session
        self._fed = fed = [*source.whole, *source.batched]
        self._batched = source.batched or objective.inputs(source.whole)
        runs = graphs.runs_of(objective)
        single = source.length == 1 and not source.iterated and objective.accumulate == 1
        logged, batched = list(objective.logged.values()), [] if single else self._batched
        rows = Rows(logged, batched, source.whole, source.iterated)
        self.tally = Tally(runs, rows, source.session)
        if source.length != 1 and not source.iterated:
            _warn_if_rows_are_not_examples(rows, [phase.loss for phase in objective.phases])
        before, after = graphs.further_updates(objective)
        runs[0].updates.update(before)
        if objective.frozen:
            runs = graphs.rewritten(runs, fed, graphs.freezing(objective.frozen))
        self._devices, self._whole = devices, list(source.whole)
        self._steps: list[Step] = []
        self._job: Future[Any] | None = None
        self._batch: Batch | None = None
        probe = self._build(runs, after, source)
        self._probe: Probe | None = probe
        self._look = source.compile(
            probe.fetches, {log.clock: log.clock}, log.clock, True, _looking
        )
        self._look.advises = False  # without room for it, the fit goes on

    def use(self, sizes: FitHistory) -> None:
        """Choose plans by the sizes of this fit alone, so that a resumed one rounds the same."""
        for step in [self._look, *self._steps]:
            step.sizes = sizes

    def launch(self, batch: Batch, steps: int, detached: bool) -> None:
        """Start so many steps on `batch`. With `detached`, not even a CPU's step is waited for."""
        self._batch = batch
        if self._gathers:
            for _ in range(steps):
                with self._session.lock, uninterrupted():
                    self.tally.add(self._step(batch.feeds))
        elif detached:
            self._job = self._step.submit(batch.feeds)
        else:
            self._step.repeat(batch.feeds, steps)

    def wait(self) -> None:
        """Wait for a detached step, and raise its error."""
        job, self._job = self._job, None
        if job:
            job.result()

    def abandon(self) -> None:
        """Forget a detached step. Whether it was committed shows in the step log."""
        self._job = None

    def measure(self, step: int, batch: Batch) -> Statistics | None:
        """What the next step will see, or `None` if there is no room to look."""
        feeds = (batch.parts or [batch])[0].feeds
        try:
            return self._probe.read(step, self._look(feeds)) if self._probe else None
        except OutOfMemoryError:
            self._probe = None
            return None

    def suspects(self) -> tuple[list[Suspect], Columns, slice]:
        """For an aborted step: what it computed, its feeds, and which of its rows those hold."""
        return self._suspects, self._batch.feeds if self._batch else {}, slice(None)

    def _build(self, runs: list[Run], after: Updates, source: Source) -> Probe:
        runs = [graphs.with_statistics(run, self._fed) for run in self._spread(runs)]
        gradients, updates = self._optimised(runs)
        runs = [run._replace(updates=run.updates | updates[run.phase]) for run in runs]
        chain = graphs.chained(runs, after, self._fed)
        self._suspects = [Suspect(run.phase, run.loss, run.updates) for run in chain]
        logged = {name: x for run in chain for name, x in run.logged.items()}
        written = {variable: x for run in chain for variable, x in run.updates.items()}
        written |= self._log.updates([logged[name] for name in self._objective.logged])
        gathered = {key: x for run in chain for key, x in run.gathered.items()}
        self._gathers = bool(gathered)
        self._step = self._compile(source, gathered, written, self._suspects)
        return self._probe_of(runs, gradients, updates)

    def _probe_of(self, runs: list[Run], *by_phase: dict[Phase, Updates]) -> Probe:
        gradients, updates = (
            {v: x for u in each.values() for v, x in u.items()} for each in by_phase
        )
        return Probe([run.loss for run in runs], gradients, updates, self._objective.owners)

    def _spread(self, tree: Any) -> Any:
        if not self._devices:
            return tree
        return graphs.mapped(
            tree, lambda xs: spread_rows(xs, self._batched, self._whole, self._devices)
        )

    def _optimised(self, runs: list[Run]) -> tuple[dict[Phase, Updates], dict[Phase, Updates]]:
        """The gradients and the optimiser's updates of each phase, on the weights as they are."""
        losses = {run.phase: run.loss for run in runs}
        gradients = {phase: self._objective.gradients(phase, x) for phase, x in losses.items()}
        return gradients, {
            phase: self._objective.applied(phase, g) for phase, g in gradients.items()
        }

    def _compile(
        self, source: Source, fetches: Any, updates: Updates, suspects: Sequence[Suspect]
    ) -> Step:
        """A step that is aborted if a suspect is not finite. Metrics may be NaN."""
        checked = {x for s in suspects for v, x in s.updates.items() if v not in self.tally.owned}
        guard = _guarding(checked | {s.loss for s in suspects if s.loss is not None})
        self._steps.append(source.compile(fetches, updates, self._log.clock, True, guard))
        return self._steps[-1]


def _warn_if_rows_are_not_examples(rows: Rows, losses: list[Tensor]) -> None:
    """They are not if a state is carried from row to row, or another axis is called the batch."""
    batched = set(rows.batched)
    for node in ordered(losses):
        carries = node.op.kind is Kind.SCAN and node.attrs["carries"]
        if carries and rows.counts(node.attrs["length"]):
            sign = "This loop runs along the first axis of the data"
        elif node.origin.call.startswith(_SLIDING) and rows.meet_in(node):
            sign = f"This {node.origin.call} runs along the first axis of the data"
        elif node.outputs[0] in batched and _is_time_major(node.outputs[0]):
            sign = "This has its batch dim after the first axis"
        else:
            continue
        return warn(
            f"{sign}, which fit shuffles and cuts into batches.\n  {node.origin}\n"
            "If that axis is time, put the examples first, or pass batch_size=None."
        )


def _is_time_major(x: Value) -> bool:
    first, *others = (dims.symbols(dim) for dim in x.shape)
    return "batch" not in first and {"batch"} in others


def _looking(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
    """The rule for a step that moves no running statistics and reports nothing."""
    return inputs[:1] if node.op is modes.track else unwatch(node, inputs)


def _guarding(values: set[Tensor]) -> RewriteRule:
    """The rule that checks `values`.

    Whatever reads a value reads its check instead. So the check joins the kernel that computes the
    value, and costs no pass over memory.
    """

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        return [
            modes.require_finite(new)
            if cast(Tensor, old) in values and old.dtype.kind == "f"
            else new
            for old, new in zip(node.outputs, rebuild(node, inputs), strict=True)
        ]

    return rule
