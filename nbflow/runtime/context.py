"""`Context`: what the steps of one session share."""

from __future__ import annotations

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
