"""`History`: a trainer's losses and metrics by epoch and by step, and its layer statistics."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from nbflow.ir.errors import GraphError
from nbflow.ir.messages import counted
from nbflow.ir.types import Array
from nbflow.train.monitoring.statistics import Statistics, flags_for


class History(Mapping[str, list[float]]):
    """`history["loss"]` has one value for each epoch. So has each metric, and "val_" + each.

    An epoch's value is the mean over its examples. Epochs without validation hold NaN there.
    """

    def __init__(self, names: Iterable[str] = ("loss",)) -> None:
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
        return iter(self._epochs)

    def __len__(self) -> int:
        return len(self._epochs)

    @property
    def flags(self) -> list[str]:
        """What looks wrong with the gradients or the units at the moment, in plain words."""
        return flags_for(self.statistics)

    def to_frame(self, per: str = "epoch") -> Any:
        """A pandas frame with a row for each "epoch", "step", or measured "layer" and step."""
        import pandas as pd

        if per == "epoch":
            epochs = pd.RangeIndex(1, len(self.epoch_ends) + 1, name="epoch")
            return pd.DataFrame(self._epochs, index=epochs)
        if per == "step":
            return pd.DataFrame(self.steps).rename_axis("step")
        if per != "layer":
            raise GraphError(f'A history has rows per "epoch", "step" or "layer", not {per!r}.')
        rows = [
            (s.step, layer, norm, s.weight_norms[layer], s.update_ratios[layer])
            for s in self.statistics
            for layer, norm in s.gradient_norms.items()
        ]
        columns = ["step", "layer", "gradient_norm", "weight_norm", "update_ratio"]
        return pd.DataFrame(rows, columns=columns)

    def add_steps(self, values: Array, batch_sizes: list[int]) -> None:
        """Record steps from an array (steps, names)."""
        for column, new in zip(self.steps.values(), values.T.tolist(), strict=True):
            column += new
        self.batch_sizes += batch_sizes

    def add_epoch(self, start: int, end: int, validation: Mapping[str, float]) -> None:
        """Record the steps from `start` up to `end` as an epoch."""
        sizes = self.batch_sizes[start:end]
        row = {name: weighted_mean(values[start:end], sizes) for name, values in self.steps.items()}
        row |= {f"val_{name}": value for name, value in validation.items()}
        for name in self._epochs | row:
            column = self._epochs.setdefault(name, [])
            column += [np.nan] * (len(self.epoch_ends) - len(column)) + [row.get(name, np.nan)]
        self.epoch_ends.append(end)

    def to_arrays(self) -> dict[str, Array]:
        """Everything, in the form that a checkpoint holds."""
        notes = json.dumps({"names": list(self), "statistics": self.statistics})
        return {
            **{f"epochs/{name}": np.array(v, float) for name, v in self._epochs.items()},
            **{f"steps/{name}": np.array(v, float) for name, v in self.steps.items()},
            "batch_sizes": np.array(self.batch_sizes, np.int64),
            "epoch_ends": np.array(self.epoch_ends, np.int64),
            "notes": np.frombuffer(notes.encode(), np.uint8),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], names: Iterable[str]) -> History:
        """The reverse of `to_arrays`, for a trainer that records `names`. New ones hold NaN."""
        history = cls(names)
        notes = json.loads(arrays["notes"].tobytes())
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
        """The last epoch's values, such as `loss 0.0312, accuracy 0.9917`."""
        return ", ".join(f"{name} {values[-1]:.4g}" for name, values in self.items() if values)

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
