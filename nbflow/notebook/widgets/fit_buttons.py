"""The controls of a background fit: Pause, Stop and the learning rate."""

from __future__ import annotations

import math
import weakref
from typing import Any

import ipywidgets

from nbflow.train.trainer import Trainer

_STEP = 0.1
"""Of the slider, in powers of ten."""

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
            step=_STEP,
            description="learning rate",
            readout=False,
            style={"description_width": "initial"},
            layout={"width": "300px", "max_width": "95%", "margin": "2px 0 2px 8px"},
        )
        self.box = ipywidgets.FloatText(layout={"width": "110px"})
        """The exact rate, which can be typed too. The slider has only its stops."""
        parts = [self.pause, self.stop, self.slider, self.box]
        self.row = ipywidgets.HBox(parts, layout={"flex_flow": "row wrap"})
        self.show_rate(trainer.learning_rate)
        self.pause.on_click(self._pause_or_resume)
        self.stop.on_click(lambda button: self._trainer.stop(wait=False))
        self.slider.observe(self._slid, "value")
        self.box.observe(self._typed, "value")

    def show_status(self, status: str) -> None:
        """Show the state of the fit, which code may have changed too."""
        self._paused = status == "paused"
        self.pause.description, self.pause.icon = (
            ("Resume", "play") if self._paused else ("Pause", "pause")
        )
        for widget in self.row.children:
            widget.disabled = status not in ("running", "paused")

    def show_rate(self, rate: float) -> None:
        """Show the rate that is in force, and widen the slider's range if need be."""
        if math.isclose(rate, self._rate, rel_tol=1e-3):  # or a slider that is held would jump back
            return
        slider, self._rate = self.slider, float(f"{rate:.4g}")
        power = math.log10(self._rate) if rate else slider.min
        self._power = power
        if not slider.min <= power <= slider.max:
            slider.min = min(slider.min, math.floor(power) - 1)
            slider.max = max(slider.max, math.ceil(power) + 1)
        slider.value, self.box.value = self._rate or 10.0**power, self._rate

    def _slid(self, change: Any) -> None:
        # The page answers a rate between two stops with the nearer one, which nobody asked for.
        if abs(math.log10(change.new) - self._power) > 0.51 * _STEP:
            self._trainer.set_learning_rate(change.new)
            self._power, self._rate = math.log10(change.new), float(f"{change.new:.4g}")
            self.box.value = self._rate

    def _typed(self, change: Any) -> None:
        if not 0 <= change.new < math.inf:
            self.box.value = self._rate
        elif change.new != self._rate:
            self._trainer.set_learning_rate(change.new)
            self.show_rate(change.new)

    def _pause_or_resume(self, button: object) -> None:
        if self._paused:
            self._trainer.resume()
        else:
            self._trainer.pause(wait=False)
