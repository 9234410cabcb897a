"""Showing a fit in its cell, and keeping a background fit in sight when that cell runs again."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from IPython.core.interactiveshell import InteractiveShell

from nbflow.notebook import page, prints
from nbflow.notebook.screen import InPlace
from nbflow.sweeps.displays import set_screens
from nbflow.train.monitoring.events import Progress, Watcher, set_default_watcher
from nbflow.train.trainer import Trainer
from nbflow.viz.plots.live_fit import LiveFit

if TYPE_CHECKING:
    from nbflow.notebook.widgets.fit_buttons import Buttons

_background: list[InCell] = []
"""The fits that are running or paused in the background."""


class _Run(NamedTuple):
    """One run of a cell."""

    cell: str
    """Its id, or without one its text."""
    code: str
    request: str | None
    """The same for a cell that runs inside it, as under `%run`."""


def install(shell: InteractiveShell) -> None:
    """Show every fit live. A terminal cannot, and keeps the text bar."""
    if hasattr(shell, "kernel"):
        set_default_watcher(CellWatcher, quiet=InCell)
        set_screens(InPlace)
        for event, hook in {"pre_run_cell": _before_a_cell, "post_run_cell": _after_a_cell}.items():
            if hook not in shell.events.callbacks[event]:
                shell.events.register(event, hook)


class InCell(Watcher):
    """Knows which cell started a fit, so that a new run of that cell stops it. It shows nothing."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.run = _running()
        self.cleared = False
        """Its cell is running again, and so has lost its outputs."""

    def start(self, progress: Progress) -> None:
        for other in list(_background):
            if other.cleared:
                other.give_way()
        if progress.background:
            _background.append(self)
        super().start(progress)

    def end(self, progress: Progress) -> None:
        if self in _background:
            _background.remove(self)
        super().end(progress)

    def give_way(self) -> None:
        """Stop this fit, which the new run of its cell replaces."""
        self.cleared = False
        self.trainer.stop()
        print(
            f"The fit that this cell started before was still going, and has been stopped at step "
            f"{self.trainer.step:,}."
        )

    def after_a_cell(self) -> None:
        self.cleared = False


class CellWatcher(InCell, LiveFit):
    """Shows a fit in its cell, with buttons if it is in the background, where clicks arrive."""

    screen: InPlace

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer, InPlace())
        self.buttons: Buttons | None = None

    def start(self, progress: Progress) -> None:
        if progress.background:
            from nbflow.notebook.widgets.fit_buttons import Buttons  # ipywidgets takes a moment

            self.buttons = Buttons(self.trainer)
            self.screen = InPlace([self.buttons.row])
            prints.prepare()
        super().start(progress)

    def capturing(self) -> AbstractContextManager[None]:
        return prints.sent_to(self.printed)

    def update(self, progress: Progress) -> None:
        rate_before = self.progress.learning_rate
        super().update(progress)
        if self.buttons:
            self.buttons.show_status(progress.status)
            if progress.learning_rate not in (None, rate_before):
                self.buttons.show_rate(self.trainer.learning_rate)

    def after_a_cell(self) -> None:
        if self.cleared:  # the cell has been edited, and started no other fit
            self.screen.show()
        self.screen.follow_the_page()
        if self.buttons and self.progress.status == "paused":  # a paused fit sends no news
            self.buttons.show_rate(self.trainer.learning_rate)
        super().after_a_cell()


def _running() -> _Run:
    request = page.request()
    code = request.get("content", {}).get("code", "")
    return _Run(page.cell_id() or code, code, request.get("msg_id"))


def _before_a_cell(info: Any) -> None:
    now = _running()
    for watcher in list(_background):
        watcher.cleared = watcher.run.cell == now.cell and watcher.run.request != now.request
        if watcher.cleared and watcher.run.code == now.code:  # it may well use the same trainer
            watcher.give_way()


def _after_a_cell(result: Any) -> None:
    for watcher in list(_background):
        watcher.after_a_cell()
