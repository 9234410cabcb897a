"""The count of committed steps, and their losses, kept where the steps run."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbflow import ops
from nbflow.ir.types import FLOAT64, INT64
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.session import Session
from nbflow.support.interrupts import uninterrupted
from nbflow.train.monitoring.history import History

RING = 256
"""The most steps that may be launched before the journal is read. A power of two."""

GPU_RING = 2048
"""A GPU idles while the journal is read. A CPU would notice that each step copies all of it."""


class Journal:
    """A step writes its line in the same commit as the weights, so the two cannot disagree."""

    def __init__(self, columns: int, ring: int = RING) -> None:
        self.ring = ring
        self.clock = ops.variable(0, INT64, "step", trainable=False)
        """How many steps have been committed. Random draws hash it."""
        self._lines = ops.variable(np.zeros((columns, ring)), FLOAT64, "journal", trainable=False)
        self.batch_sizes = np.zeros(ring, INT64)
        """The host's own column. It is filled in before a step is launched."""

    def updates(self, values: Sequence[Tensor]) -> dict[Variable, Tensor]:
        """What makes a step count itself and log `values`."""
        # Everything has the shape of the ring from the start, which makes this one kernel.
        lines: Tensor = self._lines
        column = ops.broadcast_to(ops.arange(len(values)).reshape(-1, 1), lines.shape)
        place = ops.broadcast_to(ops.arange(self.ring), lines.shape)
        here = ops.equal((place - self.clock) & (self.ring - 1), 0)
        for number, value in enumerate(values):
            wide = ops.cast(ops.broadcast_to(value, lines.shape), FLOAT64)
            lines = ops.where(here & ops.equal(column, number), wide, lines)
        return {self.clock: self.clock + 1, self._lines: lines}

    def copy_to(self, history: History, session: Session) -> None:
        """Wait for the steps in flight, and add those that `history` lacks."""
        with session.lock:
            count, lines = session.read([self.clock, self._lines])
            places = np.arange(len(history.batch_sizes), int(count)) % self.ring
            if places.size:
                with uninterrupted():
                    history.add_steps(lines[:, places].T, self.batch_sizes[places].tolist())
