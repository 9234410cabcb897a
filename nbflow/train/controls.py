"""What other threads ask of a running fit. It acts on it between two steps."""

from __future__ import annotations

import threading
from collections.abc import Callable

from nbflow.train.monitoring.events import Status


class Controls:
    """Requests go in, and the status comes out."""

    def __init__(self) -> None:
        self.status: Status = "running"
        self.pausing = self.stopping = False
        self.learning_rate: float | None = None
        self.pending = False
        """Whether there is a request to look at. The loop reads only this at each step."""
        self._changed = threading.Condition()

    @property
    def over(self) -> bool:
        return self.status not in ("running", "paused")

    def change(self, **fields: object) -> None:
        """Set some of the fields above, and wake whoever waits for that."""
        with self._changed:
            vars(self).update(fields)
            self.pending = self.pausing or self.stopping or self.learning_rate is not None
            self._changed.notify_all()

    def ask(self, **fields: object) -> bool:
        """`change`, unless the fit is over."""
        with self._changed:
            if not self.over:
                self.change(**fields)
            return not self.over

    def finish(self, status: Status, last: Callable[[], None]) -> None:
        """Act on requests one `last` time, so that none slips in between that and the end."""
        with self._changed:
            self.change(status=status)
            last()

    def take_learning_rate(self) -> float | None:
        """The rate that was asked for since the last call."""
        with self._changed:
            rate = self.learning_rate
            self.change(learning_rate=None)
        return rate

    def wait_for(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        """Block until `condition` holds or the fit is over. False means that time ran out."""
        with self._changed:
            return self._changed.wait_for(lambda: self.over or condition(), timeout)
