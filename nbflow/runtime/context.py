"""`Context`: what the steps of one session share."""

from __future__ import annotations

import os
import weakref

from nbflow.ir.errors import DeviceError
from nbflow.runtime.execution.faults import Faults
from nbflow.runtime.memory.eviction import ProgramCache
from nbflow.runtime.memory.variables import VariableStore
from nbflow.runtime.setup import Setup
from nbflow.support.fair_lock import FairLock


class Context:
    """A session's devices, variables, programs and unread checks, and the lock that guards them."""

    def __init__(self, setup: Setup) -> None:
        self.current: Setup | None = setup
        """`None` once the session is closed."""
        self.lock, self.state, self.faults = FairLock(), VariableStore(), Faults()
        self.programs = ProgramCache(self.state, self.lock.plain)
        _contexts.add(self)

    @property
    def setup(self) -> Setup:
        if self.current is None:
            raise DeviceError("This session is closed. Make a new one with nf.Session().")
        return self.current

    def synchronize(self) -> None:
        """Wait for every step, and raise the error of one that failed. The caller has the lock."""
        self.setup.executor.wait()
        for device in self.setup.devices.values():
            device.backend.synchronize()
        self.faults.settle()

    def after_fork(self) -> None:
        """Go on in a forked child, or refuse all use there if the variables cannot be trusted."""
        held = self.lock.after_fork()
        if self.current is None:
            return
        executor = self.current.executor
        if self.current.backend == "gpu":
            self.lock.refuse(DeviceError(f"A forked process cannot use CUDA. {_SPAWN}"))
        elif held or executor.claimed:
            problem = "This process was forked in the middle of a step of this session"
            self.lock.refuse(DeviceError(f"{problem}, so its variables are not whole. {_SPAWN}"))
        executor.renew_threads()


_SPAWN = 'Make a new nf.Session("cpu") here, or start the process with the "spawn" method.'
_contexts = weakref.WeakSet[Context]()


def _after_fork() -> None:
    for context in _contexts:
        context.after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_after_fork)
