"""Running a fit here or in the background, and asking it to pause, stop or change its rate."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nbflow.ir.errors import GraphError
from nbflow.train.monitoring.events import Status


class Controls:
    """The meeting point of a fit's loop and other threads. Requests act between two steps."""

    def __init__(self, background: bool, status: Status = "running") -> None:
        self.background, self.status = background, status
        self._error: BaseException | None = None
        self.learning_rate: float | None = None
        """The rate that has been asked for, until the loop takes it."""
        self.pending = False
        """Whether there is a request to look at. The loop reads only this at each step."""
        self._thread = threading.current_thread()
        self._pausing = self._stopping = False
        self._changed = threading.Condition()

    @property
    def active(self) -> bool:
        return self.status in ("running", "paused")

    def run(self, fit: Callable[[], None]) -> None:
        """Call `fit`: in a new thread, if this is a background fit."""
        if self.background:
            self._thread = threading.Thread(None, self._work, "nbflow-fit", [fit], daemon=True)
            return self._thread.start()
        try:
            fit()
        finally:
            if self.active:  # a second interrupt has cut the tidying short
                self.status = "interrupted"

    def _work(self, fit: Callable[[], None]) -> None:
        atexit.register(self.stop)  # native code must not be running when Python is torn down
        with suppress(BaseException):  # `wait` raises it
            fit()
        atexit.unregister(self.stop)

    def pause(self, wait: bool) -> None:
        """Ask a background fit to hold."""
        if self.active and not self.background:
            raise GraphError("Only a fit with background=True can be paused. Use stop().")
        if self.ask(_pausing=True) and wait:
            self._wait_for(lambda: self.status == "paused")

    def unpause(self) -> bool:
        """Let a background fit go on. False means that there is none."""
        if self.background and self._stopping:
            self._wait_for(lambda: False)
        return self.background and self.ask(_pausing=False)

    def stop(self, wait: bool = True) -> None:
        """Ask the fit to end."""
        if self.ask(_stopping=True) and wait:
            self._wait_for(lambda: False)

    def wait(self, timeout: float | None) -> None:
        """Block until a background fit is over, and raise its error if it failed."""
        if self.background and threading.current_thread() is not self._thread:
            if self._pausing and not self._stopping and self.active:
                raise GraphError("This fit is paused, so it would never end. Call resume() first.")
            if not self._wait_for(lambda: False, timeout):
                raise TimeoutError(f"The fit is still running after {timeout} seconds.")
            if self._error:
                raise self._error

    def obey(self, paused: Callable[[], Any], set_rate: Callable[[float], None]) -> bool:
        """For the loop: act on the requests, and say whether to go on."""
        if self._pausing and not self._stopping:
            with paused(), self._changed:
                self._change(status="paused")
                self._changed.wait_for(lambda: self._stopping or not self._pausing)
                self._change(status="running")
        if self.pending:
            self._hand_over_rate(set_rate)
        return not self._stopping

    def finish(self, status: Status, error: Any, set_rate: Callable[[float], None]) -> None:
        """For the loop: end the fit, so that no request slips in between its last look and that."""
        with self._changed:
            self._change(status=status, _error=error)
            self._hand_over_rate(set_rate)

    def _hand_over_rate(self, set_rate: Callable[[float], None]) -> None:
        with self._changed:
            rate = self.learning_rate
            self._change(learning_rate=None)
        if rate is not None:
            set_rate(rate)

    def _change(self, **fields: object) -> None:
        with self._changed:
            vars(self).update(fields)
            self.pending = self._pausing or self._stopping or self.learning_rate is not None
            self._changed.notify_all()

    def ask(self, **fields: object) -> bool:
        """Leave a request. False means that no fit is there to act on it."""
        with self._changed:
            if self.active:
                self._change(**fields)
            return self.active

    def _wait_for(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        """Block until `condition` holds or the fit is over. False means that time ran out."""
        if threading.current_thread() is self._thread:
            return True
        with self._changed:
            return self._changed.wait_for(lambda: not self.active or condition(), timeout)
