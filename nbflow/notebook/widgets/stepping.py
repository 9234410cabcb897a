"""`nf.backprop`: a slider that steps through the forward and the backward pass."""

from __future__ import annotations

from typing import Any

import ipywidgets

from nbflow.notebook.widgets.controls import Interactive, screen
from nbflow.ops.core.tensor import Tensor
from nbflow.runtime.session import Session
from nbflow.runtime.step import Feeds
from nbflow.viz.backprop.passes import Passes


class Backprop(Interactive, Passes):
    """The slider and picture of `nf.backprop`. Printing it gives every step as text."""

    def _build(self) -> ipywidgets.Widget:
        last = len(self.steps) - 1
        slider = ipywidgets.IntSlider(0, 0, last, description="Step", layout={"width": "26em"})
        slider.style.description_width = "initial"
        play = ipywidgets.Play(value=0, max=last, interval=1500, show_repeat=False)
        ipywidgets.jslink((play, "value"), (slider, "value"))
        shown = screen()

        def show(change: Any = None) -> None:
            shown.value = self.html(slider.value)

        slider.observe(show, "value")
        show()
        row = ipywidgets.HBox([slider, play], layout={"flex_flow": "row wrap"})
        return ipywidgets.VBox([row, shown])


def backprop(loss: Tensor, feeds: Feeds | None = None, session: Session | None = None) -> Backprop:
    """A slider through the forward and then the backward pass of a scalar, one node at a time.

    Each step shows the node's local rule and its numbers. It changes no variable.

    >>> a = nf.variable(3.0, name="a")
    >>> nf.backprop(a * a + 1).steps[-1].lines[-1]
    'grad(a) += grad(v1) * a = 1 * 3 = 3, which makes 6'
    """
    return Backprop(loss, feeds, session)
