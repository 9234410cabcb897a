"""Releasing the memory of a session that has run no step for the site's `idle_seconds`.

Steps do nothing for this. A thread looks now and then at the clock that they already advance.
"""

from __future__ import annotations

import threading
import time
import weakref

from nbflow.ir.messages import warn
from nbflow.runtime.context import Context
from nbflow.runtime.memory.migration import offload_now

_LOOKS = 10
"""In each idle time, so a release comes at most a tenth late."""

_watched = weakref.WeakSet[Context]()


def release_when_idle(context: Context) -> None:
    """Watch the session from now on, if its site asks for that. The caller has the lock."""
    if context.setup.site.idle_seconds and context not in _watched:
        _watched.add(context)
        watch = _Watch(context)
        threading.Thread(target=watch.run, name="nbflow-idle", daemon=True).start()


class _Watch:
    """Counts the looks in a row at which a session has done nothing. It does not keep it alive."""

    def __init__(self, context: Context) -> None:
        self._context = weakref.ref(context)
        self._seen, self._quiet = (0, 0), 0

    def run(self) -> None:
        while pause := self._look():
            time.sleep(min(pause, threading.TIMEOUT_MAX))

    def _look(self) -> float | None:
        """The seconds until the next look, if there is to be one."""
        if (context := self._context()) is None:
            return None
        with context.lock.plain:
            setup = context.current
            if not (setup and setup.site.idle_seconds):
                _watched.discard(context)
                return None
            tick = next(context.programs.uses)
            held = sum(device.charged_bytes for device in setup.devices.values())
            busy = setup.executor.claimed or self._seen != (tick - 1, held)
            self._seen, self._quiet = (tick, held), 0 if busy else self._quiet + 1
            if self._quiet == _LOOKS and held:
                try:
                    offload_now(context)
                except Exception as error:  # each variable is still whole, in one place
                    warn(f"This idle session could not release its memory: {error!r}")
            return setup.site.idle_seconds.value / _LOOKS
