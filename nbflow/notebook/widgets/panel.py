"""`device_panel`: the back end, the virtual devices and their memory, in widgets."""

from __future__ import annotations

import dataclasses
import html
import warnings
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython

from nbflow.backends.cuda.cards import find_cards, with_priority_range
from nbflow.ir.errors import NbflowError
from nbflow.notebook.widgets import panel_report
from nbflow.notebook.widgets.panel_form import Form, Row, Section
from nbflow.runtime.config.device_config import DeviceConfig
from nbflow.runtime.session import Session, default_session
from nbflow.runtime.setup import Setup
from nbflow.support.units import MIB, show_bytes

_PENDING = "Not applied yet."
_SHARES = [n / 8 for n in range(1, 8)]
_TIGHT = {"description_width": "initial"}
_WRAP = {"flex_flow": "row wrap", "align_items": "center"}

_following: list[Callable[[Any], None]] = []
"""The hook of the newest panel. Widgets are never collected, so older ones must not pile up."""


def device_panel(session: Session | None = None) -> DevicePanel:
    """Controls for a session's back end, threads and virtual devices, with its memory use.

    Apply calls `session.configure`, so the weights stay. The newest panel follows each cell.
    """
    name = "nf.default_session()" if session is None else "session"
    panel = DevicePanel(session or default_session(), name)
    if shell := get_ipython():
        while _following:
            shell.events.unregister("post_run_cell", _following.pop())
        _following.append(lambda result: panel.refresh())
        shell.events.register("post_run_cell", _following[0])
    return panel


class DevicePanel(widgets.VBox):
    """The device panel. Its controls edit a `Form`; only Apply and Release touch the session."""

    def __init__(self, session: Session, name: str) -> None:
        self._session, self._name = session, name
        self._shown: Setup | None = None
        self._backend = widgets.Dropdown(
            options=["cpu", "gpu", "reference"],
            value=session.backend,
            description="back end",
            style=_TIGHT,
            layout={"width": "170px", "margin": "2px 20px 2px 2px"},
        )
        self._controls, self._status, self._report = widgets.VBox(), widgets.HTML(), widgets.HTML()
        buttons = [
            self._button("Apply", self._apply, button_style="primary"),
            self._button("Release", self._release, tooltip="Move the weights to the host"),
            self._button("Refresh", self.refresh, tooltip="Read the memory use again"),
        ]
        row = widgets.HBox(buttons, layout={"margin": "8px 0 0 0"})
        super().__init__([self._controls, row, self._status, self._report])
        self.refresh()
        self._backend.observe(lambda change: self._attempt(self._change_backend), "value")

    def refresh(self) -> None:
        """Show the memory use. If code has changed the set-up, the controls follow."""
        if self._session.closed:
            self._report.value = "This session is closed."
            return
        if self._shown is not self._session.setup:
            self._shown = self._session.setup
            self._backend.value = self._session.backend
            self._start_form(self._shown.config)
            self._status.value = ""
        self._report.value = panel_report.as_html(self._session, self._name)

    def __repr__(self) -> str:
        return "<closed>" if self._session.closed else panel_report.as_text(self._session)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        self.refresh()
        static = {"text/plain": repr(self), "text/html": self._report.value}
        return super()._repr_mimebundle_(**options) | static

    def _apply(self) -> str:
        self._session.configure(self._backend.value, self._form.config())
        self.refresh()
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
        whole = "the rest" if len(section.rows) > 1 else "no limit"
        limits = [*((show_bytes(mb * MIB), mb) for mb in section.limits(row)), (whole, 0)]
        least = max(0, row.priority)
        priority = widgets.IntSlider(row.priority, section.most_urgent, least)
        priority.layout.width, priority.tooltip = "220px", "A lower number is more urgent"
        parts = [
            widgets.Label(name, layout={"width": "48px"}),
            self._choice("memory", limits, row, "limit_mb", 340),
            self._bound(priority, "priority", row, "priority"),
        ]
        if section.card:
            stops = sorted({*_SHARES, row.share or _SHARES[0]})
            shares = [*((f"{100 * share:.4g}%", share) for share in stops), ("any", 0)]
            parts.append(self._choice("share", shares, row, "share", 210))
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

    def _choice(self, label: str, options: list[Any], row: Row, field: str, width: int) -> Any:
        """A slider whose last stop, 0, stands for `None`."""
        value, layout = getattr(row, field) or 0, {"width": f"{width}px"}
        slider = widgets.SelectionSlider(options=options, value=value, layout=layout)
        return self._bound(slider, label, row, field, lambda chosen: chosen or None)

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
