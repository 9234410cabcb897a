"""Timing a fit, and sending its progress to its display."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from nbflow.ir.messages import counted
from nbflow.train.control.rates import Rates
from nbflow.train.fit_plan import Position
from nbflow.train.monitoring.events import Progress, Status, Watcher

_UPDATE_SECONDS = 0.04
_RATE_SECONDS = 0.25


class Reporter:
    """Tells a `Watcher` how the fit stands."""

    def __init__(
        self, watcher: Watcher, position: Position, background: bool, rates: Rates
    ) -> None:
        self.watcher, self._position, self._background = watcher, position, background
        self._rates, self._rates_read = rates, -math.inf
        self._shown_rates: tuple[float | None, float | None] = None, None
        self._began = self._updated = time.perf_counter()
        self._first_tick: tuple[int, float] | None = None
        """The step and the time once compiling was over, from which the speed is taken."""
        self.pass_length = position.plan.pass_length

    def start(self, resumed: bool) -> None:
        """Open the display, and say so if this is not the first training."""
        self.read_rates(force=True)
        self.watcher.start(self._progress("running"))
        step, epochs = self._position.step, len(self._position.history.epoch_ends)
        if resumed:
            self.watcher.note(f"Resuming at step {step}.")
        elif step:
            self.watcher.note(
                f"Continuing from step {step}, after {counted(epochs, 'epoch')}. To start afresh, "
                "build the model and the trainer again."
            )

    def read_rates(self, force: bool = False) -> None:
        """Look at the learning rate now and then. That waits for the steps in flight."""
        if force or time.perf_counter() - self._rates_read >= _RATE_SECONDS:
            self._shown_rates, self._rates_read = self._rates.in_use(), time.perf_counter()

    def tick(self) -> None:
        """Some steps have been recorded."""
        now = time.perf_counter()
        self._first_tick = self._first_tick or (self._position.step, now - self._began)
        if now - self._updated >= _UPDATE_SECONDS:
            self.watcher.update(self._progress("running"))
            if self._background:
                time.sleep(5e-4)  # locks are not fair: let a cell that waits for the session in
            self._updated = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The time in this block does not count."""
        self.watcher.update(self._progress("paused"))
        began = time.perf_counter()
        yield
        self._began += time.perf_counter() - began
        self.read_rates(force=True)
        self.watcher.update(self._progress("running"))

    def end(self, status: Status, error: BaseException | None) -> None:
        """Close the display."""
        step = self._position.step
        if status in ("interrupted", "stopped"):
            self.watcher.note(
                f"{status.capitalize()} at step {step}. Nothing is lost: resume() carries on."
            )
        elif self._position.cut_short:
            self.watcher.note(f"Stopped early, at step {step}.")
        if (best := self._position.history.restored_epoch) is not None:
            self.watcher.note(f"The weights are those of the best epoch, number {best + 1}.")
        self.watcher.end(self._progress(status)._replace(error=error))

    def _progress(self, status: Status) -> Progress:
        at, length = self._position, self.pass_length
        now, elapsed = self._position.step, time.perf_counter() - self._began
        step, epoch = now - at.first_step, len(at.history.epoch_ends) - at.first_epoch
        left = at.steps_to_go(length) if length else at.steps_left()
        steps = None if left == math.inf else step + max(0, int(left))
        eta = None
        if steps is not None and self._first_tick and now > self._first_tick[0]:
            eta = (steps - step) * (elapsed - self._first_tick[1]) / (now - self._first_tick[0])
        place = step, steps, epoch, at.plan.epochs, elapsed, eta
        return Progress(status, *place, self._background, None, *self._shown_rates)
