"""What a fit was asked for, and its place in the data. It is plain numbers, so it can be saved."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbflow.ir.errors import GraphError
from nbflow.ir.types import Array
from nbflow.train.monitoring.history import History


@dataclass
class Course:
    """The position within a pass is not here: it is the step count less `pass_start`."""

    epochs: int | None
    steps: int | None
    batch_size: int | None
    shuffle: bool
    seed: int
    rows: int | None
    """Of the arrays, or `None` for an iterable or for no data."""
    given: list[str]
    """Which of "data", "feeds" and "validation" the fit has."""
    first_step: int
    first_epoch: int
    pass_start: int
    passes: int = 0
    """How many passes over the data came before this one, in any fit. It seeds the order."""
    told: int | None = None
    """How many callbacks have had `on_epoch` for the last epoch, or `None` once all have."""
    step_is_epoch: bool = False
    """Whether passes run on, and each is the same single batch."""
    cut_short: bool = False
    ended: bool = False
    """Whether the callbacks have had the last `on_end`."""

    runs_on = False
    """Whether passes follow without a wait, and are recorded as epochs afterwards. Not saved."""

    @property
    def pass_length(self) -> int | None:
        """How many steps a pass over the arrays takes."""
        return math.ceil(self.rows / (self.batch_size or self.rows)) if self.rows else None

    def follow(self, before: Course) -> None:
        """Go on from an earlier fit: in the middle of its pass, where that makes sense."""
        self.passes = before.passes
        if before.pass_start == self.first_step:
            return
        same = all(vars(self)[k] == vars(before)[k] for k in ("rows", "batch_size", "shuffle"))
        if same and self.rows and self.epochs is None:
            self.pass_start = before.pass_start
        else:
            self.passes += 1

    def order(self, ahead: int = 0) -> Array | None:
        """The rows in the order of this pass, or of a later one."""
        return self.order_of(self.passes + ahead)

    def order_of(self, passes: int) -> Array | None:
        """The rows in the order of the pass that has `passes` others before it."""
        if not (self.shuffle and self.rows and self.batch_size and self.batch_size < self.rows):
            return None
        return _shuffled(self.rows, self.seed, passes)

    def shuffle_for(self, step: int) -> None:
        """If a pass begins at `step`, have its order ready."""
        ahead, into_pass = divmod(step - self.pass_start, self.pass_length or 1)
        if not into_pass:
            self.order(ahead)

    def rows_of(self, step: int) -> Array | slice:
        """The rows that a step of this pass takes."""
        if not (self.rows and self.batch_size and self.batch_size < self.rows):
            return slice(None)
        order, start = self.order(), (step - self.pass_start) * self.batch_size
        return (np.arange(self.rows) if order is None else order)[start : start + self.batch_size]

    def steps_left(self, history: History) -> float:
        done = len(history.batch_sizes) - self.first_step
        return math.inf if self.steps is None else max(0, self.steps - done)

    def epochs_left(self, history: History) -> float:
        done = len(history.epoch_ends) - self.first_epoch
        return math.inf if self.epochs is None else max(0, self.epochs - done)

    def steps_to_go(self, history: History, pass_length: int) -> float:
        """Until the steps or the epochs run out."""
        into_pass = len(history.batch_sizes) - self.pass_start
        return min(self.steps_left(history), self.epochs_left(history) * pass_length - into_pass)

    def is_run(self, history: History) -> bool:
        """Whether all its steps have been taken and recorded in epochs."""
        recorded = max([self.first_step, *history.epoch_ends[-1:]]) == len(history.batch_sizes)
        out_of_steps = recorded and not self.steps_left(history)
        return self.cut_short or out_of_steps or not self.epochs_left(history)

    def end_epoch(self, history: History, validation: dict[str, float], whole: bool) -> None:
        """Record the steps since the last epoch. They are a `whole` pass, or end inside one."""
        self._record(history, len(history.batch_sizes), validation, whole)
        self.told = 0

    def catch_up(self, history: History) -> None:
        """Record the epochs of passes that have run on."""
        length = self.pass_length or 1
        while self.runs_on and self.pass_start + length <= len(history.batch_sizes):
            self._record(history, self.pass_start + length, {}, whole=True)

    def _record(self, history: History, end: int, scores: dict[str, float], whole: bool) -> None:
        history.add_epoch(max([self.pass_start, *history.epoch_ends[-1:]]), end, scores)
        if whole:
            self.passes, self.pass_start = self.passes + 1, end


@functools.lru_cache(maxsize=1)
def _shuffled(rows: int, seed: int, passes: int) -> Array:
    return np.random.default_rng([seed, passes]).permutation(rows)


def whole_number(name: str, value: Any, least: int) -> int | None:
    """A user's count, such as 20 or 1e4, or `None`."""
    if value is None:
        return None
    if (
        not isinstance(value, int | float | np.number)
        or not value >= least
        or float(value) % 1 != 0
    ):
        raise GraphError(f"{name} is a whole number from {least} up, but {value!r} was given.")
    return int(value)
