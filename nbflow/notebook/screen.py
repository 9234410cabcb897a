"""`InPlace`: the output of a live display, which stays live when its page is loaded again.

Frames are updates of one display, so a saved notebook has the last as plain HTML. But a page that
is reloaded gets no more of those updates. It does reconnect to widgets, so a run that lasts also
has an empty one. When a second view of that appears, it takes over and hides the stale display.
A page that was not saved before its reload has no such view, and is given one by its next cell.
"""

from __future__ import annotations

import time
import uuid
from collections import deque
from collections.abc import Sequence
from typing import Any

from IPython.display import DisplayHandle

from nbflow.notebook import page
from nbflow.viz.plots.frames import Bundle, LastFrame, remark

_SHORT_SECONDS = 1.0
"""A run that ends sooner needs no widget, and so does not wait for ipywidgets to load."""

_MOST_KEPT = 50
_kept: deque[Any] = deque()
"""The widgets of runs that have ended, for a page that was saved before their end."""

_UNFINISHED = remark("This was still running when the notebook was saved. It shows that moment.")


class InPlace:
    """A screen whose first frame makes an output, which later frames replace.

    `controls` are widgets to show above it.
    """

    def __init__(self, controls: Sequence[Any] = ()) -> None:
        self._controls, self._name = controls, f"nbflow-{uuid.uuid4().hex}"
        self._frames, self._widget, self._stand_in = (DisplayHandle() for _ in range(3))
        self._on_page, self._began = bool(page.cell_id()), time.monotonic()
        self._frame: Bundle = {}
        self._mirror: Any = None
        self._views = 0
        self._pages: set[str | None] = set()
        """Those that have been given a view of the widget, or have made one themselves."""

    def __call__(self, frame: Bundle) -> None:
        first, self._frame = not self._frame, frame
        if first:
            self.show()
        else:
            self._frames.update(self._marked(), raw=True)
        lasts = time.monotonic() > self._began + _SHORT_SECONDS and not isinstance(frame, LastFrame)
        if self._on_page and lasts and not self._mirror:
            self._show_widget()
        self._reflect()
        if isinstance(frame, LastFrame) and self._mirror:
            self._close()

    def show(self) -> None:
        """Make the outputs, in the cell that is running."""
        if self._controls:
            self._show_widget()
        self._frames.display(self._marked(), raw=True)

    def follow_the_page(self) -> None:
        """Show the display in the cell that is running, if that cell's page has lost it."""
        now = page.identity()
        if self._mirror and now and now not in self._pages:
            self._pages.add(now)
            if self._views < len(self._pages):
                self._display_widget()
                self._frames.display(self._marked(), raw=True)

    def _close(self) -> None:
        """Leave no widget in the saved notebook but the controls, and no word of running."""
        nothing = {"text/html": ""}
        self._widget.update(self._view | nothing if self._controls else nothing, raw=True)
        if self._on_page:
            self._stand_in.update(page.stand_in("") if self._controls else nothing, raw=True)
        _kept.append(self._mirror)
        if len(_kept) > _MOST_KEPT:
            _kept.popleft().close()

    def _marked(self) -> Bundle:
        html = f'<div class="{self._name}">{self._frame["text/html"]}</div>'
        return self._frame | {"text/html": html}

    def _show_widget(self) -> None:
        import ipywidgets

        self._views, self._pages = 0, {page.identity()}
        layout = {"display": "none", "margin": "0"}
        self._mirror = ipywidgets.HTML(_view_count=0, layout=layout)
        self._mirror.observe(self._count_views, "_view_count")
        box = ipywidgets.VBox([*self._controls, self._mirror]) if self._controls else self._mirror
        # Without controls there is no text, which nbval would expect of a faster run too.
        text = {"text/plain": "<Pause, Stop and the learning rate>"} if self._controls else {}
        self._view = page.widget_view(box) | text
        self._display_widget()

    def _display_widget(self) -> None:
        self._widget.display(self._view | {"text/html": _UNFINISHED}, raw=True)
        if self._on_page:
            self._stand_in.display(page.stand_in(_UNFINISHED), raw=True)

    def _count_views(self, change: Any) -> None:
        self._views += change.new > change.old
        self._reflect()

    def _reflect(self) -> None:
        if self._views > 1:
            self._mirror.layout.display = "block"
            self._mirror.value = (
                f"<style>.{self._name}{{display:none}}</style>"
                f'<div class="jp-RenderedHTMLCommon">{self._frame["text/html"]}</div>'
            )
