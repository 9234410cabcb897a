"""Showing a sweep while it runs: an overlay and a table in a notebook, or else a text bar."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence

from tqdm import tqdm

from nbflow.sweeps.table import Row, table_html, tally
from nbflow.sweeps.trials import Curves, Trial, thin_curves
from nbflow.viz.plots import charts
from nbflow.viz.plots.frames import LastFrame, Pacer, Screen, duration, frame

_MOST_CHARTS = 6
_MOST_CURVES = 100

_new_screen: Callable[[], Screen] | None = None


def set_screens(factory: Callable[[], Screen] | None) -> None:
    """Show every sweep from now on live, on a screen from `factory`. `None` means the text bar."""
    global _new_screen
    _new_screen = factory


def new_display(trials: Sequence[Trial]) -> Display:
    return _Bar(trials) if _new_screen is None else _Overlay(trials, _new_screen())


class _Bar:
    def __init__(self, trials: Sequence[Trial]) -> None:
        self.trials = trials
        interval = 0.1 if sys.stderr.isatty() else 5
        self._bar = tqdm(total=len(trials), unit="trial", mininterval=interval)

    def show(self, last: bool = False) -> None:
        self._bar.set_postfix_str(tally(self.trials), refresh=False)
        self._bar.update(sum(t.status in ("finished", "failed") for t in self.trials) - self._bar.n)
        if last:
            self._bar.close()


class _Overlay:
    def __init__(self, trials: Sequence[Trial], screen: Screen) -> None:
        self.trials = trials
        self._screen, self._pacer, self._began = screen, Pacer(), time.perf_counter()

    def show(self, last: bool = False) -> None:
        self._pacer.draw(lambda: self._draw(last), force=last)

    def _draw(self, last: bool) -> None:
        rows, runs, done = [], [], 0.0
        for trial, colour in zip(self.trials, charts.colours(len(self.trials)), strict=True):
            news = trial.report
            curves = news.get("curves", {}) if trial.history is None else thin_curves(trial.history)
            share = news.get("done", 0.0) if trial.status != "finished" else 1.0
            done += 1.0 if trial.status == "failed" else share
            status = trial.status + f",\N{NO-BREAK SPACE}{share:.0%}" * (trial.status == "running")
            latest = {name: values[-1] for name, (_, values) in curves.items() if values}
            rows.append(Row(trial, status, trial.results or latest, colour))
            if curves and trial.status != "failed":  # a divergence would flatten all the others
                runs.append((curves, colour))
        count = len(self.trials)
        headline = f"{tally(self.trials)} · {duration(time.perf_counter() - self._began)}"
        drawn = _overlays(runs[-_MOST_CURVES:])
        text = f"<Live sweep of {count} trials>"
        bundle = frame(text, headline, done / count, drawn, table_html(rows))
        self._screen(LastFrame(bundle) if last else bundle)


Display = _Bar | _Overlay
"""`show()` draws if a frame is due, and `show(last=True)` always."""


def _overlays(runs: Sequence[tuple[Curves, str]]) -> list[charts.Chart]:
    """A chart for each curve, with a line for each trial; on held-out data if there is some."""
    known = dict.fromkeys(name for curves, _ in runs for name in curves)
    names = [name for name in known if name == "loss" or f"val_{name}" not in known]
    return [
        charts.fitted(name, [charts.line(*c[name], colour) for c, colour in runs if name in c])
        for name in names[:_MOST_CHARTS]
    ]
