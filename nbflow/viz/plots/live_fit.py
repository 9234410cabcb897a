"""The live display of a fit: progress, curves, gradient norms and flags."""

from __future__ import annotations

from nbflow.ir.errors import NonFiniteError
from nbflow.train.monitoring.events import Progress, Watcher
from nbflow.train.monitoring.history import History
from nbflow.train.trainer import Trainer
from nbflow.viz import palette
from nbflow.viz.plots import charts
from nbflow.viz.plots.frames import Bundle, Pacer, Screen, duration, frame, remark

_MOST_CURVES = 8
_MOST_LAYERS = 24


class LiveFit(Watcher):
    """Watches a fit, and sends frames of its progress to `screen`."""

    def __init__(self, trainer: Trainer, screen: Screen) -> None:
        super().__init__(trainer)
        self._screen, self._pacer = screen, Pacer()
        self._notes: list[str] = []

    def start(self, progress: Progress) -> None:
        self._progress = progress
        self._pacer.draw(self._show, force=True)

    def note(self, text: str) -> None:
        if self._progress.background:  # a print would land in whichever cell is running
            self._notes.append(text)
        else:
            print(text)

    def update(self, progress: Progress) -> None:
        changed, self._progress = progress.status != self._progress.status, progress
        self._pacer.draw(self._show, force=changed)

    def end(self, progress: Progress) -> None:
        self.update(progress)  # its status is new, so it is drawn

    def _show(self) -> None:
        self._screen(fit_frame(self.trainer.history, self._progress, self._notes))


def fit_frame(history: History, progress: Progress, notes: list[str]) -> Bundle:
    """One frame. Its curves cover the whole history, earlier fits included."""
    curves = charts.curves({"": history})
    norms = charts.by_layer(history, "gradient_norms", "gradient norm", _MOST_LAYERS)
    below = [remark(flag, palette.ORANGE) for flag in history.flags] + [*map(remark, notes)]
    if curves[_MOST_CURVES:]:
        below.append(remark(f"nf.plot_curves shows {len(curves) - _MOST_CURVES} more metrics."))
    if progress.background and progress.status == "failed":  # no traceback will show it
        below.append(_failure(progress.error))
    running = progress.status in ("running", "paused")
    taken = len(history.batch_sizes)
    # The axes leave room for the steps to come, but never so much that the curves are a sliver.
    room = min(progress.steps - progress.step, taken) if running and progress.steps else 0
    done = progress.step / progress.steps if progress.steps else float(not running)
    return frame(
        f"<Live curves of {', '.join(history.steps)} and gradient norms>",
        _headline(history, progress),
        done,
        [*curves[:_MOST_CURVES], norms],
        "".join(below),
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
    latest = "".join(f"loss {loss:.4g}" for loss in history.steps["loss"][-1:])
    return " · ".join(filter(None, [*parts, history.summary() or latest]))


def _of(noun: str, done: int, total: int | None) -> str:
    return f"{noun} {done:,}" + ("" if total is None else f"/{total:,}")
