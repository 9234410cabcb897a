"""`History`: a trainer's losses and metrics by epoch and by step, and its layer statistics."""

from __future__ import annotations

import copy
import json
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbflow.ir.errors import GraphError
from nbflow.ir.habits import refusing
from nbflow.ir.messages import counted
from nbflow.ir.types import Array
from nbflow.train.monitoring.statistics import Statistics, flags_for

Scores = Mapping[str, float]

_changing = threading.RLock()
"""Held while a history is added to, so that another thread's copy is of one moment."""


@refusing({"history": 'A history is the dict itself: write history["loss"].'})
class History(Mapping[str, list[float]]):
    """`history["loss"]` has one value for each epoch. So has each metric, and "val_" + each.

    An epoch's value is that over all its examples. Epochs without validation hold NaN there.
    """

    losses: Sequence[str] = ("loss",)
    """Which of the names are losses: one for each phase."""
    restored_epoch: int | None = None
    """The index of the epoch whose weights `EarlyStopping` has put back, until the next step."""

    def __init__(self, names: Iterable[str] = ("loss",), losses: Sequence[str] = losses) -> None:
        self.losses = list(losses)
        self._epochs: dict[str, list[float]] = {name: [] for name in names}
        self.steps: dict[str, list[float]] = {name: [] for name in self._epochs}
        """The loss and the metrics of each step's batch, before that step's update."""
        self.batch_sizes: list[int] = []
        """How many examples each step had."""
        self.epoch_ends: list[int] = []
        """How many steps had been taken when each epoch ended."""
        self.statistics: list[Statistics] = []
        """Measurements from inside the model, at growing intervals."""

    def __getitem__(self, name: str) -> list[float]:
        if name not in self._epochs:
            raise KeyError(f"{name!r} was not recorded. This history has {', '.join(self)}.")
        return self._epochs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._epochs))

    def __len__(self) -> int:
        return len(self._epochs)

    @property
    def flags(self) -> list[str]:
        """What looks wrong with the gradients or the units at the moment, in plain words."""
        return flags_for(self.statistics)

    @property
    def results(self) -> dict[str, float]:
        """The values of the present weights: the restored epoch's, or else the last's."""
        epoch = -1 if self.restored_epoch is None else self.restored_epoch
        return {name: values[epoch] for name, values in self.items() if values}

    def copy(self) -> History:
        """This history as it is now. It is safe to take while a background fit runs."""
        with _changing:
            new = copy.copy(self)
            new._epochs = {name: list(values) for name, values in self._epochs.items()}
            new.steps = {name: list(values) for name, values in self.steps.items()}
            new.batch_sizes, new.epoch_ends = list(self.batch_sizes), list(self.epoch_ends)
            new.statistics = list(self.statistics)
        return new

    def to_frame(self, per: str = "epoch") -> Any:
        """A pandas frame with a row for each "epoch", "step", or measured "layer" and step."""
        import pandas as pd

        now = self.copy()
        if per == "epoch":
            epochs = pd.RangeIndex(1, len(now.epoch_ends) + 1, name="epoch")
            return pd.DataFrame(now._epochs, index=epochs)
        if per == "step":
            return pd.DataFrame(now.steps).rename_axis("step")
        if per != "layer":
            raise GraphError(f'A history has rows per "epoch", "step" or "layer", not {per!r}.')
        rows = [
            (s.step, layer, norm, s.weight_norms[layer], s.update_ratios[layer])
            for s in now.statistics
            for layer, norm in s.gradient_norms.items()
        ]
        columns = ["step", "layer", "gradient_norm", "weight_norm", "update_ratio"]
        return pd.DataFrame(rows, columns=columns)

    def add_steps(self, values: Array, batch_sizes: list[int]) -> None:
        """Record steps from an array (steps, names)."""
        with _changing:
            for column, new in zip(self.steps.values(), values.T.tolist(), strict=True):
                column += new
            self.batch_sizes += batch_sizes
            if batch_sizes:
                self.restored_epoch = None

    def add_epoch(
        self, start: int, end: int, validation: Scores, exact: Scores | None = None
    ) -> None:
        """Record the steps from `start` up to `end` as an epoch: their means, or `exact` values."""
        sizes = self.batch_sizes[start:end]
        row = {name: weighted_mean(values[start:end], sizes) for name, values in self.steps.items()}
        self.add_row(
            end, {**row, **(exact or {}), **{f"val_{k}": value for k, value in validation.items()}}
        )

    def add_row(self, end: int, row: Scores) -> None:
        """Record the values of an epoch that ended after `end` steps."""
        with _changing:
            for name in {**self._epochs, **row}:
                column = self._epochs.setdefault(name, [])
                column += [np.nan] * (len(self.epoch_ends) - len(column)) + [row.get(name, np.nan)]
            self.epoch_ends.append(end)

    def to_arrays(self) -> dict[str, Array]:
        """Everything, in the form that a checkpoint holds."""
        notes: dict[str, Any] = {"names": list(self), "statistics": self.statistics}
        notes |= {} if list(self.losses) == ["loss"] else {"losses": self.losses}
        notes |= {} if self.restored_epoch is None else {"restored_epoch": self.restored_epoch}
        return {
            **{f"epochs/{name}": np.array(v, float) for name, v in self._epochs.items()},
            **{f"steps/{name}": np.array(v, float) for name, v in self.steps.items()},
            "batch_sizes": np.array(self.batch_sizes, np.int64),
            "epoch_ends": np.array(self.epoch_ends, np.int64),
            "notes": np.frombuffer(json.dumps(notes).encode(), np.uint8),
        }

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, Array], names: Iterable[str] | None = None
    ) -> History:
        """The reverse of `to_arrays`, for a trainer that records `names`. New ones hold NaN."""
        notes = json.loads(arrays["notes"].tobytes())
        saved = [name for name in notes["names"] if f"steps/{name}" in arrays]
        history = cls(saved if names is None else names, notes.get("losses", cls.losses))
        history.restored_epoch = notes.get("restored_epoch")
        history.batch_sizes = arrays["batch_sizes"].tolist()
        history.epoch_ends = arrays["epoch_ends"].tolist()
        history.statistics = [Statistics.from_lists(*fields) for fields in notes["statistics"]]
        for name in history.steps:
            unknown = np.full(len(history.batch_sizes), np.nan)
            history.steps[name] = arrays.get(f"steps/{name}", unknown).tolist()
            history._epochs[name] = [np.nan] * len(history.epoch_ends)
        history._epochs |= {name: arrays[f"epochs/{name}"].tolist() for name in notes["names"]}
        return history

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, History):
            return super().__eq__(other)
        mine, theirs = self.to_arrays(), other.to_arrays()
        return mine.keys() == theirs.keys() and all(
            np.array_equal(array, theirs[key], equal_nan=True) for key, array in mine.items()
        )

    def summary(self) -> str:
        """`results` as text, such as `loss 0.0312, accuracy 0.9917`."""
        return ", ".join(f"{name} {value:.4g}" for name, value in self.results.items())

    def __repr__(self) -> str:
        counts = (
            f"{counted(len(self.epoch_ends), 'epoch')}, {counted(len(self.batch_sizes), 'step')}"
        )
        return f"<History of {counts}{': ' if self.epoch_ends else ''}{self.summary()}>"


def weighted_mean(values: list[float], weights: list[int]) -> float:
    """The mean over examples, from the means over batches of these sizes."""
    if len(values) == 1:
        return values[0]
    with np.errstate(all="ignore"):
        return float(np.sum(np.multiply(values, weights)) / sum(weights))
