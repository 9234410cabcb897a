"""The training loop: it runs one call of `fit` or `resume`.

Steps are launched in blocks and not waited for. Whatever has to agree with the weights is derived
from the count of committed steps, so the loop may be left at any point and entered again.
"""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import closing, nullcontext, suppress
from typing import Any

from nbflow.ir.errors import NbflowError, NonFiniteError, OutOfMemoryError
from nbflow.support.interrupts import stopping_when, uninterrupted
from nbflow.train.control.controls import Controls
from nbflow.train.control.rates import Rates
from nbflow.train.control.signals import PatientInterrupt
from nbflow.train.data.forms import Batches
from nbflow.train.data.sources import Batch, OnDevice
from nbflow.train.fit_plan import Position
from nbflow.train.monitoring.events import Status, chosen_watcher
from nbflow.train.monitoring.postmortem import Postmortem
from nbflow.train.monitoring.reporter import Reporter
from nbflow.train.monitoring.statistics import next_due
from nbflow.train.monitoring.text_bar import TextBar
from nbflow.train.stepping.step_cache import FitInputs, StepCache

_BLOCK_SECONDS = 0.05
"""How much work may be queued. An interrupt or a pause has to wait for it."""

_BURSTS = 16
"""In that time. Between two bursts the loop looks for requests; within one it only launches."""

_SLOW_BATCH_SECONDS = 1e-3
"""If an iterable takes this long, it pays to hand the step to another thread meanwhile."""


