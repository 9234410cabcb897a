"""Ctrl-C and Jupyter's stop button: an interrupt waits a moment for the end of a step."""

from __future__ import annotations

import _thread
import signal
import threading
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
        self._timer: threading.Timer | None = None
        self._installed = self._heeded = False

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
        if self._timer:
            self._timer.cancel()
            self._timer.join()

    def _handle(self, number: int, frame: Any) -> None:
        if self.arrived:
            raise KeyboardInterrupt
        self.arrived = True
        if not self._heeded:
            timer = threading.Timer(_GRACE, _insist)
            timer.start()
            self._timer = timer


def _insist() -> None:
    if hasattr(signal, "pthread_kill"):  # unlike interrupt_main, it also ends a sleep or a read
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()
