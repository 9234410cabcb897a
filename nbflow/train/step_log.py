"""The step log: the count of committed steps and their losses, in a ring on the device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbflow import ops
from nbflow.ir.types import FLOAT64, INT64
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.session import Session
from nbflow.support.interrupts import uninterrupted
from nbflow.train.fit_plan import Position

RING = 256
"""The most steps that may be launched before the log is read. A power of two."""

GPU_RING = 2048
"""A GPU idles while the log is read. A CPU would notice that each step copies all of it."""


class StepLog:
    """A line for each step, written in the same commit as the weights so that the two agree."""

    def __init__(self, columns: int, ring: int = RING) -> None:
        self.ring = ring
        self.clock = ops.variable(0, INT64, "step", trainable=False)
        """How many steps have been committed. Random draws hash it."""
        self._lines = ops.variable(np.zeros((columns, ring)), FLOAT64, "step_log", trainable=False)
        self._sizes = np.zeros(ring, INT64)

    def expect(self, steps: range, batch_size: int) -> None:
        """Note the batch size of steps that are about to be launched."""
        for number in steps:
            self._sizes[number % self.ring] = batch_size

    def updates(self, values: Sequence[Tensor]) -> dict[Variable, Tensor]:
        """The updates that make a step count itself and log `values`."""
        # Everything has the shape of the ring from the start, which makes this one kernel.
        lines: Tensor = self._lines
        column = ops.broadcast_to(ops.arange(len(values)).reshape(-1, 1), lines.shape)
        place = ops.broadcast_to(ops.arange(self.ring), lines.shape)
        here = ops.equal((place - self.clock) & (self.ring - 1), 0)
        for number, value in enumerate(values):
            wide = ops.cast(ops.broadcast_to(value, lines.shape), FLOAT64)
            lines = ops.where(here & ops.equal(column, number), wide, lines)
        return {self.clock: self.clock + 1, self._lines: lines}

    def copy_to(self, position: Position, session: Session) -> None:
        """Wait for the steps in flight, and record the steps and epochs that the history lacks."""
        with session.lock:
            count, lines = session.read([self.clock, self._lines])
            places = np.arange(position.step, int(count)) % self.ring
            with uninterrupted():
                position.history.add_steps(lines[:, places].T, self._sizes[places].tolist())
                position.catch_up()
