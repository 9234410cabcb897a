"""One frame of a live display (headline, bar and charts), and how often to draw one."""

from __future__ import annotations

import html
import time
from collections.abc import Callable, Sequence

from nbflow.viz import palette
from nbflow.viz.markup import embed, printable
from nbflow.viz.plots.chart_svg import charts_svg
from nbflow.viz.plots.charts import Chart

Bundle = dict[str, str]
"""One output, by MIME type."""

Screen = Callable[[Bundle], None]
"""Shows a frame in place of the one before."""

_SHARE = 0.02
"""Of the run's time, for drawing."""


class LastFrame(Bundle):
    """The frame after which a screen gets no more."""


class Pacer:
    """Draws as often as the cost of the last frame allows."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._start = self._due = clock()

    def draw(self, frame: Callable[[], None], *, force: bool = False) -> None:
        """Call `frame` if it is time to."""
        before = self._clock()
        if force or before >= self._due:
            frame()
            now = self._clock()
            # Late in a long run a frame shows little that is new, and still crosses the network.
            calm = min(max((now - self._start) / 60, 0.15), 2)
            self._due = now + max(calm, (now - before) / _SHARE)


def frame(
    text: str,
    headline: str,
    share_done: float,
    charts: Sequence[Chart],
    below: str,
    steps: int | None = None,
) -> Bundle:
    """A whole frame. `below` is HTML.

    nbval compares a display's first frame with its saved last one, so `text` stays the same.
    """
    picture = embed(charts_svg(charts, steps), text) if charts else ""
    markup = (
        '<div class="nbflow-live" style="max-width:900px">'
        f"<div>{html.escape(headline)}</div>"
        f'<div style="height:4px;margin:4px 0 8px;background-color:rgba(128,128,128,.3)">'
        f'<div style="height:4px;width:{share_done:.1%};background-color:{palette.SKY}"></div>'
        f"</div>{picture}{below}</div>"
    )
    return {"text/plain": text, "text/html": markup}


def remark(text: str, colour: str = palette.LINE) -> str:
    """HTML for a sentence or a message of several lines, with a coloured rule beside it."""
    lines = "<br>".join(html.escape(printable(line, 400)) for line in text.splitlines()[:30])
    style = f"margin:6px 0;padding-left:8px;white-space:pre-wrap;border-left:3px solid {colour}"
    return f'<div style="{style}">{lines}</div>'


def text_block(text: str) -> str:
    """HTML for printed text. A long one scrolls, and starts at its end."""
    lines = "\n".join(html.escape(printable(line, 2000)) for line in text.expandtabs().splitlines())
    return (
        '<div style="display:flex;flex-direction:column-reverse;max-height:16em;overflow:auto">'
        '<pre class="mathjax_ignore" style="margin:4px 0;padding:0;white-space:pre-wrap;'
        f'background-color:transparent">{lines}</pre></div>'
    )


def duration(seconds: float) -> str:
    """A time as text, such as `4.2 s`, `3 min 05 s` or `2 h 10 min`."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{seconds:.1f} s"
