"""The controls of a background fit: Pause, Stop and the learning rate."""

from __future__ import annotations

import math
import weakref
from typing import Any

import ipywidgets

from nbflow.train.trainer import Trainer

_DECADES = 3
"""How far the slider reaches to either side of the learning rate."""


class Buttons:
    """The widgets, in `row`. A click only leaves a request, and never waits."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = weakref.proxy(trainer)  # widgets are never collected
        self._paused, self._rate = False, math.nan
        self.pause = ipywidgets.Button(description="Pause", icon="pause")
        self.stop = ipywidgets.Button(description="Stop", icon="stop")
        middle = round(math.log10(trainer.learning_rate or 1e-3))
        self.slider = ipywidgets.FloatLogSlider(
            10.0**middle,
            min=middle - _DECADES,
            max=middle + _DECADES,
            step=0.1,
            description="learning rate",
            readout_format=".2g",
            style={"description_width": "initial"},
            layout={"width": "380px", "max_width": "95%", "margin": "2px 0 2px 8px"},
        )
        parts = [self.pause, self.stop, self.slider]
        self.row = ipywidgets.HBox(parts, layout={"flex_flow": "row wrap"})
        self.show_rate(trainer.learning_rate)
        self.pause.on_click(self._pause_or_resume)
        self.stop.on_click(lambda button: self._trainer.stop(wait=False))
        self.slider.observe(self._slid, "value")

    def show_status(self, status: str) -> None:
        """Show the state of the fit, which code may have changed too."""
        self._paused = status == "paused"
        self.pause.description, self.pause.icon = (
            ("Resume", "play") if self._paused else ("Pause", "pause")
        )
        for widget in self.row.children:
            widget.disabled = status not in ("running", "paused")

    def show_rate(self, rate: float) -> None:
        """Move the slider to a rate that code has set, and widen its range if need be."""
        if math.isclose(rate, self._rate, rel_tol=1e-5):
            return
        slider, self._rate = self.slider, rate or 10.0**self.slider.min
        if not slider.min <= (power := math.log10(self._rate)) <= slider.max:
            slider.min = min(slider.min, math.floor(power) - 1)
            slider.max = max(slider.max, math.ceil(power) + 1)
        slider.description = "learning rate" + " (now 0)" * (not rate)
        slider.value = self._rate

    def _slid(self, change: Any) -> None:
        if not math.isclose(change.new, self._rate, rel_tol=1e-5):
            self._rate, self.slider.description = change.new, "learning rate"
            self._trainer.set_learning_rate(change.new)

    def _pause_or_resume(self, button: object) -> None:
        if self._paused:
            self._trainer.resume()
        else:
            self._trainer.pause(wait=False)