class Loop:
    """Takes the steps that a fit still lacks. `trainer` is for the callbacks and the display."""

    def __init__(
        self,
        cache: StepCache,
        at: Position,
        inputs: FitInputs,
        controls: Controls,
        rates: Rates,
        trainer: Any,
    ) -> None:
        self._cache, self._position, self._inputs = cache, at, inputs
        self._controls, self._rates, self._trainer = controls, rates, trainer
        watcher = chosen_watcher(trainer.quiet) or TextBar
        self.reporter = Reporter(watcher(trainer), at, controls.background, rates)
        self._taken: deque[tuple[int, Batch]] = deque(maxlen=2)
        """The last batches of an iterable, each with the number of its step."""
        self._history, self._session = at.history, cache.session
        self._on_step = self._hooks("on_step")
        self._affordable, self._block_began, self._detached = 1, 0.0, False

    @property
    def _block(self) -> int:
        """As many steps as the loop can afford to queue, if the step log holds them."""
        return min(self._affordable, self._cache.log.ring)

    def run(self, interrupt: PatientInterrupt) -> None:
        """Train until the end, a stop, an interrupt or an error, and leave everything in order."""
        self._interrupt = interrupt
        status: Status = "failed"
        failure = None
        with self.reporter.watcher.capturing() if self._controls.background else nullcontext():
            try:
                status = self._train_and_diagnose()
            except BaseException as error:
                interrupt.heed()
                failure = error
                status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                self._settle()
                if status == "interrupted":
                    self._call("on_interrupt")
                raise
            finally:
                self._close(status, failure)

    def _close(self, status: Status, failure: BaseException | None) -> None:
        try:
            self._put_back()
            self._cache.close(keep=status != "failed")
            if not self._session.closed:
                self._look()
            self.reporter.end(status, failure)
        finally:
            self._controls.finish(status, failure)
            self._rates.flush()  # one that was asked for at the last moment

    def _train_and_diagnose(self) -> Status:
        try:
            self._call("on_start")
            try:
                return self._train(copy=True)
            except OutOfMemoryError:
                if not any(isinstance(source, OnDevice) for source in self._cache.sources.values()):
                    raise
                self._cache.close(keep=False)
            self._collect()
            return self._train(copy=False)  # the step may fit once the data is off the device
        except NonFiniteError as abort:
            if hasattr(abort, "step") or not self._cache.sources:  # from elsewhere, in a callback
                raise
            self._settle()
            cache, (suspects, feeds, part) = self._cache, self._training.suspects()
            rows = self._position.next_rows()
            rows = rows if isinstance(rows, slice) else rows[part]
            feeds = self._source.replay(rows, feeds)
            postmortem = Postmortem(
                cache.objective, suspects, self._session, cache.log.clock, feeds
            )
            raise postmortem.error(self._position.step, rows, abort) from None

    def _train(self, copy: bool) -> Status:
        position, inputs = self._position, self._inputs
        self._cache.open(inputs, position, copy)
        self._source, self._training = self._cache.sources["data"], self._cache.training()
        self.reporter.pass_length, self._affordable = self._source.length, self._source.block
        hooked = self._hooks("on_epoch") or self._hooks("before_epoch")
        watched = inputs.validation is not None or hooked or self._training.tally
        regular, single = position.plan.rows or inputs.data is None, self._source.length == 1
        position.runs_on = bool(regular and not watched and (single or not self._on_step))
        if position.runs_on and position.step > position.pass_start:
            self._collect()  # a pass may have been taken, and then cut off before its record
        self._tell_of_epoch()
        while not position.is_complete and self._may_go_on():
            if position.is_complete:  # its total was lowered during a pause
                break
            self._prepare()
            if position.runs_on:
                self._run_on()
            else:
                self._run_pass()
            self._tell_of_epoch()
        finished = position.is_complete
        self._call("on_end")
        position.ended = finished
        return "finished" if finished else "stopped"

    def _prepare(self) -> None:
        """Get ready to launch from the last committed step, with the settings as they are now."""
        position = self._position
        self._put_back()
        if position.step == position.epoch_start:
            self._call("before_epoch")
        self._plan, self._training = position.plan, self._cache.training()
        if position.step == position.epoch_start:
            self._training.tally.load({})

    def _run_pass(self) -> None:
        position, source = self._position, self._source
        began, left = self._position.step, position.steps_left()
        order = position.plan.order_of(position.passes)
        with closing(source.batches(order, began - position.pass_start)) as batches:
            undisturbed = self._launch(batches, began + left)
        if undisturbed:
            step = self._position.step
            ran_out = step - began < left or step - position.pass_start == source.length
            self._end_epoch(ran_out)

    def _run_on(self) -> None:
        """Run pass after pass. Nothing looks at an epoch's end, so a GPU need not idle there."""
        position, began = self._position, self._position.step
        left = position.steps_to_go(position.plan.pass_length or 1)
        with closing(self._passes(began - position.pass_start)) as batches:
            undisturbed = self._launch(batches, began + left)
        if undisturbed and self._position.step > position.pass_start:
            self._end_epoch(whole=False)

    def _passes(self, first: int) -> Generator[Batch, None, None]:
        """The batches of this pass from the one numbered `first`, and of all passes after it."""
        position = self._position
        for passes in itertools.count(position.passes):
            with closing(self._source.batches(position.plan.order_of(passes), first)) as batches:
                for batch in batches:
                    yield batch._replace(steps=math.inf) if position.step_is_epoch else batch
            first = 0

    def _launch(self, batches: Iterator[Batch], end: float) -> bool:
        """Run the steps of the batches, up to `end`. False means that it left off sooner."""
        controls, interrupt, on_step = self._controls, self._interrupt, self._on_step
        step, self._due = self._position.step, next_due(self._history.statistics)
        block_end, self._block_began = step + self._block, time.perf_counter()
        faults, lifted = self._session.faults, self._session.faults.lifted
        while step < end and (batch := self._next(batches, step)):
            if faults.lifted != lifted and not self._all_committed(step):
                return False  # or this batch would take the place of the one that failed
            batch_end = min(step + batch.steps, end)
            while step < batch_end:
                # A full block is waited for only now, so that it has overlapped with `_next`.
                if step >= block_end or interrupt.arrived:
                    if not self._after_block(step, full=step >= block_end, hooks=[]):
                        return False
                    block_end = step + self._block
                burst = 1 if on_step else max(1, self._affordable // _BURSTS)
                step = self._burst(batch, step, int(min(step + burst, block_end, batch_end)))
                self._position.shuffle_for(step)  # now, while a GPU still has steps to work on
                if on_step or controls.pending or interrupt.arrived:
                    if not self._after_block(step, step >= block_end, on_step):
                        return False
                    block_end = step + self._block
        if step != self._position.step:
            self._end_block(full=step >= block_end)
        return self._all_committed(step)

    def _next(self, batches: Iterator[Batch], step: int) -> Batch | None:
        """The batch for `step`. An iterable makes it while the step before is still running."""
        if not isinstance(data := self._inputs.data, Batches):
            return next(batches, None)
        began = time.perf_counter()
        with self._interrupt.shield() if data.once else nullcontext():
            if batch := next(batches, None):
                self._taken.append((step, batch))
        self._detached = not self._on_step and time.perf_counter() - began > _SLOW_BATCH_SECONDS
        self._training.wait()
        self._session.synchronize()  # so that the step that fails is the last one launched
        return batch

    def _put_back(self) -> None:
        """Return the batches that no committed step has used. A generator cannot repeat them."""
        if unused := [batch for step, batch in self._taken if step >= self._position.step]:
            self._source.put_back(unused)
        self._taken.clear()

    def _after_block(self, step: int, full: bool, hooks: list[Callable[[], None]]) -> bool:
        """Record the steps up to `step` and act on requests. False means to leave off launching."""
        self._end_block(full)
        if not self._all_committed(step):
            return False
        for hook in hooks:
            hook()
        changed = bool(hooks) and self._cache.training() is not self._training
        return self._may_go_on() and self._position.plan is self._plan and not changed

    def _all_committed(self, step: int) -> bool:
        """Whether `step` steps stand. Another thread may have taken an aborted one's error."""
        if step != self._position.step:
            self._collect()
        return step == self._position.step

    def _burst(self, batch: Batch, step: int, end: int) -> int:
        """Launch the steps up to `end` or up to the next measurement, and return how far it got."""
        statistics = self._history.statistics
        if step >= self._due and batch.size >= self._source.usual_size:
            measured = self._training.measure(step, batch)
            statistics += [measured] if measured else []
            self._due = next_due(statistics)
        if step < self._due < end:
            end = self._due
        self._cache.log.expect(range(step, end), batch.size)
        try:
            with stopping_when(self._controls.is_stopping):
                self._training.launch(batch, end - step, self._detached)
        except CancelledError:  # Stop has ended a long step, which the count of commits will show
            if not self._controls.is_stopping():
                raise
        return end

    def _end_block(self, full: bool) -> None:
        # A frame that is drawn while a GPU works is free, and lacks only a block of quick steps.
        draw_first = self._block >= _BURSTS and self._session.backend == "gpu"
        if draw_first:
            self.reporter.tick()
        self._training.wait()
        self._collect()
        self.reporter.read_rates()
        took = time.perf_counter() - self._block_began
        if full or took > _BLOCK_SECONDS:
            fitting = int(self._block * _BLOCK_SECONDS / max(took, 1e-9))
            self._source.block = self._affordable = max(1, min(fitting, 4 * self._affordable))
        if not draw_first:
            self.reporter.tick()
        self._block_began = time.perf_counter()

    def _end_epoch(self, whole: bool) -> None:
        cache, scores = self._cache, {}
        if validation := cache.sources.get("validation"):
            logged = list(cache.objective.logged.values())
            values = cache.infer(logged, validation, self._position.step)
            scores = cache.scores(values, self._inputs.validation)
        rows = sum(self._history.batch_sizes[self._position.epoch_start :])
        exact = self._training.tally.scores(rows, self._source.whole)
        with self._session.lock, uninterrupted():
            if whole:
                self.reporter.pass_length = self._position.step - self._position.pass_start
            self._position.end_epoch(scores, exact, whole)

    def _tell_of_epoch(self) -> None:
        position, hooks = self._position, self._hooks("on_epoch")
        while position.told is not None and position.told < len(hooks):
            hooks[position.told]()
            position.told += 1
        position.told = None

    def _may_go_on(self) -> bool:
        """Act on what has been asked for since the last step."""
        if self._interrupt.arrived:
            raise KeyboardInterrupt
        return self._controls.obey(self.reporter.paused, self._look)

    def _look(self) -> None:
        self._rates.flush()
        self.reporter.read_rates(force=True)

    def _collect(self) -> None:
        self._cache.log.copy_to(self._position, self._session)

    def _settle(self) -> None:
        """Record the steps that were committed before the loop was left, and nothing beyond."""
        if hasattr(self, "_training"):
            self._training.abandon()
        with suppress(NbflowError):  # a step in flight failed too; it will again after `resume`
            self._session.synchronize()
        if not self._session.closed:
            self._collect()
        statistics = self._history.statistics
        if statistics and statistics[-1].step >= self._position.step:
            statistics.pop()

    def _call(self, name: str) -> None:
        for hook in self._hooks(name):
            hook()

    def _hooks(self, name: str) -> list[Callable[[], None]]:
        methods = (getattr(c, name) for c in self._inputs.callbacks if hasattr(c, name))
        return [functools.partial(method, self._trainer) for method in methods]
