"""Deferring Ctrl-C to the end of a few statements, and stopping work on other threads."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager


class _Work(threading.local):
    stopped: Callable[[], bool] | None = None


_work = _Work()


@contextmanager
def stopping_when(stopped: Callable[[], bool]) -> Iterator[None]:
    """In this block, `raise_if_stopped` raises in this thread once `stopped()` is true."""
    outer, _work.stopped = _work.stopped, stopped
    try:
        yield
    finally:
        _work.stopped = outer


def raise_if_stopped() -> None:
    """For long work to call now and then. It raises `concurrent.futures.CancelledError`."""
    if _work.stopped and _work.stopped():
        raise CancelledError


@contextmanager
def uninterrupted() -> Iterator[None]:
    """An interrupt that arrives in this block is raised at its end."""
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread is ever interrupted
        return
    arrived: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, frame: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            signal.raise_signal(signal.SIGINT)
