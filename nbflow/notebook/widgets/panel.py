"""`device_panel`: the back end, the virtual devices and their memory, in widgets."""

from __future__ import annotations

import dataclasses
import html
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython

from nbflow.backends.cuda.cards import find_cards, with_priority_range
from nbflow.ir.errors import NbflowError
from nbflow.notebook import page
from nbflow.notebook.widgets import panel_report
from nbflow.notebook.widgets.controls import screen
from nbflow.notebook.widgets.panel_form import Form, Row, Section
from nbflow.runtime.config.device_config import DeviceConfig
from nbflow.runtime.session import Session, default_session
from nbflow.runtime.setup import PRECISIONS, Setup
from nbflow.support.units import MIB, show_bytes
from nbflow.viz.graph.outline.names import bound, user_namespace

_PENDING = "Not applied yet."
_SHARES = [n / 8 for n in range(1, 8)]
_TIGHT = {"description_width": "initial"}
_WRAP = {"flex_flow": "row wrap", "align_items": "center"}

_CHANGED = (
    "Nothing was applied, because the set-up had been changed elsewhere. The controls now show it."
)

_panels: deque[DevicePanel] = deque(maxlen=8)
"""The newest panels, which follow every change. Widgets are never collected, so they pile up."""


def device_panel(session: Session | None = None) -> DevicePanel:
    """Controls for a session's back end, precision, threads and devices, with its memory use.

    Apply calls `session.configure`, so the weights stay. The panel follows what later cells do.

    >>> nf.device_panel(nf.Session("cpu"))
    Devices of the cpu back end:
      cpu:0  no limit, priority 0
    """
    name = "nf.default_session()"
    if session is not None:
        names = (name for x, name in bound(user_namespace(), Session) if x is session)
        name = name if session is default_session() else next(names, "session")
    _panels.append(DevicePanel(session or default_session(), name))
    if (shell := get_ipython()) and _refresh_all not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _refresh_all)
    return _panels[-1]


def _refresh_all(result: Any = None) -> None:
    for panel in _panels:
        panel.refresh()


