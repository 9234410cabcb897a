"""Charts as SVG, for live displays.

matplotlib takes a tenth of a second for a frame, and is not safe in a thread that trains beside
the user's own plotting. This takes milliseconds, and its colours follow the page's theme.
"""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbflow.ir.types import Array
from nbflow.viz import palette
from nbflow.viz.markup import printable
from nbflow.viz.plots.charts import Chart, Line, power, shortened

_COLUMNS = 3
_WIDTH, _HEIGHT = 300, 225
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 282, 44, 190
_LETTER = 5.8
"""The width of an average character of a legend."""

_MOST_POINTS = 3600
"""In a whole picture, which keeps a saved frame under 200 kB."""


class _Axis(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]

    def pixels(self, values: Array | float, start: int, end: int) -> Array:
        return start + (np.asarray(values) - self.low) / (self.high - self.low) * (end - start)


def charts_svg(charts: Sequence[Chart], steps: int | None = None) -> str:
    """The charts in rows. Their axes reach to `steps`, so curves grow into a fixed frame."""
    width = _WIDTH * min(len(charts), _COLUMNS)
    height = _HEIGHT * math.ceil(len(charts) / _COLUMNS)
    points = min(_MOST_POINTS // max(1, sum(len(chart.lines) for chart in charts)), _RIGHT - _LEFT)
    panels = (
        f'<g transform="translate({n % _COLUMNS * _WIDTH} {n // _COLUMNS * _HEIGHT})">'
        f"{''.join(_panel(chart, steps or 1, points))}</g>"
        for n, chart in enumerate(charts)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="{palette.FONT}" font-size="11">'
        f'<rect width="{width}" height="{height}" fill="{palette.PAPER}"/>{"".join(panels)}</svg>'
    )


def _panel(chart: Chart, steps: int, points: int) -> Iterator[str]:
    lines = [line.thinned(points) for line in chart.lines]
    # Clipping keeps the span of an axis finite.
    heights = [np.where(np.isfinite(n.y), n.y.clip(-1e300, 1e300), np.nan) for n in lines]
    heights = [np.log10(y) for y in heights] if chart.log else heights
    last = max([steps, *(line.x[-1] for line in lines if len(line.x))])
    across = _Axis(0, last, {tick: _count(tick) for tick in _ticks(0, last, least=1)})
    up = _value_axis(np.concatenate([[], *heights]), chart.log)
    yield _text(_LEFT, 16, printable(chart.title, 34), f'fill="{palette.INK}" font-size="13"')
    yield from _legend([line for line in lines if line.label])
    yield from _grid(across, up)
    for line, y in sorted(zip(lines, heights, strict=True), key=lambda pair: not pair[0].faint):
        path = _path(across.pixels(line.x, _LEFT, _RIGHT), up.pixels(y, _BOTTOM, _TOP))
        yield f'<path d="{path}" {_stroke(line, dot=path.count(",") == 1)}/>'


def _value_axis(values: Array, log: bool) -> _Axis:
    """For a logarithmic axis, `values` and the result are in powers of ten."""
    values = values[np.isfinite(values)]
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    margin = (high - low) * 0.04
    if margin <= max(1e-7 * abs(high), 1e-300):
        margin = abs(high) * 0.1 or 1
    low, high = low - margin, high + margin
    if not log:
        return _Axis(low, high, {tick: f"{tick:.7g}" for tick in _ticks(low, high)})
    if high - low < 2:
        low, high = math.floor(low), math.ceil(high)
    return _Axis(low, high, {tick: power(round(tick)) for tick in _ticks(low, high, least=1)})


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Up to six round numbers, at least `least` apart."""
    rough = max((high - low) / 5.5, least)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    return [n * gap for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _count(steps: float) -> str:
    scale, suffix = (1e6, "M") if steps >= 1e6 else (1e3, "k") if steps >= 1e3 else (1, "")
    return f"{steps / scale:g}{suffix}"


def _grid(across: _Axis, up: _Axis) -> Iterator[str]:
    rows = {float(up.pixels(tick, _BOTTOM, _TOP)): text for tick, text in up.ticks.items()}
    rules = "".join(f"M{_LEFT} {y:.1f}H{_RIGHT}" for y in rows)
    yield f'<path d="{rules}" stroke="{palette.GRID}" stroke-width=".6"/>'
    yield f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="{palette.LINE}"/>'
    yield f'<g fill="{palette.MUTED}" text-anchor="end">'
    yield from (_text(_LEFT - 5, y + 4, text) for y, text in rows.items())
    yield f'</g><g fill="{palette.MUTED}" text-anchor="middle">'
    for tick, text in across.ticks.items():
        yield _text(float(across.pixels(tick, _LEFT, _RIGHT)), _BOTTOM + 14, text)
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 28, "step") + "</g>"


def _legend(lines: Sequence[Line]) -> Iterator[str]:
    left = float(_LEFT)
    room = int(((_WIDTH - _LEFT) / max(1, len(lines)) - 20) / _LETTER)
    for line, label in zip(lines, shortened([line.label for line in lines], room), strict=True):
        yield f'<path d="M{left:.0f} 30h11" {_stroke(line)}/>'
        yield _text(left + 15, 34, label, f'fill="{palette.MUTED}"')
        left += 22 + _LETTER * len(label)


def _path(x: Array, y: Array) -> str:
    """Each unbroken stretch starts with a move, and a step of no length that shows a lone point."""
    parts, joined = [], False
    for across, up in zip(x.tolist(), y.tolist(), strict=True):
        if not math.isnan(up):
            parts.append(f" {across:.1f},{up:.1f}" if joined else f"M{across:.1f},{up:.1f}h0L")
        joined = not math.isnan(up)
    return "".join(parts).replace("LM", "M").removesuffix("L")


def _stroke(line: Line, dot: bool = False) -> str:
    width = 5 if dot else 1 if line.faint else 1.7
    return (
        f'fill="none" stroke="{line.colour}" stroke-width="{width}" '
        'stroke-linecap="round" stroke-linejoin="round"'
        + (' stroke-opacity=".35"' if line.faint else "")
        + (' stroke-dasharray="4 3"' if line.dashed else "")
    )


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{html.escape(text)}</text>'
