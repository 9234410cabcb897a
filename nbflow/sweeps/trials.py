"""The record of one trial."""

from __future__ import annotations

import numbers
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from nbflow.formats import checkpoint, checkpoint_file
from nbflow.ir.errors import GraphError
from nbflow.ir.types import Array
from nbflow.runtime.session import Session
from nbflow.train.monitoring.history import History
from nbflow.train.trainer import Trainer
from nbflow.viz.markup import printable

Curves: TypeAlias = dict[str, tuple[list[int], list[float]]]
"""Steps and values by the name of the curve, few enough to send often."""

_MOST_POINTS = 100


@dataclass(eq=False, repr=False)
class Trial:
    """One call of the trial function."""

    params: dict[str, Any]
    results: dict[str, Any] = field(default_factory=dict)
    """The dict that it returned, or the scores of the weights that its trainer was left with."""
    error: str | None = None
    """The type and the message."""
    traceback: str | None = None
    history: History | None = None
    """Of the trainer that it returned, or else of its last fit, even one that failed."""
    weights: dict[str, Array] = field(default_factory=dict)
    """Of the trainer that it returned, by path."""
    seconds: float = 0.0
    status: Literal["waiting", "running", "finished", "failed", "cancelled"] = "waiting"
    report: dict[str, Any] = field(default_factory=dict)
    """The latest word from its worker, such as its progress and curves while it runs."""

    def load_into(self, target: Any, session: Session | None = None) -> None:
        """Give the weights to a model of the same build: a module, a trainer or a dict."""
        if not self.weights:
            cause = f"it ended with {self.error}" if self.error else "it did not return its Trainer"
            raise GraphError(f"This trial has no weights, because {cause}.")
        if isinstance(target, Trainer):
            target, session = target.variables(), target.session
        with tempfile.TemporaryDirectory() as folder:
            checkpoint_file.write(Path(folder, "trial"), self.weights, {})
            checkpoint.load(Path(folder, "trial"), target, session)

    @property
    def label(self) -> str:
        """The parameters as text, such as `lr=0.01, width=64`."""
        return ", ".join(f"{name}={shown(value)}" for name, value in self.params.items())

    def __repr__(self) -> str:
        return f"<Trial {self.label}: {self.status}>"


def shown(value: Any) -> str:
    """A parameter or a result in a few characters."""
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return f"{value:.4g}"
    if isinstance(value, np.ndarray) and value.size > 4:
        return f"array {value.shape}"
    name = getattr(value, "__name__", getattr(value, "name", value)) if callable(value) else value
    return printable(name, 40)


def thin_curves(history: History) -> Curves:
    """Each curve by epoch, or by step until there are two epochs."""
    by_epoch = len(history.epoch_ends) > 1
    steps = history.epoch_ends if by_epoch else range(1, len(history.batch_sizes) + 1)
    kept = slice(None, None, -(len(steps) // _MOST_POINTS + 1))  # backwards, to keep the latest
    curves = history if by_epoch else history.steps
    return {name: (list(steps[kept])[::-1], y[kept][::-1]) for name, y in curves.items()}