class DevicePanel(widgets.VBox):
    """The device panel. Its controls edit a `Form`; only Apply and Release touch the session."""

    def __init__(self, session: Session, name: str) -> None:
        self._session, self._name = session, name
        self._shown: Setup | None = None
        self._backend = _menu("back end", ["cpu", "gpu", "reference"], session.backend)
        self._precision = _menu("precision", PRECISIONS, session.precision)
        self._controls, self._status, self._report = widgets.VBox(), screen(), screen()
        buttons = [
            self._button("Apply", self._apply, button_style="primary"),
            self._button("Release", self._release, tooltip="Move the weights to the host"),
            self._button("Refresh", self.refresh, tooltip="Read the memory use again"),
        ]
        row = widgets.HBox(buttons, layout=_WRAP | {"margin": "8px 0 0 0"})
        super().__init__([self._controls, row, self._status, self._report])
        self.refresh()
        self._backend.observe(lambda change: self._attempt(self._change_backend), "value")
        self._precision.observe(lambda change: self._attempt(lambda: _PENDING), "value")

    def refresh(self) -> None:
        """Show the memory use. If code has changed the set-up, the controls follow."""
        if self._session.closed:
            self._report.value = "This session is closed."
            return
        if self._shown is not self._session.setup:
            self._shown = self._session.setup
            self._backend.value, self._precision.value = self._shown.backend, self._shown.precision
            self._start_form(self._shown.config)
            self._status.value = ""
        self._report.value = panel_report.as_html(self._session, self._name)

    def __repr__(self) -> str:
        return "<closed>" if self._session.closed else panel_report.as_text(self._session)

    def _ipython_display_(self, **options: Any) -> None:
        self.refresh()
        page.display_widget(self, repr(self), self._report.value)

    def _apply(self) -> str:
        if self._shown is not self._session.setup:
            self.refresh()
            return _CHANGED
        self._session.configure(
            self._backend.value, self._form.config(), precision=self._precision.value
        )
        self.refresh()
        _refresh_all()
        return "Applied. The variables have kept their values."

    def _release(self) -> str:
        self._session.release()
        self.refresh()
        return "Released. The variables wait on the host until the next step."

    def _change_backend(self) -> str:
        self._start_form(self._form.config())
        return _PENDING

    def _attempt(self, action: Callable[[], str | None]) -> None:
        """Run `action`, and show its text, warnings or error, which would go to a hidden log."""
        try:
            with warnings.catch_warnings(record=True) as told:
                warnings.simplefilter("always", UserWarning)
                text = "\n".join([action() or "", *(str(each.message) for each in told)])
            style = "opacity:0.8"
        except NbflowError as error:
            text, style = f"{type(error).__name__}: {error}", "color:var(--jp-error-color1,#b84a00)"
        self._status.value = (
            f'<div role="status" class="mathjax_ignore" style="white-space:pre-wrap;'
            f'line-height:18px;margin:4px 0;{style}">{html.escape(text.strip())}</div>'
        )

    def _start_form(self, config: DeviceConfig) -> None:
        setup, on_gpu = self._session.setup, self._backend.value == "gpu"
        visible = config.visible_gpus
        cards = [
            with_priority_range(card) if visible is None or card.number in visible else card
            for card in (find_cards() if on_gpu else ())
        ]
        self._form = Form(config, cards, setup.host, setup.site)
        self._draw()

    def _draw(self) -> None:
        form = self._form
        threads = widgets.IntSlider(form.threads, 1, form.most_threads, layout={"width": "220px"})
        soft = widgets.Checkbox(form.soft_placement, indent=False, layout={"width": "auto"})
        top = [
            self._backend,
            self._precision,
            self._bound(threads, "threads", form, "threads"),
            self._bound(soft, "soft placement", form, "soft_placement"),
        ]
        lines = [widgets.HBox(top, layout=_WRAP)]
        for section in form.sections:
            add = self._button("Add device", lambda s=section: self._add(s), icon="plus")
            title = widgets.HTML(f"<b>{html.escape(section.title)}</b>")
            title.layout.margin = "2px 12px 2px 2px"
            lines.append(widgets.HBox([title, add], layout={"margin": "6px 0 0 0"}))
            lines += [self._line(section, name, row) for name, row in form.named_rows(section)]
        self._controls.children = lines

    def _line(self, section: Section, name: str, row: Row) -> widgets.HBox:
        least = max(0, row.priority)
        priority = widgets.IntSlider(row.priority, section.most_urgent, least)
        priority.layout.width, priority.tooltip = "220px", "A lower number is more urgent"
        parts = [
            widgets.Label(name, layout={"width": "48px"}),
            *self._memory(section, row),
            self._bound(priority, "priority", row, "priority"),
        ]
        if section.card:
            stops = sorted({*_SHARES, row.share or _SHARES[0]})
            parts.append(self._choice("share", stops, _percent, row, "share", 140))
        remove = self._button("Remove", lambda: self._remove(section, row))
        remove.disabled = len(section.rows) == 1
        return widgets.HBox([*parts, remove], layout=_WRAP)

    def _add(self, section: Section) -> str:
        section.rows.append(dataclasses.replace(section.rows[-1], share=None))
        self._draw()
        return _PENDING

    def _remove(self, section: Section, row: Row) -> str:
        section.rows = [other for other in section.rows if other is not row]
        self._draw()
        return _PENDING

    def _memory(self, section: Section, row: Row) -> list[Any]:
        """A slider for a device's limit, and a box in which to type one."""
        whole = "the rest" if len(section.rows) > 1 else "no limit"

        def typed(change: Any) -> None:
            row.typed = change.new
            with suppress(NbflowError):  # it may be half typed. Apply says what is wrong with it
                wanted = row.limit_mb = row.wanted_mb()
                slider.unobserve(slid, "value")
                slider.options = [*section.limits(row), 0]
                slider.value = wanted or 0
                slider.observe(slid, "value")
            self._attempt(lambda: _PENDING)

        def slid(change: Any) -> None:
            box.value = ""

        def text(mb: float) -> str:
            return show_bytes(mb * MIB) if mb else whole

        choice = self._choice("memory", section.limits(row), text, row, "limit_mb", 250)
        slider = choice.children[0]
        box = widgets.Text(row.typed, placeholder="or type MiB", layout={"width": "100px"})
        box.observe(typed, "value")
        slider.observe(slid, "value")
        return [choice, box]

    def _choice(
        self, label: str, stops: list[float], text: Any, row: Row, field: str, width: int
    ) -> widgets.HBox:
        """A slider with one more stop, 0, which stands for `None`.

        A label shows `text(value)`. The slider's own read-out can be typed into, to no effect.
        """
        value, layout = getattr(row, field) or 0, {"width": f"{width}px"}
        slider = widgets.SelectionSlider(
            options=[*stops, 0], value=value, readout=False, layout=layout
        )
        shown = widgets.Label(layout={"width": "64px", "margin": "2px 0 2px 10px"})
        widgets.dlink((slider, "value"), (shown, "value"), text)
        self._bound(slider, label, row, field, lambda chosen: chosen or None)
        return widgets.HBox([slider, shown])

    def _bound(
        self, widget: Any, label: str, owner: object, field: str, read: Any = lambda value: value
    ) -> Any:
        def store(change: Any) -> None:
            setattr(owner, field, read(change.new))
            self._attempt(lambda: _PENDING)

        widget.description, widget.style = label, _TIGHT
        widget.observe(store, "value")
        return widget

    def _button(self, label: str, action: Callable[..., str | None], **looks: str) -> Any:
        button = widgets.Button(description=label, layout={"width": "auto"}, **looks)
        button.on_click(lambda clicked: self._attempt(action))
        return button


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%" if share else "any"


def _menu(label: str, options: Sequence[str], value: str) -> widgets.Dropdown:
    layout = {"width": "170px", "margin": "2px 20px 2px 2px"}
    return widgets.Dropdown(
        options=options, value=value, description=label, style=_TIGHT, layout=layout
    )
