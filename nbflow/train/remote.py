"""The half of `Trainer` that starts a loop, and that pauses and stops it from outside."""

from __future__ import annotations

import atexit
import threading
from contextlib import suppress

from nbflow.ir.errors import GraphError
from nbflow.optim.optimizer import Optimizer
from nbflow.optim.settings import setting
from nbflow.runtime.session import Session
from nbflow.train.fit_plan import Course
from nbflow.train.loop import Loop
from nbflow.train.monitoring.history import History
from nbflow.train.signals import PatientInterrupt


class RemoteControl:
    """Any thread may call these. They take effect between two steps."""

    history: History
    course: Course | None

    def __init__(self, session: Session, optimizer: Optimizer) -> None:
        self.session, self.optimizer = session, optimizer
        self._loop: Loop | None = None
        self._thread: threading.Thread | None = None

    @property
    def status(self) -> str:
        """ "ready", "running", "paused", "finished", "stopped", "interrupted" or "failed"."""
        return self._loop.controls.status if self._loop else "ready"

    @property
    def learning_rate(self) -> float:
        """The value of `optimizer.lr`, or the one that the next step will set."""
        queued = self._loop.controls.learning_rate if self._loop else None
        return float(self.session.read([self.optimizer.lr])[0]) if queued is None else queued

    def set_learning_rate(self, rate: float) -> None:
        """Change `optimizer.lr` from the next step on, without waiting for the present one."""
        rate = setting("lr", rate)
        if not (self._loop and self._loop.controls.ask(learning_rate=rate)):
            self.session.assign(self.optimizer.lr, rate)

    def pause(self, wait: bool = True) -> None:
        """Hold a background fit until `resume()`. With `wait`, return once it is held."""
        if loop := self._active():
            if not loop.background:
                raise GraphError("Only a fit with background=True can be paused. Use stop().")
            loop.controls.ask(pausing=True)
            if wait and self._is_elsewhere():
                loop.controls.wait_for(lambda: loop.controls.status == "paused")

    def stop(self, wait: bool = True, *, final: bool = False) -> None:
        """End the fit after the present step. `resume()` can finish it, unless this is `final`."""
        if (loop := self._active()) and self.course:
            self.course.cut_short |= final
            loop.controls.ask(stopping=True)
            if wait and self._is_elsewhere():
                loop.controls.wait_for(lambda: False)

    def wait(self, timeout: float | None = None) -> History:
        """Block until a background fit is over, and raise its error if it failed."""
        loop = self._loop
        if loop and loop.background and self._is_elsewhere():
            if loop.controls.pausing and not loop.controls.stopping and not loop.controls.over:
                raise GraphError("This fit is paused, so it would never end. Call resume() first.")
            if not loop.controls.wait_for(lambda: False, timeout):
                raise TimeoutError(f"The fit is still running after {timeout} seconds.")
            if loop.error:
                raise loop.error
        return self.history

    def _unpause(self) -> bool:
        """Let a background fit go on, if there is one."""
        loop = self._active()
        if loop and loop.background and loop.controls.stopping and self._is_elsewhere():
            loop.controls.wait_for(lambda: False)
        return bool(loop and loop.background and loop.controls.ask(pausing=False))

    def _require_idle(self, action: str) -> None:
        if self._active():
            raise GraphError(
                f"{action} has to wait: this trainer's fit is {self.status}. Call stop() or wait()."
            )

    def _start(self, loop: Loop, interrupt: PatientInterrupt) -> None:
        if loop.background:
            thread = threading.Thread(
                target=self._work, args=[loop], name="nbflow-fit", daemon=True
            )
            self._loop, self._thread = loop, thread
            thread.start()
            return
        try:
            self._loop, self._thread = loop, threading.current_thread()
            loop.run(interrupt)
        finally:
            if not loop.controls.over:  # a second interrupt has cut the tidying short
                loop.controls.status = "interrupted"

    def _work(self, loop: Loop) -> None:
        atexit.register(self.stop)  # native code must not be running when Python is torn down
        with suppress(BaseException):  # it is in `loop.error`, for `wait`
            loop.run(PatientInterrupt())
        atexit.unregister(self.stop)

    def _active(self) -> Loop | None:
        return self._loop if self._loop and not self._loop.controls.over else None

    def _is_elsewhere(self) -> bool:
        return threading.current_thread() is not self._thread
