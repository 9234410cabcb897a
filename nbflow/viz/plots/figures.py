"""Histories as ordinary matplotlib figures.

Each function takes a trainer or its history; or a list of them, or a dict by label, to compare.
"""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nbflow.ir.errors import DTypeError, GraphError
from nbflow.train.monitoring.history import History
from nbflow.train.monitoring.statistics import Histogram, Statistics
from nbflow.viz import palette
from nbflow.viz.markup import printable
from nbflow.viz.plots import charts

_COLUMNS = 3
_MOST_POINTS = 4000
_MOST_LABELS = 24
_KINDS = ("weights", "gradients", "activations")


class CellFigure(Figure):
    """A figure that shows in a cell without pyplot, which would show it twice and keep it."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def plot_curves(runs: Any) -> Figure:
    """The loss and each metric: faint by step, solid by epoch, dashed for validation."""
    drawn = charts.curves(_histories(runs))
    figure, axes = _grid(len(drawn))
    for ax, chart in zip(axes, drawn, strict=True):
        _draw(ax, chart)
    if any(line.dashed and not line.label for line in drawn[0].lines):
        axes[0].plot([], [], "--", color=palette.MUTED, label="validation")
    _legend_below(axes[0])
    return figure


def plot_gradients(runs: Any) -> Figure:
    """The norm of each layer's gradient over time, and from layer to layer at the end."""
    return _plot_layers(_measured(runs), "gradient_norms", "gradient norm")


def plot_updates(runs: Any) -> Figure:
    """How far a step moves each layer, as a share of its weights. A rule marks a typical 0.001."""
    figure = _plot_layers(_measured(runs), "update_ratios", "update / weight")
    for ax in figure.axes:
        ax.axhline(1e-3, color=palette.LINE, linestyle=":")
    return figure


def plot_histograms(runs: Any, step: int | None = None) -> Figure:
    """Weights, gradients and activations by layer, as measured nearest to `step`, or last."""
    chosen = {label: _nearest(history, step) for label, history in _measured(runs).items()}
    kinds = [kind for kind in _KINDS if any(getattr(s, kind) for s in chosen.values())]
    rows = max(len(getattr(s, kind)) for s in chosen.values() for kind in _KINDS)
    figure, axes = _grid(len(kinds), height=min(max(3, 1 + rows / 4), 12))
    steps = ", ".join(dict.fromkeys(f"{statistics.step:,}" for statistics in chosen.values()))
    for ax, kind in zip(axes, kinds, strict=True):
        _ridges(ax, {label: getattr(statistics, kind) for label, statistics in chosen.items()})
        ax.set_title(printable(f"{kind} at step {steps}", 36), loc="left")
    if len(chosen) > 1:
        _legend_below(axes[0])
    return figure


def _plot_layers(runs: Mapping[str, History], field: str, title: str) -> Figure:
    figure, (*over_time, across) = _grid(len(runs) + 1)
    _make_logarithmic(across)
    shades = charts.colours(len(runs))
    for ax, (label, history), colour in zip(over_time, runs.items(), shades, strict=True):
        heading = title if len(runs) == 1 else f"{title}: {label}"
        ax.sharey(across)
        _draw(ax, charts.by_layer(history, field, heading))
        _legend_under(ax)
        last = getattr(history.statistics[-1], field)
        values = charts.positive(list(last.values()))
        across.plot(range(1, len(last) + 1), values, "o-", color=colour, ms=4, label=_plain(label))
    across.set_xlabel("layer, from input to output")
    across.locator_params(axis="x", integer=True)
    across.set_title("at the last measurement", loc="left")
    if len(runs) > 1:
        _legend_under(across)
    return figure


def _draw(ax: Axes, chart: charts.Chart) -> None:
    for line in (line.thinned(_MOST_POINTS) for line in chart.lines):
        ax.plot(
            line.x,
            line.y,
            color=line.colour,
            label=_plain(line.label),
            alpha=0.25 if line.faint else 1,
            linewidth=0.8 if line.faint else 1.6,
            linestyle="--" if line.dashed else "-",
            marker="o" if np.isfinite(line.y).sum() == 1 else "",
            zorder=1 if line.faint else 2,
        )
    if chart.log:
        _make_logarithmic(ax)
    ax.set_xlabel("step")
    ax.locator_params(axis="x", nbins=5, integer=True)
    ax.set_title(_plain(chart.title), loc="left")


