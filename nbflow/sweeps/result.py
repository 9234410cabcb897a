"""`SweepResult`: the trials of a sweep as a table, a plot, and a way to pick the best."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nbflow.ir.errors import GraphError
from nbflow.sweeps.table import Row, table_html, tally
from nbflow.sweeps.trials import Trial
from nbflow.train.callbacks import higher_is_better

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class SweepResult:
    """The trials of a sweep in the order of the grid, with the failed and the cancelled."""

    trials: list[Trial]

    def best(self, metric: str, mode: str | None = None) -> Trial:
        """The finished trial with the best `metric`. `mode` is "min" or "max".

        It can be left out for names such as "val_loss" and "accuracy".
        """
        scored = [trial for trial in self.trials if _is_number(trial.results.get(metric))]
        if not scored:
            names = ", ".join(dict.fromkeys(str(k) for t in self.trials for k in t.results))
            errors = [trial.error for trial in self.trials if trial.error]
            cause = f"The results have {names}." if names or not errors else errors[0]
            raise GraphError(
                f"No trial has a number for {metric!r} ({tally(self.trials)}). {cause}"
            )
        pick = max if higher_is_better(metric, mode) else min
        return pick(scored, key=lambda trial: trial.results[metric])

    def to_frame(self) -> Any:
        """A pandas frame with a row for each trial. A name that is taken gets a `_` after it."""
        import pandas as pd

        parts = [
            [trial.params for trial in self.trials],
            [trial.results for trial in self.trials],
            [{"status": t.status, "seconds": t.seconds, "error": t.error} for t in self.trials],
        ]
        columns: dict[Any, list[Any]] = {}
        for rows in parts:
            for name in dict.fromkeys(name for row in rows for name in row):
                free = name
                while free in columns:
                    free = f"{free}_"
                columns[free] = [row.get(name) for row in rows]
        return pd.DataFrame(columns).rename_axis("trial")

    def plot(self) -> Figure:
        """The curves of the finished trials, overlaid in a matplotlib figure."""
        from nbflow.viz.plots.figures import plot_curves

        return plot_curves(
            {
                f"{number}: {trial.label}": trial.history
                for number, trial in enumerate(self.trials)
                if trial.history is not None and trial.status == "finished"
            }
        )

    def __repr__(self) -> str:
        return f"<Sweep: {tally(self.trials)}>"

    def _repr_html_(self) -> str:
        return table_html([Row(trial, trial.status, trial.results) for trial in self.trials])


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not math.isnan(value)
