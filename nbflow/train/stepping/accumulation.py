"""A training step over several batches, whose gradients are added up.

The step is what one batch of all their rows would give. Each run goes through the batches twice:
once to count them (rows, tokens, or whatever else the loss divides by), and once for the gradients.
Until its last program, the step writes only to scratch variables. So it too is taken whole or not
at all, and a checkpoint needs to know nothing of it.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import numpy as np

from nbflow import ops
from nbflow.ir import origin
from nbflow.ir.traversal import ordered
from nbflow.ir.types import INT64, Array
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.optim.optimizer import Updates
from nbflow.runtime.step import Step
from nbflow.support.interrupts import raise_if_stopped, stopping_when, uninterrupted
from nbflow.train.data.forms import Columns
from nbflow.train.data.sources import Batch, Source
from nbflow.train.monitoring.postmortem import Suspect
from nbflow.train.monitoring.probe import Probe
from nbflow.train.monitoring.watching import unwatch
from nbflow.train.objective import placeholders
from nbflow.train.stepping import runs as graphs
from nbflow.train.stepping.runs import Run
from nbflow.train.stepping.step_log import BATCH_TICKS, RUN_TICKS
from nbflow.train.stepping.totals import Rows, Total
from nbflow.train.stepping.training import Training
from nbflow.transforms.gradients import gradients_or_none


class _Program(NamedTuple):
    step: Step
    suspect: Suspect
    for_each_batch: bool


class Accumulating(Training):
    """Takes each step on the `parts` of a batch, one after the other."""

    def launch(self, batch: Batch, steps: int, detached: bool) -> None:
        self._abandoned = False
        if not detached:
            for _ in range(steps):
                self._take(batch)
            return
        holding, helper = threading.Event(), ThreadPoolExecutor(1, "nbflow-step")

        def take() -> None:
            with self._session.lock:  # so an iterable that reads the weights sees this step's
                holding.set()
                with stopping_when(lambda: self._abandoned):
                    self._take(batch)

        self._job = helper.submit(take)
        helper.shutdown(wait=False)
        holding.wait()

    def abandon(self) -> None:
        self._abandoned = True
        super().abandon()

    def _take(self, batch: Batch) -> None:
        gathered = []
        for program in self._programs[:-1]:
            for number in range(len(batch.parts)) if program.for_each_batch else [-1]:
                raise_if_stopped()
                gathered.append(self._call(program, batch.parts, number))
        self._call(self._programs[-1], batch.parts, -1, gathered)

    def suspects(self) -> tuple[list[Suspect], Columns, slice]:
        return self._last

    def _call(
        self, program: _Program, parts: Sequence[Batch], number: int, gathered: Sequence[Any] = ()
    ) -> dict[str, Array]:
        """Run a program on one part, and wait, so that an abort is known to be its own."""
        part, start = parts[number], sum(part.size for part in parts[:number])
        feeds = part.feeds if program.for_each_batch else {x: part.feeds[x] for x in self._whole}
        feeds = feeds | {self._number: np.array(max(number, 0), INT64)}
        self._last = [program.suspect], feeds, slice(start, start + part.size)
        with self._session.lock, uninterrupted() if any(gathered) else nullcontext():
            fetched: dict[str, Array] = program.step(feeds)
            self._session.synchronize()
            for each in gathered:
                self.tally.add(each)
        return fetched

    def _build(self, runs: list[Run], after: Updates, source: Source) -> Probe:
        self._number = ops.placeholder((), INT64, name="part")
        self._fed = fed = [*self._fed, self._number]
        probe = self._probe_of(runs, *self._optimised(runs))
        once = {  # the updates that read no batch are made once a step
            v: runs[0].updates.pop(v)
            for v, x in self._objective.updates.items()
            if v in runs[0].updates and not self._reads_batch(x)
        }
        self._scratch: dict[Variable, Variable] = {}
        self._programs: list[_Program] = []
        self._sums: dict[Variable, Variable] = {}
        logged: dict[str, Tensor] = {}
        for number, run in enumerate(runs):
            ticks = self._number * BATCH_TICKS + number * RUN_TICKS
            updates, results = self._gradient_programs(run, ticks, source)
            if not number:
                updates |= graphs.on_state(once, fed, {})
            if number < len(runs) - 1:
                logged |= (kept := {name: _like(x) for name, x in results.items()})
                writes = {self._in_scratch(v): x for v, x in updates.items()}
                extra = {kept[name]: x for name, x in results.items()}
                self._add(source, Suspect(run.phase, None, writes), extra)
        state = dict(self._scratch) | updates
        state |= graphs.following(after, fed, state)
        line = self._log.updates([(logged | results)[name] for name in self._objective.logged])
        self._add(source, Suspect(run.phase, results[run.phase.name], state), line)
        if self._scratch:
            copies: Updates = {copy: variable for variable, copy in self._scratch.items()}
            self._add(source, Suspect(run.phase, None, {}), copies)
            self._programs.insert(0, self._programs.pop())
        return probe

    def _gradient_programs(
        self, run: Run, ticks: Tensor, source: Source
    ) -> tuple[Updates, dict[str, Tensor]]:
        """Add the two passes of a run. Returns the optimiser's updates, and the values to log."""
        fed, phase, first = self._fed, run.phase, ops.equal(self._number, 0)
        loss = run.loss if not run.loss.ndim else ops.sum(run.loss)
        values = [loss, *run.logged.values()]
        rows = Rows(values, self._batched, self._whole, source.iterated, ragged=True)
        counts = Total(loss, rows.parts(loss, gather=False), rows, first)
        totals = {
            name: Total(x, rows.parts(x, False), rows, first) for name, x in run.logged.items()
        }
        share = _share_of_loss(counts)
        needed = {node.outputs[0] for node in ordered([share], set(fed))}
        counting = {v: x for v, x in counts.updates.items() if v in needed}
        counting = graphs.rewritten(counting, fed, unwatch)
        adding = {v: x for total in totals.values() for v, x in total.updates.items()}
        run, adding = self._spread((run._replace(loss=share, logged={}), adding))
        run = graphs.with_statistics(run, fed)
        summing = {}
        for variable, gradient in self._objective.gradients(phase, run.loss).items():
            with origin.within(role="update", device=variable.node.origin.device):
                if variable not in self._sums:
                    self._sums[variable] = _like(variable)
                summing[variable] = ops.where(first, gradient, self._sums[variable] + gradient)
        updates = phase.optimizer.apply({v: self._sums[v] for v in summing})
        writes = {self._in_scratch(v): x for v, x in run.updates.items()}
        writes |= {self._sums[v]: x for v, x in summing.items()}
        adding[_like(run.loss)] = run.loss  # only what is written is checked
        counting, writes, adding, run = graphs.on_state(
            (counting, writes, adding, run), fed, self._scratch, ticks
        )
        if counting:
            self._add(source, Suspect(phase, None, {}), counting, for_each_batch=True)
        self._add(source, Suspect(phase, run.loss, writes), adding, run.gathered, True)
        results = {name: total.result for name, total in totals.items()}
        return graphs.on_state((updates, results), fed, self._scratch)

    def _add(
        self,
        source: Source,
        suspect: Suspect,
        unchecked: Updates,
        fetches: dict[str, Tensor] | None = None,
        for_each_batch: bool = False,
    ) -> None:
        clock = self._log.clock
        updates = {clock: cast(Tensor, clock)} | suspect.updates | unchecked
        step = self._compile(source, fetches or {}, updates, [suspect])
        self._programs.append(_Program(step, suspect, for_each_batch))

    def _in_scratch(self, variable: Variable) -> Variable:
        if variable not in self._scratch:
            self._scratch[variable] = _like(variable)
            if variable in self.tally.owned:
                self.tally.owned.add(self._scratch[variable])
        return self._scratch[variable]

    def _reads_batch(self, x: Tensor) -> bool:
        return any(y not in self._whole for y in placeholders([x], self._whole))


def _share_of_loss(total: Total) -> Tensor:
    """A scalar whose gradients, added over the batches, are those of the loss over all of them.

    By the chain rule it is each part, times the slope of the loss for that part at the totals.
    """
    parts = [cast(Tensor, x) for x in total.totals if x.dtype.kind == "f"]
    slopes = gradients_or_none(total.result, [total.totals[x] for x in parts])
    terms = [
        ops.sum(ops.stop_gradient(slope * ops.cast(total.shares.get(x, 1), x.dtype)) * x)
        for x, slope in zip(parts, slopes, strict=True)
        if slope is not None
    ]
    if total.runs_the_model():  # weights in the head have a gradient of their own, once
        terms.append(ops.where(total.first, total.result, 0))
    return sum(terms[1:], terms[0])


def _like(x: Tensor) -> Variable:
    with origin.within(device=x.node.origin.device):
        copy = ops.variable(np.zeros(x.sizes, x.dtype), x.dtype, trainable=False)
    copy.label = x.label
    return copy
