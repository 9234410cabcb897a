"""The live display of a fit: progress, curves, gradient norms and flags."""

from __future__ import annotations

import re
from typing import Any

from nbflow.ir.errors import NonFiniteError
from nbflow.train.monitoring.events import Progress, Watcher
from nbflow.train.monitoring.history import History
from nbflow.train.trainer import Trainer
from nbflow.viz import palette
from nbflow.viz.plots import charts
from nbflow.viz.plots.frames import (
    Bundle,
    LastFrame,
    Pacer,
    Screen,
    duration,
    frame,
    remark,
    text_block,
)

_UNDER_WAY = ("running", "paused")
_MOST_CURVES = 8
_MOST_LAYERS = 24
_MOST_PRINTED = 20_000
"""Characters of a background fit's prints that are kept."""


class LiveFit(Watcher):
    """Watches a fit, and sends frames of its progress to `screen`."""

    def __init__(self, trainer: Trainer, screen: Screen) -> None:
        super().__init__(trainer)
        self.screen, self._pacer = screen, Pacer()
        self._notes: list[str] = []
        self._shown: dict[int, str] = {}
        self._printed = ""

    def start(self, progress: Progress) -> None:
        self.progress = progress
        self._pacer.draw(self._draw, force=True)

    def note(self, text: str) -> None:
        if self.progress.background:  # a print would land in whichever cell is running
            self._notes.append(text)
        else:
            print(text)

    def show(self, key: int, content: Any) -> None:
        from nbflow.viz.plots.showing import as_html  # it needs matplotlib, which curves do not

        self._shown[key] = as_html(content)

    def printed(self, text: str) -> None:
        """Add to the text below the curves. A carriage return starts its line again."""
        self._printed += text
        if "\r" in text:
            self._printed = re.sub(r"(?m)^.*\r(?=[^\r\n])", "", self._printed)
        if len(self._printed) > 1.1 * _MOST_PRINTED:
            self._printed = "(earlier text is left out)\n" + self._printed[-_MOST_PRINTED:]

    def update(self, progress: Progress) -> None:
        changed, self.progress = progress.status != self.progress.status, progress
        self._pacer.draw(self._draw, force=changed)

    def end(self, progress: Progress) -> None:
        self.update(progress)  # its status is new, so it is drawn

    def _draw(self) -> None:
        parts = [*self._shown.values(), *[text_block(self._printed)] * bool(self._printed)]
        more = "".join(f"<div>{part}</div>" for part in parts)
        bundle = fit_frame(self.trainer.history, self.progress, self._notes, more)
        self.screen(bundle if self.progress.status in _UNDER_WAY else LastFrame(bundle))


def fit_frame(history: History, progress: Progress, notes: list[str], more: str = "") -> Bundle:
    """One frame, with the HTML `more` below its curves, which cover earlier fits too."""
    curves = charts.curves({"": history})
    norms = charts.by_layer(history, "gradient_norms", "gradient norm", _MOST_LAYERS)
    below = [remark(flag, palette.ORANGE) for flag in history.flags] + [*map(remark, notes)]
    if curves[_MOST_CURVES:]:
        below.append(remark(f"nf.plot_curves shows {len(curves) - _MOST_CURVES} more metrics."))
    if progress.background and progress.status == "failed":  # no traceback will show it
        below.append(_failure(progress.error))
    running = progress.status in _UNDER_WAY
    taken = len(history.batch_sizes)
    # The axes leave room for the steps to come, but never so much that the curves are a sliver.
    room = min(progress.steps - progress.step, taken) if running and progress.steps else 0
    done = progress.step / progress.steps if progress.steps else float(not running)
    return frame(
        f"<Live curves of {', '.join(history.steps)} and gradient norms>",
        _headline(history, progress),
        done,
        [*curves[:_MOST_CURVES], norms],
        more + "".join(below),
        taken + room,
    )


def _failure(error: BaseException | None) -> str:
    message = remark(f"{type(error).__name__}: {error}", palette.RED)
    if not (isinstance(error, NonFiniteError) and hasattr(error, "step")):
        return message
    from nbflow.viz.graph.drawing import draw  # it needs Graphviz, which curves do not

    return message + draw(error)._repr_html_()


def _headline(history: History, progress: Progress) -> str:
    parts = [
        progress.status.capitalize(),
        _of("epoch", progress.epoch, progress.epochs),
        _of("step", progress.step, progress.steps),
        duration(progress.elapsed),
    ]
    if progress.status == "running" and progress.eta is not None:
        parts.append(f"{duration(progress.eta)} left")
    if progress.scheduled_rate is not None:
        parts.append(f"scheduled rate {progress.scheduled_rate:.3g}")
    losses = ((name, history.steps[name]) for name in history.losses)
    latest = ", ".join(f"{name} {values[-1]:.4g}" for name, values in losses if values)
    return " · ".join(filter(None, [*parts, history.summary() or latest]))


def _of(noun: str, done: int, total: int | None) -> str:
    return f"{noun} {done:,}" + ("" if total is None else f"/{total:,}")
