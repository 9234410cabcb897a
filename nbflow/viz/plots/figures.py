"""Histories as ordinary matplotlib figures.

Each function takes a trainer or its history; or a list of them, or a dict by label, to compare.
"""

from __future__ import annotations

import io
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from nbflow.ir.errors import DTypeError, GraphError
from nbflow.train.monitoring.history import History
from nbflow.train.monitoring.log_files import read_history
from nbflow.train.monitoring.statistics import Histogram, Statistics
from nbflow.viz import palette
from nbflow.viz.markup import embed_png, printable
from nbflow.viz.plots import charts

_COLUMNS = 3
_HEIGHT, _ROW, _LETTER = 3.3, 0.2, 0.078
"""In inches: a pair of axes, a row of a legend, and one of its characters."""
_KEY = 5
"""The width of a legend's line and gaps, in characters."""
_MOST_POINTS = 4000
_MOST_LABELS = 24
_KINDS = ("weights", "gradients", "activations")


class CellFigure(Figure):
    """A figure that shows in a cell without pyplot, which would show it twice and keep it."""

    def _repr_png_(self) -> bytes:
        return _png(self)

    def _repr_html_(self) -> str:
        return figure_html(self)


def figure_html(figure: Figure) -> str:
    """The figure as an image, whose light and dark swap on a dark page while its hues stay.

    One that has pixels of its own, or a background that someone chose, is left as it is.
    """
    titles = ", ".join(ax.get_title("left") or ax.get_title() for ax in figure.axes)
    return embed_png(_png(figure), f"Plots of {titles}", themed=_is_plain(figure))


def _is_plain(figure: Figure) -> bool:
    """Whether it is only lines and text on white."""
    return figure.get_facecolor() == (1, 1, 1, 1) and not figure.findobj(_has_pixels)


def _has_pixels(artist: Any) -> bool:
    """Whether its shades stand for numbers, as those of an image or a heat map do."""
    return getattr(artist, "get_array", lambda: None)() is not None


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", bbox_inches=None if figure.get_layout_engine() else "tight")
    if not _is_plain(figure):
        return file.getvalue()
    # Lines and text need few colours, and with a palette take a third of the room in a notebook.
    picture, file = Image.open(file).convert("RGB"), io.BytesIO()
    picture.quantize(method=Image.Quantize.MAXCOVERAGE).save(file, "png")
    return file.getvalue()


def plot_curves(runs: Any) -> Figure:
    """The loss and each metric: faint by step, solid by epoch, dashed for validation.

    A run may also be the path of a `CSVLog` or of a trainer's checkpoint.

    >>> trainer = nf.Trainer(nf.variable(1.0) ** 2, nf.optim.SGD(0.1), quiet=True)
    >>> nf.plot_curves(trainer.fit(steps=5)).axes[0].get_title("left")
    'loss'
    """
    drawn = charts.curves(_histories(runs))
    figure, axes = _grid(len(drawn))
    for ax, chart in zip(axes, drawn, strict=True):
        _draw(ax, chart)
    if any(line.dashed and not line.label for line in drawn[0].lines):
        axes[0].plot([], [], "--", color=palette.MUTED, label="validation")
    _legend_below(figure, axes[0])
    return figure


def plot_gradients(runs: Any) -> Figure:
    """The norm of each layer's gradient over time, and from layer to layer at the end.

    >>> trainer = nf.Trainer(nf.variable(1.0) ** 2, nf.optim.SGD(0.1), quiet=True)
    >>> nf.plot_gradients(trainer.fit(steps=5)).axes[0].get_title("left")
    'gradient norm'
    """
    return _plot_layers(_measured(runs), "gradient_norms", "gradient norm")


def plot_updates(runs: Any) -> Figure:
    """How far a step moves each layer, as a share of its weights. A rule marks a typical 0.001.

    >>> trainer = nf.Trainer(nf.variable(1.0) ** 2, nf.optim.SGD(0.1), quiet=True)
    >>> nf.plot_updates(trainer.fit(steps=5)).axes[0].get_title("left")
    'update / weight'
    """
    figure = _plot_layers(_measured(runs), "update_ratios", "update / weight")
    for ax in figure.axes:
        ax.axhline(1e-3, color=palette.LINE, linestyle=":")
    return figure


def plot_histograms(runs: Any, step: int | None = None) -> Figure:
    """Weights, gradients and activations by layer, as measured nearest to `step`, or last.

    >>> trainer = nf.Trainer(nf.variable(1.0) ** 2, nf.optim.SGD(0.1), quiet=True)
    >>> nf.plot_histograms(trainer.fit(steps=5), step=0).axes[0].get_title("left")
    'weights at step 0'
    """
    chosen = {label: _nearest(history, step) for label, history in _measured(runs).items()}
    kinds = [kind for kind in _KINDS if any(getattr(s, kind) for s in chosen.values())]
    rows = max(len(getattr(s, kind)) for s in chosen.values() for kind in _KINDS)
    figure, axes = _grid(len(kinds), height=min(max(3, 1 + rows / 4), 12))
    steps = ", ".join(dict.fromkeys(f"{statistics.step:,}" for statistics in chosen.values()))
    for ax, kind in zip(axes, kinds, strict=True):
        _ridges(ax, {label: getattr(statistics, kind) for label, statistics in chosen.items()})
        ax.set_title(printable(f"{kind} at step {steps}", 36), loc="left")
    if len(chosen) > 1:
        _legend_below(figure, axes[0])
    return figure


