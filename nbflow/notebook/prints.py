"""Catching what one thread prints, which a kernel would send to whichever cell ran last."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_thread = threading.local()


class _Stream:
    """`sys.stdout` or `sys.stderr` as they were, except in a thread that is being listened to."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        getattr(_thread, "listener", self._stream.write)(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def prepare() -> None:
    """Put the streams in place. They stay, as threads end in any order."""
    for name in ("stdout", "stderr"):
        if not isinstance(getattr(sys, name), _Stream):
            setattr(sys, name, _Stream(getattr(sys, name)))


@contextmanager
def sent_to(listener: Callable[[str], None]) -> Iterator[None]:
    """What this thread prints in the block goes to `listener`, once `prepare` has been called."""
    _thread.listener = listener
    try:
        yield
    finally:
        del _thread.listener
