"""The step log: the count of committed steps and their losses, in a ring on the device."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from nbflow import ops
from nbflow.ir.graph import Node
from nbflow.ir.types import FLOAT64, INT64
from nbflow.ops.core import modes
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.session import Session
from nbflow.support.interrupts import uninterrupted
from nbflow.train.fit_plan import Position

RING = 256
"""The most steps that may be launched before the log is read. A power of two."""

GPU_RING = 2048
"""A GPU idles while the log is read. A CPU would notice that each step copies all of it."""

EVALUATION_TICKS, BATCH_TICKS, RUN_TICKS, _TRAINER_TICKS = 1 << 31, 1 << 32, 1 << 40, 1 << 48
"""Added to the step count, these keep the random draws apart: of validation, of the batches of an
accumulated step, of the runs of a step, and of trainers that follow each other on one graph."""

_streams: WeakKeyDictionary[Session, WeakKeyDictionary[Node, int]] = WeakKeyDictionary()
"""For each random draw, the first stream that no trainer has used in a session."""


class StepLog:
    """A line for each step, written in the same commit as the weights so that the two agree."""

    def __init__(self, columns: int, ring: int = RING) -> None:
        self.ring = ring
        self.clock = ops.variable(0, INT64, "step", trainable=False)
        """`ticks` of the number of committed steps. Random draws hash it."""
        self.stream = 0
        self._lines = ops.variable(np.zeros((columns, ring)), FLOAT64, "step_log", trainable=False)
        self._sizes = np.zeros(ring, INT64)

    def ticks(self, step: int) -> int:
        """What the clock shows after so many steps."""
        return self.stream * _TRAINER_TICKS + step

    def claim_stream(self, session: Session, nodes: Sequence[Node], stream: int | None) -> None:
        """Use this `stream` of random numbers, or else one that is new to `nodes`."""
        unused = _streams.setdefault(session, WeakKeyDictionary())
        draws = [node for node in nodes if node.op is modes.tick]
        free = max((unused.get(node, 0) for node in draws), default=0)
        self.stream = free % (1 << 14) if stream is None else stream
        unused.update(dict.fromkeys(draws, max(free, self.stream + 1)))

    def expect(self, steps: range, batch_size: int) -> None:
        """Note the batch size of steps that are about to be launched."""
        first = steps.start % self.ring
        end = first + len(steps)
        self._sizes[first:end] = self._sizes[: max(0, end - self.ring)] = batch_size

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
            places = np.arange(position.step, int(count) - self.ticks(0)) % self.ring
            with uninterrupted():
                position.history.add_steps(lines[:, places].T, self._sizes[places].tolist())
                position.catch_up()
