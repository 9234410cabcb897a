"""One call of `fit` or `resume`.

Steps are launched in blocks and not waited for. Whatever has to agree with the weights is derived
from the count of committed steps, so the loop may be left at any point and entered again.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from nbflow.ir.errors import NbflowError, NonFiniteError, OutOfMemoryError
from nbflow.support.interrupts import uninterrupted
from nbflow.train.controls import Controls
from nbflow.train.data.sources import Batch, OnDevice
from nbflow.train.fit_plan import Course
from nbflow.train.monitoring.events import Status
from nbflow.train.monitoring.postmortem import Autopsy
from nbflow.train.monitoring.reporter import Reporter
from nbflow.train.monitoring.statistics import next_due
from nbflow.train.signals import PatientInterrupt
from nbflow.train.step_cache import Rig, Supplies

if TYPE_CHECKING:
    from nbflow.train.trainer import Trainer

_BLOCK_SECONDS = 0.05
"""How much work may be queued. An interrupt or a pause has to wait for it."""

_BURSTS = 16
"""In a block. Between two bursts the loop looks for requests; within one it only launches."""


class Loop:
    """Takes the steps that `course` still lacks."""

    def __init__(
        self, trainer: Trainer, rig: Rig, course: Course, supplies: Supplies, background: bool
    ) -> None:
        self._trainer, self._rig, self._course, self._supplies = trainer, rig, course, supplies
        self._history, self._session, self.background = trainer.history, rig.session, background
        self.controls = Controls()
        self.reporter = Reporter(trainer, course, background)
        self.error: BaseException | None = None
        self._on_step = self._hooks("on_step")
        self._block, self._block_began = 1, 0.0

    def run(self, interrupt: PatientInterrupt) -> None:
        """Train until the end, a stop, an interrupt or an error, and leave everything in order."""
        self._interrupt = interrupt
        status: Status = "failed"
        try:
            status = self._train_and_diagnose()
        except BaseException as error:
            interrupt.heed()
            self.error = error
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            self._settle()
            raise
        finally:
            try:
                self._rig.close(keep=status != "failed")
                self.reporter.end(status, self.error)
            finally:
                self.controls.finish(status, self._apply_learning_rate)

    def _train_and_diagnose(self) -> Status:
        try:
            try:
                return self._train(copy=True)
            except OutOfMemoryError:
                if not any(isinstance(source, OnDevice) for source in self._rig.sources.values()):
                    raise
                self._rig.close(keep=False)
            return self._train(copy=False)  # the step may fit once the data is off the device
        except NonFiniteError as veto:
            if hasattr(veto, "step"):  # from another trainer, in a callback
                raise
            self._settle()
            step, rig = self._trainer.step, self._rig
            rows = self._course.rows_of(step)
            feeds = rig.sources["data"].replay(rows)
            autopsy = Autopsy(rig.objective, self._session, rig.journal.clock, feeds)
            raise autopsy.error(step, rows, veto) from None

    def _train(self, copy: bool) -> Status:
        course, supplies = self._course, self._supplies
        self._training = self._rig.open(supplies, course.batch_size, copy)
        self._source = self._rig.sources["data"]
        self.reporter.pass_length = self._source.length
        watched = supplies.validation is not None or self._hooks("on_epoch")
        regular, single = course.rows or supplies.data is None, self._source.length == 1
        course.runs_on = bool(regular and not watched and (single or not self._on_step))
        course.step_is_epoch = course.runs_on and single
        self._trainer.collect()  # a pass may have been taken, and then cut off before its record
        self._tell_of_epoch()
        while not course.is_run(self._history) and self._may_go_on():
            if course.runs_on:
                self._run_on()
            else:
                self._run_pass()
            self._tell_of_epoch()
        finished = course.is_run(self._history)
        for on_end in self._hooks("on_end"):
            on_end(self._trainer)
        course.ended = finished
        return "finished" if finished else "stopped"

    def _run_pass(self) -> None:
        course, history, source = self._course, self._history, self._source
        began, left = self._trainer.step, course.steps_left(history)
        with closing(source.batches(course.order(), began - course.pass_start)) as batches:
            undisturbed = self._launch(batches, began + left)
        if undisturbed:
            step = self._trainer.step
            ran_out = step - began < left or step - course.pass_start == source.length
            self._end_epoch(ran_out)

    def _run_on(self) -> None:
        """Nothing looks at the end of an epoch, so a GPU need not idle there."""
        course, began = self._course, self._trainer.step
        left = course.steps_to_go(self._history, course.pass_length or 1)
        with closing(self._passes(began - course.pass_start)) as batches:
            undisturbed = self._launch(batches, began + left)
        if undisturbed and self._trainer.step > course.pass_start:
            self._end_epoch(whole=False)

    def _passes(self, first: int) -> Generator[Batch, None, None]:
        """The batches of this pass from the one numbered `first`, and of all passes after it."""
        course = self._course
        for passes in itertools.count(course.passes):
            with closing(self._source.batches(course.order_of(passes), first)) as batches:
                for batch in batches:
                    yield batch._replace(steps=math.inf) if course.step_is_epoch else batch
            first = 0

    def _launch(self, batches: Iterator[Batch], end: float) -> bool:
        """Run the steps of the batches, up to `end`. False means that it left off sooner."""
        controls, interrupt, on_step = self.controls, self._interrupt, self._on_step
        step, self._due = self._trainer.step, next_due(self._history.statistics)
        block_end, self._block_began = step + self._block, time.perf_counter()
        faults, lifted = self._session.faults, self._session.faults.lifted
        while step < end and (batch := next(batches, None)):
            if faults.lifted != lifted and not self._all_committed(step):
                return False  # or this batch would take the place of the one that failed
            batch_end = min(step + batch.steps, end)
            while step < batch_end:
                burst = 1 if on_step else max(1, self._block // _BURSTS)
                step = self._burst(batch, step, int(min(step + burst, block_end, batch_end)))
                self._course.shuffle_for(step)  # now, while a GPU still has steps to work on
                if step >= block_end or on_step or controls.pending or interrupt.arrived:
                    self._end_block(full=step >= block_end)
                    if not self._all_committed(step):
                        return False
                    for hook in on_step:
                        hook(self._trainer)
                    if not self._may_go_on():
                        return False
                    block_end = step + self._block
        if step != self._trainer.step:
            self._end_block(full=False)
        return self._all_committed(step)

    def _all_committed(self, step: int) -> bool:
        """They are not if one was vetoed, and another thread has taken its error."""
        if step != self._trainer.step:
            self._trainer.collect()
        return step == self._trainer.step

    def _burst(self, batch: Batch, step: int, end: int) -> int:
        """Launch the steps up to `end` or up to the next measurement, and return how far it got."""
        statistics, journal = self._history.statistics, self._rig.journal
        if step >= self._due and batch.size >= self._source.usual_size:
            measured = self._training.measure(step, batch.feeds)
            statistics += [measured] if measured else []
            self._due = next_due(statistics)
        if step < self._due < end:
            end = self._due
        for number in range(step, end):
            journal.batch_sizes[number % journal.ring] = batch.size
        self._training.step.repeat(batch.feeds, end - step)
        return end

    def _end_block(self, full: bool) -> None:
        # A frame that is drawn while a GPU works is free, and lacks only a block of quick steps.
        draw_first = self._block >= _BURSTS and self._session.backend == "gpu"
        if draw_first:
            self.reporter.tick()
        self._trainer.collect()
        took = time.perf_counter() - self._block_began
        if full or took > _BLOCK_SECONDS:
            fitting = int(self._block * _BLOCK_SECONDS / max(took, 1e-9))
            self._block = max(1, min(fitting, 4 * self._block, self._rig.journal.ring))
        if not draw_first:
            self.reporter.tick()
        self._block_began = time.perf_counter()

    def _end_epoch(self, whole: bool) -> None:
        rig, scores = self._rig, {}
        if validation := rig.sources.get("validation"):
            logged = list(rig.objective.logged.values())
            values = rig.infer(logged, validation, self._trainer.step)
            scores = rig.scores(values, self._supplies.validation)
        with self._session.lock, uninterrupted():
            if whole:
                self.reporter.pass_length = self._trainer.step - self._course.pass_start
            self._course.end_epoch(self._history, scores, whole)

    def _tell_of_epoch(self) -> None:
        course, hooks = self._course, self._hooks("on_epoch")
        while course.told is not None and course.told < len(hooks):
            hooks[course.told](self._trainer)
            course.told += 1
        course.told = None

    def _may_go_on(self) -> bool:
        """Act on what has been asked for since the last step."""
        controls = self.controls
        if self._interrupt.arrived:
            raise KeyboardInterrupt
        if controls.pausing and not controls.stopping:
            with self.reporter.paused():
                controls.change(status="paused")
                controls.wait_for(lambda: controls.stopping or not controls.pausing)
                controls.change(status="running")
        if controls.pending:
            self._apply_learning_rate()
        return not controls.stopping

    def _apply_learning_rate(self) -> None:
        if (rate := self.controls.take_learning_rate()) is not None:
            self._session.assign(self._trainer.optimizer.lr, rate)

    def _settle(self) -> None:
        """Record the steps that were committed before the loop was left, and nothing beyond."""
        with suppress(NbflowError):  # a step in flight failed too; it will again after `resume`
            self._session.synchronize()
        if not self._session.closed:
            self._trainer.collect()
        statistics = self._history.statistics
        if statistics and statistics[-1].step >= self._trainer.step:
            statistics.pop()

    def _hooks(self, name: str) -> list[Any]:
        return [getattr(c, name) for c in self._supplies.callbacks if hasattr(c, name)]
