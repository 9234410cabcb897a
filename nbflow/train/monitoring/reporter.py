"""Keeping the time of a fit, and telling its watcher."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nbflow.ir.messages import counted
from nbflow.train.fit_plan import Course
from nbflow.train.monitoring.events import Progress, Status, new_watcher

if TYPE_CHECKING:
    from nbflow.train.trainer import Trainer

_UPDATE_SECONDS = 0.04


class Reporter:
    """The only caller of a `Watcher`."""

    def __init__(self, trainer: Trainer, course: Course, background: bool) -> None:
        self._trainer, self._course, self._background = trainer, course, background
        self._watcher = new_watcher(trainer)
        self._began = self._updated = time.perf_counter()
        self._first_tick: tuple[int, float] | None = None
        """The step and the time once compiling was over, from which the speed is taken."""
        self.pass_length = course.pass_length

    def start(self, resumed: bool) -> None:
        """Open the display, and say so if this is not the first training."""
        self._watcher.start(self._progress("running"))
        step, epochs = self._trainer.step, len(self._trainer.history.epoch_ends)
        if resumed:
            self._watcher.note(f"Resuming at step {step}.")
        elif step:
            self._watcher.note(
                f"Continuing from step {step}, after {counted(epochs, 'epoch')}. To start afresh, "
                "build the model and the trainer again."
            )

    def tick(self) -> None:
        """Some steps have been recorded."""
        now = time.perf_counter()
        self._first_tick = self._first_tick or (self._trainer.step, now - self._began)
        if now - self._updated >= _UPDATE_SECONDS:
            self._watcher.update(self._progress("running"))
            if self._background:
                time.sleep(5e-4)  # locks are not fair: let a cell that waits for the session in
            self._updated = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The time in this block does not count."""
        self._watcher.update(self._progress("paused"))
        began = time.perf_counter()
        yield
        self._began += time.perf_counter() - began
        self._watcher.update(self._progress("running"))

    def end(self, status: Status, error: BaseException | None) -> None:
        """Close the display."""
        step = self._trainer.step
        if status in ("interrupted", "stopped"):
            self._watcher.note(
                f"{status.capitalize()} at step {step}. Nothing is lost: resume() carries on."
            )
        elif self._course.cut_short:
            self._watcher.note(f"Stopped early, at step {step}.")
        self._watcher.end(self._progress(status)._replace(error=error))

    def _progress(self, status: Status) -> Progress:
        course, history, length = self._course, self._trainer.history, self.pass_length
        now, elapsed = self._trainer.step, time.perf_counter() - self._began
        step, epoch = now - course.first_step, len(history.epoch_ends) - course.first_epoch
        left = course.steps_to_go(history, length) if length else course.steps_left(history)
        steps = None if left == math.inf else step + max(0, int(left))
        eta = None
        if steps is not None and self._first_tick and now > self._first_tick[0]:
            eta = (steps - step) * (elapsed - self._first_tick[1]) / (now - self._first_tick[0])
        return Progress(status, step, steps, epoch, course.epochs, elapsed, eta, self._background)
