"""`Watcher`, the base class of a fit's displays, and the `Progress` that it is sent."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

Status = Literal["ready", "running", "paused", "finished", "stopped", "interrupted", "failed"]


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
    learning_rate: float | None = None
    """The value of `optimizer.lr`. With phases, this and the next are the first phase's."""
    scheduled_rate: float | None = None
    """That times the schedule, if there is one."""


class Watcher:
    """Shows one call of `fit` or `resume`. This base class shows nothing.

    It is made, and `start` is called, in the caller's thread. The rest is called in the thread that
    trains. During `update`, `trainer.history` may lack the steps that a GPU is still working on.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def start(self, progress: Progress) -> None:
        """Before the first step."""

    def note(self, text: str) -> None:
        """A sentence for the user, such as that a second fit continues the first."""

    def show(self, key: int, content: Any) -> None:
        """What a `Show` callback has made. It replaces the last content with the same `key`."""

    def capturing(self) -> AbstractContextManager[Any]:
        """The block in which a background fit runs, for a display that collects its prints."""
        return nullcontext()

    def update(self, progress: Progress) -> None:
        """About 20 times a second, and on a pause. A slow display skips most of these."""

    def end(self, progress: Progress) -> None:
        """Once, however the fit ended."""


WatcherFactory = Callable[[Any], Watcher]
"""Takes the `Trainer`."""

_default: WatcherFactory | None = None
_quiet: WatcherFactory = Watcher
_override: ContextVar[WatcherFactory | None] = ContextVar("watcher", default=None)


def set_default_watcher(factory: WatcherFactory | None, quiet: WatcherFactory = Watcher) -> None:
    """Watch each fit from now on with `factory(trainer)`, or `quiet`. `None` is the text bar."""
    global _default, _quiet
    _default, _quiet = factory, quiet


@contextmanager
def watching(factory: WatcherFactory) -> Iterator[None]:
    """Show the fits that this thread starts in this block with `factory(trainer)`."""
    token = _override.set(factory)
    try:
        yield
    finally:
        _override.reset(token)


def chosen_watcher(quiet: bool) -> WatcherFactory | None:
    """The display for a fit that starts now. `None` means the text bar."""
    return _override.get() or (_quiet if quiet else _default)
