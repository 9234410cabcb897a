"""The base class of the widgets, which also show as plain HTML."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import ipywidgets

_WIDGET = "application/vnd.jupyter.widget-view+json"


class Interactive:
    """An output that shows as a widget, or as its own HTML without a kernel or trust."""

    @cached_property
    def widget(self) -> ipywidgets.Widget:
        """The controls and the picture, to place among other widgets."""
        return self._build()

    def _build(self) -> ipywidgets.Widget:
        raise NotImplementedError

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {_WIDGET: self.widget._repr_mimebundle_()[_WIDGET]}


def screen() -> ipywidgets.HTML:
    """A widget for a picture, in which a wide one scrolls."""
    return ipywidgets.HTML(layout={"width": "100%", "margin": "0"})
