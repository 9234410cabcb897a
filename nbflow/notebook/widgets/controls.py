"""What the widgets around pictures share."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import ipywidgets

_WIDGET = "application/vnd.jupyter.widget-view+json"


class Interactive:
    """Shows as a widget, and as its own HTML where there is no kernel or no trust."""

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