def _plot_layers(runs: Mapping[str, History], field: str, title: str) -> Figure:
    figure, (*over_time, across) = _grid(len(runs) + 1)
    _make_logarithmic(across)
    shades = charts.colours(len(runs))
    layers = max(len(getattr(history.statistics[-1], field)) for history in runs.values())
    short = dict(zip(runs, charts.shortened(list(runs), 28 - len(title)), strict=True))
    for ax, (label, history), colour in zip(over_time, runs.items(), shades, strict=True):
        heading = title if len(runs) == 1 else f"{title}: {short[label]}"
        ax.sharey(across)
        _draw(ax, charts.by_layer(history, field, heading))
        _legend_under(figure, ax)
        last = getattr(history.statistics[-1], field)
        values = charts.positive(list(last.values()))
        across.plot(range(1, len(last) + 1), values, "o-", color=colour, ms=4, label=_plain(label))
    across.set_xlabel("layer, from input to output")
    across.set_xlim(0.5, max(layers, 1) + 0.5)  # zeros too
    across.locator_params(axis="x", integer=True, min_n_ticks=1)
    across.set_title("at the last measurement", loc="left")
    if len(runs) > 1:
        _legend_under(figure, across)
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
    ax.set_title(_plain(*charts.shortened([chart.title], 30)), loc="left")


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
    labels = list(map(_plain, charts.shortened(named, 22)))
    ax.set_yticks([-rows[name] for name in named], labels, fontsize=8)
    ax.locator_params(axis="x", nbins=5)


def _columns(count: int) -> int:
    return 2 if count == 4 else min(count, _COLUMNS)


def _grid(count: int, height: float = _HEIGHT) -> tuple[Figure, list[Axes]]:
    columns = _columns(count)
    rows = math.ceil(count / columns)
    figure = CellFigure((min(5 * columns, 9.6), height * rows), dpi=100, layout="constrained")
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(axis="y", color=palette.GRID, linewidth=0.6)
        ax.set_axisbelow(True)
    return figure, axes


def _legend_below(figure: Figure, ax: Axes) -> None:
    """The legend of one pair of axes, for the whole figure. Inside them it would cover curves."""
    if legend := _legend(figure, ax, figure.get_figwidth()):
        figure.legend(loc="outside lower center", **legend)


def _legend_under(figure: Figure, ax: Axes) -> None:
    columns = _columns(len(figure.axes))
    if legend := _legend(figure, ax, figure.get_figwidth() / columns - 0.7):
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.24), **legend)


def _legend(figure: Figure, ax: Axes, inches: float) -> dict[str, Any]:
    """The arguments for a legend no wider than `inches`. The figure grows to hold its rows."""
    handles, labels = ax.get_legend_handles_labels()
    if not 0 < len(labels) <= _MOST_LABELS:
        return {}
    room = int(inches / _LETTER) - _KEY
    labels = list(map(_plain, charts.shortened([x.replace(r"\$", "$") for x in labels], room)))
    columns = max(1, min(6, (room + _KEY) // (max(map(len, labels)) + _KEY)))
    rows = math.ceil(len(labels) / columns)
    grid = math.ceil(len(figure.axes) / _columns(len(figure.axes)))
    figure.set_figheight(max(figure.get_figheight(), grid * _HEIGHT + _ROW * (rows - 3)))
    spacing = {"handlelength": 1.5, "handletextpad": 0.4, "columnspacing": 1, "frameon": False}
    return {"handles": handles, "labels": labels, "ncols": columns, "fontsize": 9, **spacing}


def _plain(text: str) -> str:
    """Text that matplotlib shows as it is, despite dollars and leading underscores."""
    return (" " * text.startswith("_") + printable(text, 1000)).replace("$", r"\$")


def _nearest(history: History, step: int | None) -> Statistics:
    if step is None:
        return history.statistics[-1]
    return min(history.statistics, key=lambda statistics: abs(statistics.step - step))


def _histories(runs: Any) -> dict[str, History]:
    """A snapshot of each run by its label. A background fit goes on adding to the original."""
    if isinstance(runs, History | str) or not isinstance(runs, Mapping | Iterable):
        runs = [runs]
    if not isinstance(runs, Mapping):
        runs = list(runs)
        runs = dict(zip(_labels(runs), runs, strict=True))
    histories = {str(label): _history(run) for label, run in runs.items()}
    if not any(history.batch_sizes or history.epoch_ends for history in histories.values()):
        raise GraphError("There is nothing to plot, as no step has been taken. Call fit first.")
    return histories


def _labels(runs: Sequence[Any]) -> list[str]:
    """A file goes by its stem, or by its path where two stems are the same."""
    paths = [Path(run) if isinstance(run, str | os.PathLike) else None for run in runs]
    stems = Counter(path.stem for path in paths if path)
    labels = [path and (path.stem if stems[path.stem] == 1 else str(path)) for path in paths]
    return [x if x and labels.count(x) == 1 else f"run {n}" for n, x in enumerate(labels, 1)]


def _history(run: Any) -> History:
    if isinstance(run, str | os.PathLike):
        return read_history(run)
    if not isinstance(history := getattr(run, "history", run), History):
        raise DTypeError(
            "A plot takes a trainer, its history or the path of its log or checkpoint, or a list "
            f"or dict of them, but it was given a {type(history).__name__}."
        )
    return history.copy()


def _measured(runs: Any) -> dict[str, History]:
    measured = {label: run for label, run in _histories(runs).items() if run.statistics}
    if not measured:
        raise GraphError("There is nothing to plot, as the layers of this run were not measured.")
    return measured
