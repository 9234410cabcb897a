"""`Chart` and `Line`: the data of a plot, for both the SVG and the matplotlib renderer."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbflow.ir.types import Array
from nbflow.train.monitoring.history import History
from nbflow.viz import palette
from nbflow.viz.markup import printable

_SQUASHED = 30
"""If the highest value is this many times the median, a linear axis would hide most of a curve."""

_RAMP = np.array([[0x1F, 0x8A, 0xD6], [0xA8, 0x6A, 0xB0], [0xE0, 0x8A, 0x00]])
"""From blue to orange, in shades that show on a light and on a dark page."""


@dataclass(frozen=True)
class Line:
    """Points (n,) in order of `x`. A value that is not finite leaves a gap."""

    x: Array
    y: Array
    colour: str
    label: str = ""
    """Its entry in the legend, if it has one."""
    faint: bool = False
    dashed: bool = False

    def thinned(self, most: int) -> Line:
        """About `most` points: the ends, and the extremes of each stretch, so spikes survive."""
        count = len(self.y)
        if count <= most:
            return self
        length = -(-count // max(1, most // 2))
        stretches = np.pad(self.y, (0, -count % length), "edge").reshape(-1, length)
        finite = np.isfinite(stretches)
        starts = np.arange(0, count, length)
        lows = starts + np.where(finite, stretches, np.inf).argmin(axis=1)
        highs = starts + np.where(finite, stretches, -np.inf).argmax(axis=1)
        kept = np.unique(np.concatenate([[0, count - 1], lows, highs]))
        return replace(self, x=self.x[kept], y=self.y[kept])


@dataclass(frozen=True)
class Chart:
    """One pair of axes, with steps along the bottom."""

    title: str
    lines: Sequence[Line]
    log: bool = False


def line(x: Any, y: Any, colour: str, label: str = "", **style: bool) -> Line:
    """A `Line` from any sequences."""
    return Line(np.asarray(x, float), np.asarray(y, float), colour, label, **style)


def fitted(title: str, lines: Sequence[Line]) -> Chart:
    """A chart whose axis is logarithmic if its values call for it."""
    values = np.concatenate([[], *(each.y for each in lines)])
    values = values[np.isfinite(values)]
    if values.size and values.min() >= 0 and 0 < np.median(values) < values.max() / _SQUASHED:
        return Chart(title, [replace(each, y=positive(each.y)) for each in lines], log=True)
    return Chart(title, lines)


def curves(runs: Mapping[str, History]) -> list[Chart]:
    """A chart for the loss and for each metric. Several runs are overlaid, a colour for each."""
    known = dict.fromkeys(name for history in runs.values() for name in history)
    names = [name for name in known if not (name.startswith("val_") and name[4:] in known)]
    return [fitted(name, list(_curve_lines(runs, name))) for name in names]


def _curve_lines(runs: Mapping[str, History], name: str) -> Iterator[Line]:
    for (label, history), colour in zip(runs.items(), colours(len(runs)), strict=True):
        if name not in history:
            continue
        alone, values = len(runs) == 1, np.array(history.steps.get(name, ()), float)
        label = "training" if alone else label
        averaged = 1 < len(history.epoch_ends) < len(values)
        from_a_log = bool(history.epoch_ends) and not len(values)  # it has only epochs
        if not from_a_log:
            steps = np.arange(1, len(values) + 1)
            yield line(steps, values, colour, "" if averaged else label, faint=averaged)
        if averaged or from_a_log:
            middles = np.add([1, *history.epoch_ends[:-1]], history.epoch_ends) / 2
            yield line(middles, history[name], colour, label)
        if f"val_{name}" in history:
            held_out = line(history.epoch_ends, history[f"val_{name}"], colour, dashed=True)
            yield (
                replace(held_out, colour=palette.ORANGE, label="validation") if alone else held_out
            )


def by_layer(history: History, field: str, title: str, most_layers: int | None = None) -> Chart:
    """A line for each layer, from a field of `Statistics` such as "gradient_norms".

    Beyond `most_layers`, evenly spread layers stand for the rest.
    """
    measured = [getattr(statistics, field) for statistics in history.statistics]
    layers = list(dict.fromkeys(layer for values in measured[-1:] for layer in values))
    if most_layers and len(layers) > most_layers:
        layers = [layers[round(n)] for n in np.linspace(0, len(layers) - 1, most_layers)]
    named = layers if len(layers) <= 4 else [layers[0], layers[len(layers) // 2], layers[-1]]
    shades = colours(len(layers)) if named is layers else ramp(len(layers))
    steps, lines = [statistics.step for statistics in history.statistics], []
    for layer, colour in zip(layers, shades, strict=True):
        y = positive([values.get(layer, np.nan) for values in measured])
        lines.append(line(steps, y, colour, layer if layer in named else ""))
    return Chart(title, lines, log=True)


def shortened(labels: Sequence[str], room: int) -> list[str]:
    """Labels of at most `room` characters. What the long ones share at either end is cut first."""
    labels = [printable(label, 1000) for label in labels]
    long = list(dict.fromkeys(label for label in labels if len(label) > room))
    cut = long
    if len(cut) > 1:
        head = _shared(cut)
        cut = ["…" * bool(head) + label[head:] for label in cut]
    if len(cut) > 1 and max(map(len, cut)) > room:
        tail = _shared([label[::-1] for label in cut])
        cut = [label[: len(label) - tail] + "…" * bool(tail) for label in cut]
    half = max(1, (room - 1) // 2)
    cut = [x if len(x) <= room else f"{x[: room - 1 - half]}…{x[-half:]}" for x in cut]
    return [cut[long.index(label)] if label in long else label for label in labels]


def _shared(labels: Sequence[str]) -> int:
    """The length of the whole words that all labels start with."""
    return len(re.sub(r"[^\W_]*$", "", os.path.commonprefix(labels)))  # noqa: RUF071 (not paths)


def positive(values: Sequence[float] | Array) -> Array:
    """The values with NaN for those that a logarithmic axis cannot show."""
    array = np.asarray(values, float)
    return np.where(array > 0, array, np.nan)


def power(exponent: int) -> str:
    """The label of a power of ten, such as `0.01` or `1e-6`."""
    return f"{10.0**exponent:g}" if abs(exponent) <= 3 else f"1e{exponent}"


def colours(count: int) -> Sequence[str]:
    """Colours that are easy to tell apart, or a ramp when there are too many for that."""
    return palette.SERIES[:count] if count <= len(palette.SERIES) else ramp(count)


def ramp(count: int) -> list[str]:
    """Colours that show an order, such as that of layers."""
    places = np.linspace(0, len(_RAMP) - 1, count)
    channels = [np.interp(places, range(len(_RAMP)), channel) for channel in _RAMP.T]
    return ["#" + bytes(map(round, rgb)).hex() for rgb in zip(*channels, strict=True)]
