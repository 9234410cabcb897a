"""Ctrl-C and Jupyter's stop button: an interrupt waits a moment for the end of a step."""

from __future__ import annotations

import _thread
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

_GRACE = 0.4
"""Seconds. A callback, a data loader or a compilation that takes longer is interrupted."""


class PatientInterrupt:
    """In this block an interrupt first only sets `arrived`, for the loop to act on.

    State is safe wherever an interrupt lands. This is so that the user's callbacks, too, are
    normally run whole and once, and so that a finaliser cannot swallow the interrupt.
    """

    def __init__(self) -> None:
        self.arrived = False
        self._installed = self._heeded = self._shielded = False
        self._due, self._insisting = 0.0, threading.Lock()

    def __enter__(self) -> Self:
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._installed = True
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        try:
            self.heed()
        finally:
            if self._installed:
                signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.arrived and kind is None:
            raise KeyboardInterrupt

    def heed(self) -> None:
        """The fit is ending, so there is no need to insist."""
        self._heeded = True
        with self._insisting:  # a signal that is being sent lands here, and not after the fit
            pass

    @contextmanager
    def shield(self) -> Iterator[None]:
        """Only a second interrupt ends this block. A generator would not survive the first."""
        self._shielded = True
        try:
            yield
        finally:
            self._due, self._shielded = time.monotonic() + _GRACE, False

    def _handle(self, number: int, frame: Any) -> None:
        if self.arrived:  # all is tidied here, since this error may cut `__exit__` short
            self._heeded = True
            signal.signal(signal.SIGINT, signal.default_int_handler)
            raise KeyboardInterrupt
        self.arrived, self._due = True, time.monotonic() + _GRACE
        _thread.start_new_thread(self._insist, ())  # `Thread.start` waits, so it can be interrupted

    def _insist(self) -> None:
        while not self._heeded and (self._shielded or time.monotonic() < self._due):
            time.sleep(0.02)
        with self._insisting:
            if self._heeded:
                return
            if hasattr(
                signal, "pthread_kill"
            ):  # each way is the one that ends a sleep on its system
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            else:
                signal.raise_signal(signal.SIGINT)