def _make_logarithmic(ax: Axes) -> None:
    """Make the y axis logarithmic, labelled at 2 and 5 too where powers of ten are few."""

    def between(value: float, position: float) -> str:
        low, high = ax.get_ylim()
        digit = f"{value:e}"[0]
        return f"{value:g}" if high < 4 * low or (high < 100 * low and digit in "25") else ""

    ax.set_yscale("log")
    ax.yaxis.set_major_formatter(lambda value, position: charts.power(round(math.log10(value))))
    ax.yaxis.set_minor_formatter(between)


def _ridges(ax: Axes, runs: Mapping[str, Mapping[str, Histogram]]) -> None:
    """A row for each layer, all on one axis of values, so that a layer's collapse stands out."""
    rows = {name: n for n, name in enumerate(dict.fromkeys(k for r in runs.values() for k in r))}
    for (label, histograms), colour in zip(runs.items(), charts.colours(len(runs)), strict=True):
        for number, (name, histogram) in enumerate(histograms.items()):
            if np.isfinite([histogram.low, histogram.high]).all():
                # The root keeps the rest visible beside a peak such as ReLU's at zero.
                heights = 0.85 * np.sqrt(np.divide(histogram.counts, max(1, *histogram.counts)))
                ax.stairs(
                    heights - rows[name],
                    histogram.edges,
                    baseline=-rows[name],
                    fill=True,
                    facecolor=(colour, 0.45),
                    edgecolor=colour,
                    linewidth=0.8,
                    label="" if number else _plain(label),
                )
    named = list(rows)[:: math.ceil(len(rows) / _MOST_LABELS)]
    ax.set_yticks([-rows[name] for name in named], [_plain(name) for name in named], fontsize=8)
    ax.locator_params(axis="x", nbins=5)


def _grid(count: int, height: float = 3.3) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, _COLUMNS)
    rows = math.ceil(count / columns)
    figure = CellFigure((min(5 * columns, 9.6), height * rows), dpi=100, layout="constrained")
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(axis="y", color=palette.GRID, linewidth=0.6)
        ax.set_axisbelow(True)
    return figure, axes


def _legend_below(ax: Axes) -> None:
    """The legend of one pair of axes, for the whole figure. Inside them it would cover curves."""
    handles, labels = ax.get_legend_handles_labels()
    if 0 < len(labels) <= _MOST_LABELS:
        ax.figure.legend(handles, labels, loc="outside lower center", ncols=6, frameon=False)


def _legend_under(ax: Axes) -> None:
    if 0 < len(ax.get_legend_handles_labels()[0]) <= _MOST_LABELS:
        style = {"fontsize": 9, "handlelength": 1, "handletextpad": 0.4, "columnspacing": 0.8}
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.24), ncols=3, frameon=False, **style)


def _plain(text: str) -> str:
    """Text that matplotlib shows as it is, despite dollars and leading underscores."""
    return (" " * text.startswith("_") + printable(text, 60)).replace("$", r"\$")


def _nearest(history: History, step: int | None) -> Statistics:
    if step is None:
        return history.statistics[-1]
    return min(history.statistics, key=lambda statistics: abs(statistics.step - step))


def _histories(runs: Any) -> dict[str, History]:
    if isinstance(runs, History) or not isinstance(runs, Mapping | Sequence):
        runs = [runs]
    if not isinstance(runs, Mapping):
        runs = {f"run {number}": run for number, run in enumerate(runs, 1)}
    histories = {str(label): getattr(run, "history", run) for label, run in runs.items()}
    for history in histories.values():
        if not isinstance(history, History):
            raise DTypeError(
                "A plot takes a trainer or its history, or a list or dict of them, but it was "
                f"given a {type(history).__name__}."
            )
    if not any(history.batch_sizes for history in histories.values()):
        raise GraphError("There is nothing to plot, as no step has been taken. Call fit first.")
    return histories


def _measured(runs: Any) -> dict[str, History]:
    measured = {label: run for label, run in _histories(runs).items() if run.statistics}
    if not measured:
        raise GraphError("There is nothing to plot, as the layers of this run were not measured.")
    return measured
