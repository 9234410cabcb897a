"""Showing a fit in its cell: one output that updates in place, and buttons for a background fit."""

from __future__ import annotations

import math
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import DisplayHandle, display

from nbflow.sweeps.displays import set_screens
from nbflow.train.monitoring.events import Progress, set_default_watcher
from nbflow.train.trainer import Trainer
from nbflow.viz.plots.frames import Bundle
from nbflow.viz.plots.live_fit import LiveFit

_DECADES = 3
"""How far the slider reaches to either side of the learning rate that a fit starts with."""


def install(shell: InteractiveShell) -> None:
    """Show every fit live. A terminal cannot, and keeps the text bar."""
    if hasattr(shell, "kernel"):
        set_default_watcher(CellWatcher)
        set_screens(InPlace)


class InPlace:
    """A screen whose first frame makes an output, which later frames replace."""

    def __init__(self) -> None:
        self._handle: DisplayHandle | None = None

    def __call__(self, frame: Bundle) -> None:
        if self._handle is None:
            self._handle = display(frame, raw=True, display_id=True)
        else:
            self._handle.update(frame, raw=True)


class CellWatcher(LiveFit):
    """Shows a fit in its cell, with buttons if it is in the background, where clicks arrive."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer, InPlace())
        self.buttons: Buttons | None = None

    def start(self, progress: Progress) -> None:
        if progress.background:
            self.buttons = Buttons(self.trainer)
            display(self.buttons.bundle(), raw=True)
        super().start(progress)

    def update(self, progress: Progress) -> None:
        super().update(progress)
        if self.buttons:
            self.buttons.follow(progress)


class Buttons:
    """Pause, Stop and the learning rate. A click only leaves a request, and never waits."""

    def __init__(self, trainer: Trainer) -> None:
        import ipywidgets  # it takes a moment, and most fits have no buttons

        self._trainer, self._paused = trainer, False
        rate = trainer.learning_rate
        middle = round(math.log10(rate or 1e-3))
        self.pause = ipywidgets.Button(description="Pause", icon="pause")
        self.stop = ipywidgets.Button(description="Stop", icon="stop")
        self.slider = ipywidgets.FloatLogSlider(
            rate or 10.0 ** (middle - _DECADES),
            min=middle - _DECADES,
            max=middle + _DECADES,
            step=0.1,
            description="learning rate",
            readout_format=".2g",
            style={"description_width": "initial"},
            layout={"width": "380px", "margin": "2px 0 2px 16px"},
        )
        self._row = ipywidgets.HBox([self.pause, self.stop, self.slider])
        self.pause.on_click(self._pause_or_resume)
        self.stop.on_click(lambda button: trainer.stop(wait=False))
        self.slider.observe(lambda change: trainer.set_learning_rate(change.new), "value")

    def bundle(self) -> dict[str, Any]:
        """The widgets, and what stands for them where there is no kernel."""
        return self._row._repr_mimebundle_() | {
            "text/plain": "<Pause, Stop and the learning rate>",
            "text/html": "<i>Pause, Stop and the learning rate show here while this runs.</i>",
        }

    def follow(self, progress: Progress) -> None:
        """Show the state of the fit, which code may have changed too."""
        self._paused = progress.status == "paused"
        self.pause.description, self.pause.icon = (
            ("Resume", "play") if self._paused else ("Pause", "pause")
        )
        for widget in self._row.children:
            widget.disabled = progress.status not in ("running", "paused")

    def _pause_or_resume(self, button: object) -> None:
        if self._paused:
            self._trainer.resume()
        else:
            self._trainer.pause(wait=False)
