"""The settings of one fit (`FitPlan`), and how far it has got (`Position`)."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbflow.ir.errors import GraphError
from nbflow.ir.types import Array
from nbflow.runtime.size_history import REPEATS, FitHistory
from nbflow.train.monitoring.history import History, Scores


@dataclass(frozen=True)
class FitPlan:
    """The settings of one fit: its length, batch size and shuffling."""

    epochs: int | None
    steps: int | None
    batch_size: int | None
    shuffle: bool
    seed: int
    rows: int | None
    """Of the arrays, or `None` for an iterable or for no data."""
    given: list[str]
    """Which of "data", "feeds" and "validation" the fit has."""
    accumulate: int = 1

    @property
    def step_rows(self) -> int | None:
        """How many rows a step takes, or `None` for all."""
        return self.batch_size and self.batch_size * self.accumulate

    @property
    def cuts_arrays(self) -> bool:
        """Whether the data is arrays with more rows than one batch takes."""
        return bool(self.rows and self.batch_size and self.batch_size < self.rows)

    @property
    def pass_length(self) -> int | None:
        """How many steps a pass over the arrays takes."""
        return math.ceil(self.rows / (self.step_rows or self.rows)) if self.rows else None

    def order_of(self, passes: int) -> Array | None:
        """The rows in the order of the pass that has `passes` others before it."""
        if not (self.shuffle and self.rows and self.step_rows and self.step_rows < self.rows):
            return None
        return _shuffled(self.rows, self.seed, passes)


@dataclass
class Position:
    """How far a fit has got, counted from the steps and epochs in `history`."""

    plan: FitPlan
    history: History
    first_step: int
    first_epoch: int
    pass_start: int
    """The step at which the present pass over the data began."""
    passes: int = 0
    """How many passes came before this one, in any fit. It seeds the order."""
    told: int | None = None
    """How many callbacks have had `on_epoch` for the last epoch, or `None` once all have."""
    cut_short: bool = False
    ended: bool = False
    """Whether the callbacks have had the last `on_end`."""
    extended_at: int = 0
    """The epoch at which a fit that had stopped early was told to go on. Patience starts there."""
    sizes: FitHistory | dict[str, Any] | None = None
    """The sizes that its batches have had, or what a checkpoint held of them."""
    runs_on: bool = field(default=False, init=False)
    """Whether passes follow without a wait, and are recorded as epochs afterwards."""

    @classmethod
    def at_start(cls, plan: FitPlan, history: History, before: Position | None) -> Position:
        """For a new fit. It goes on in the pass that `before` left, where that makes sense."""
        step, passes = len(history.batch_sizes), before.passes if before else 0
        new = cls(plan, history, step, len(history.epoch_ends), step, passes)
        if before and before.pass_start != step:
            cuts = {(p.rows, p.step_rows, p.shuffle) for p in (plan, before.plan)}
            if len(cuts) == 1 and plan.rows and plan.epochs is None:
                new.pass_start = before.pass_start
            else:
                new.passes += 1
        return new

    @property
    def step(self) -> int:
        """How many steps have been recorded, over all fits."""
        return len(self.history.batch_sizes)

    @property
    def epoch_start(self) -> int:
        """The first step of the epoch that is not yet recorded."""
        return max([self.pass_start, *self.history.epoch_ends[-1:]])

    @property
    def step_is_epoch(self) -> bool:
        """Whether passes run on, and each is the same single batch."""
        return self.runs_on and self.plan.pass_length in (None, 1)

    @property
    def is_complete(self) -> bool:
        """Whether all the steps have been taken, and recorded in epochs."""
        recorded = max([self.first_step, *self.history.epoch_ends[-1:]]) == self.step
        return self.cut_short or (recorded and not self.steps_left()) or not self.epochs_left()

    def saved_sizes(self) -> dict[str, Any] | None:
        """`sizes` as JSON. Those of arrays in batches follow from the plan, and need no saving."""
        sizes = None if self.plan.cuts_arrays or "data" not in self.plan.given else self.sizes
        return sizes.saved() if isinstance(sizes, FitHistory) else sizes

    def inherit_sizes(self, before: Position, batches: int | None, same_data: bool) -> None:
        """Pad the sizes that change from fit to fit, unless this fit may repeat its own often.

        An iterable has so many `batches`, if that is known.
        """
        length = self.plan.pass_length or batches
        brief = (self.steps_to_go(length) if length else self.steps_left()) < REPEATS
        sizes = before.sizes
        if isinstance(sizes, FitHistory) and not sizes.repeated:
            self.sizes = sizes if brief or (same_data and sizes.varied) else None

    def shuffle_for(self, step: int) -> None:
        """If a pass begins at `step`, have its order ready."""
        ahead, into_pass = divmod(step - self.pass_start, self.plan.pass_length or 1)
        if not into_pass:
            self.plan.order_of(self.passes + ahead)

    def next_rows(self) -> Array | slice:
        """The rows that the next step takes."""
        rows, size = self.plan.rows, self.plan.step_rows
        if not (rows and size and self.plan.cuts_arrays):
            return slice(None)
        order, start = self.plan.order_of(self.passes), (self.step - self.pass_start) * size
        return (np.arange(rows) if order is None else order)[start : start + size]

    def steps_left(self) -> float:
        done = self.step - self.first_step
        return math.inf if self.plan.steps is None else max(0, self.plan.steps - done)

    def epochs_left(self) -> float:
        done = len(self.history.epoch_ends) - self.first_epoch
        return math.inf if self.plan.epochs is None else max(0, self.plan.epochs - done)

    def steps_to_go(self, pass_length: int) -> float:
        """The number of steps until either the steps or the epochs run out."""
        into_pass = self.step - self.pass_start
        return min(self.steps_left(), self.epochs_left() * pass_length - into_pass)

    def end_epoch(self, validation: Scores, exact: Scores, whole: bool) -> None:
        """Record the steps since the last epoch. They are a `whole` pass, or end inside one."""
        self._record(self.step, validation, exact, whole)
        self.told = 0

    def catch_up(self) -> None:
        """Record the epochs of passes that have run on."""
        length = self.plan.pass_length or 1
        while self.runs_on and self.pass_start + length <= self.step:
            self._record(self.pass_start + length, {}, {}, whole=True)

    def _record(self, end: int, validation: Scores, exact: Scores, whole: bool) -> None:
        self.history.add_epoch(self.epoch_start, end, validation, exact)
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
