"""How a fit tells a display what is happening, without knowing what kind of display it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from nbflow.train.trainer import Trainer

Status = Literal["running", "paused", "finished", "stopped", "interrupted", "failed"]


class Progress(NamedTuple):
    """Where a fit is. Steps and epochs are counted from the start of this fit."""

    status: Status
    step: int
    steps: int | None
    """How many there will be. An iterable without a length leaves that open at first."""
    epoch: int
    """How many are complete."""
    epochs: int | None
    elapsed: float
    """Seconds since `fit` or `resume` was called, without pauses."""
    eta: float | None
    background: bool
    error: BaseException | None = None


class Watcher:
    """Shows one call of `fit` or `resume`. This base class shows nothing.

    It is made, and `start` is called, in the caller's thread. The rest is called in the thread that
    trains. During `update`, `trainer.history` may lack the steps that a GPU is still working on.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def start(self, progress: Progress) -> None:
        """Before the first step."""

    def note(self, text: str) -> None:
        """A sentence for the user, such as that a second fit continues the first."""

    def update(self, progress: Progress) -> None:
        """About 20 times a second, and on a pause. A slow display skips most of these."""

    def end(self, progress: Progress) -> None:
        """Once, however the fit ended."""


WatcherFactory = Callable[["Trainer"], Watcher]

_default: WatcherFactory | None = None
_override: ContextVar[WatcherFactory | None] = ContextVar("watcher", default=None)


def set_default_watcher(factory: WatcherFactory | None) -> None:
    """Show every fit from now on with `factory(trainer)`. `None` means the text bar."""
    global _default
    _default = factory


@contextmanager
def watching(factory: WatcherFactory) -> Iterator[None]:
    """Show the fits that this thread starts in this block with `factory(trainer)`."""
    token = _override.set(factory)
    try:
        yield
    finally:
        _override.reset(token)


def new_watcher(trainer: Trainer) -> Watcher:
    """The watcher for a fit that starts now."""
    from nbflow.train.monitoring.text_bar import TextBar

    usual = Watcher if trainer.quiet else _default or TextBar
    return (_override.get() or usual)(trainer)
