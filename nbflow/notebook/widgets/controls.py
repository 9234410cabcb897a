"""The base class of the widgets, which also show as plain HTML."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import ipywidgets

from nbflow.notebook import page


class Interactive:
    """An output that shows as a widget, or as its own HTML without a kernel or trust."""

    @cached_property
    def widget(self) -> ipywidgets.Widget:
        """The controls and the picture, to place among other widgets."""
        return self._build()

    def _build(self) -> ipywidgets.Widget:
        raise NotImplementedError

    def _ipython_display_(self: Any) -> None:
        page.display_widget(self.widget, repr(self), self._repr_html_())


def screen() -> ipywidgets.HTML:
    """A widget for a picture, in which a wide one scrolls and text wraps."""
    return ipywidgets.HTML(layout={"width": "100%", "margin": "0", "display": "block"})
