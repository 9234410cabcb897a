"""Running a fit here or in the background, and asking it to pause or stop."""

from __future__ import annotations

import atexit
import math
import os
import threading
import time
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
        self.pending = False
        """Whether there is a request to look at. The loop reads only this at each step."""
        self._thread = threading.current_thread()
        self._pausing = self._stopping = self._nudged = False
        self._changed, self._process = threading.Condition(), os.getpid()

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
        def stop() -> None:  # native code must not be running when Python is torn down
            if os.getpid() == self._process:
                self.stop()

        atexit.register(stop)
        with suppress(BaseException):  # `wait` raises it
            fit()
        atexit.unregister(stop)

    def pause(self, wait: bool) -> None:
        """Ask a background fit to hold."""
        if self.active and not self.background:
            raise GraphError("Only a fit with background=True can be paused. Use stop().")
        if self._ask(_pausing=True) and wait:
            self._wait_for(lambda: self.status == "paused")

    def unpause(self) -> bool:
        """Let a background fit go on. False means that there is none."""
        if self.background and self._stopping:
            self._wait_for(lambda: False)
        return self.background and self._ask(_pausing=False)

    def stop(self, wait: bool = True) -> None:
        """Ask the fit to end."""
        if self._ask(_stopping=True) and wait:
            self._wait_for(lambda: False)

    def is_stopping(self) -> bool:
        """Whether the fit has been asked to end."""
        return self._stopping

    def nudge(self) -> bool:
        """Have the loop look up after the present step. False means that no other thread trains."""
        return threading.current_thread() is not self._thread and self._ask(_nudged=True)

    def wait(self, timeout: float | None) -> None:
        """Block until a background fit is over, and raise its error if it failed."""
        if self.background and threading.current_thread() is not self._thread:
            if self._pausing and not self._stopping and self.active:
                raise GraphError("This fit is paused, so it would never end. Call resume() first.")
            if not self._wait_for(lambda: False, timeout):
                raise TimeoutError(f"The fit is still running after {timeout} seconds.")
            if self._error:
                raise self._error

    def obey(self, paused: Callable[[], Any], look: Callable[[], None]) -> bool:
        """For the loop: hold while `paused`, `look` after a nudge, and say whether to go on."""
        if self._pausing and not self._stopping:
            with paused(), self._changed:
                self._change(status="paused")
                self._changed.wait_for(lambda: self._stopping or not self._pausing)
                self._change(status="running")
        if self._nudged:
            self._change(_nudged=False)
            look()
        return not self._stopping

    def finish(self, status: Status, error: BaseException | None) -> None:
        """For the loop: the fit is over."""
        self._change(status=status, _error=error)

    def _change(self, **fields: object) -> None:
        with self._changed:
            vars(self).update(fields)
            self.pending = self._pausing or self._stopping or self._nudged
            self._changed.notify_all()

    def _ask(self, **fields: object) -> bool:
        """Leave a request. False means that no fit is there to act on it."""
        self._require_own_process()
        with self._changed:
            if self.active:
                self._change(**fields)
            return self.active

    def _require_own_process(self) -> None:
        if self.active and self.background and os.getpid() != self._process:
            raise GraphError(
                "This fit runs in the parent process, so a forked child cannot reach it."
            )

    def _wait_for(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        """Block until `condition` holds or the fit is over. False means that time ran out."""
        if threading.current_thread() is self._thread:
            return True
        self._require_own_process()
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        with self._changed:
            while self.active and not condition():
                if (left := end - time.monotonic()) <= 0:
                    return False
                self._changed.wait(min(left, 0.1))  # on Windows, Ctrl-C does not end a long wait
        return True
