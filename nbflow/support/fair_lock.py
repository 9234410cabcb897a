"""A re-entrant lock that no thread can be starved of."""

from __future__ import annotations

import threading
from typing import Any


class FairLock:
    """A loop of steps takes a plain lock back before a waiting thread wakes, and so starves it.

    A lock written in Python would be left locked by an ill-timed interrupt. So this only delays
    the caller until its turn has come, and then hands it the built-in one to use in a `with`.
    """

    def __init__(self) -> None:
        self.plain: Any = threading.RLock()
        self._door = threading.Lock()
        self._user = 0
        self._refusal: Exception | None = None

    def in_turn(self) -> threading.RLock:
        me = threading.get_ident()
        if (self._user != me or self._door.locked()) and not self.plain._is_owned():
            if self._refusal:
                raise self._refusal.with_traceback(None)
            with self._door, self.plain:
                self._user = me
        return self.plain

    def after_fork(self) -> bool:
        """Free the lock of the threads that a forked child lacks. Whether one of them held it."""
        self._door, self._user = threading.Lock(), 0
        if self.plain.acquire(blocking=False):
            self.plain.release()
            return False
        self.plain._at_fork_reinit()
        return True

    def refuse(self, error: Exception) -> None:
        """From now on, whoever asks for a turn gets `error`."""
        self._user, self._refusal = 0, error
