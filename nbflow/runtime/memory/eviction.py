"""The programs that a session keeps loaded, and making room for more."""

from __future__ import annotations

import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from nbflow.compiler.plan import Plan
from nbflow.ops.core.tensor import Variable
from nbflow.runtime.execution.executor import Executor
from nbflow.runtime.execution.program import Program
from nbflow.runtime.memory.devices import Device
from nbflow.runtime.memory.variables import State
from nbflow.runtime.setup import Setup

if TYPE_CHECKING:
    from nbflow.runtime.step import Cut, Shapes

_MOST_SHAPES = 8
"""For each step. Beyond that, the program that was used longest ago is unloaded."""

_everywhere: list[weakref.ref[Programs]] = []


class Programs:
    """Programs belong to their steps and die with them; this can unload them sooner."""

    def __init__(self, executor: Executor, state: State, lock: threading.RLock) -> None:
        self.executor, self._state, self._lock = executor, state, lock
        self._cuts: weakref.WeakSet[Cut] = weakref.WeakSet()
        self.uses = itertools.count(1)
        self.dropped: list[Variable] = []
        """Resident data whose handle is gone. A finaliser that freed it could come in mid-step."""
        _everywhere.append(weakref.ref(self, _everywhere.remove))

    def free_dropped(self) -> None:
        while self.dropped:
            with self._lock:
                gone = {self.dropped.pop() for _ in range(len(self.dropped))}
                self.evict(lambda cut, old, gone=gone: not gone.isdisjoint(old.plan.variables))  # type: ignore[misc]
                for variable in gone:
                    self._state.discard(variable)

    def keep(self, cut: Cut, shapes: Shapes, program: Program) -> None:
        if len(cut.programs) >= _MOST_SHAPES:
            self._unload(cut, min(cut.programs, key=lambda s: cut.programs[s].last_used))
        self._cuts.add(cut)
        cut.programs[shapes] = program

    def evict(self, unwanted: Callable[[Cut, Program], bool] = lambda cut, program: True) -> None:
        """Unload some programs, or all, the least recently used first. They load again on use."""
        loaded = [(cut, shapes) for cut in list(self._cuts) for shapes in cut.programs]
        for cut, shapes in sorted(loaded, key=lambda each: each[0].programs[each[1]].last_used):
            if unwanted(cut, cut.programs[shapes]):
                self._unload(cut, shapes)

    def make_room(self, needs: Mapping[Device, int]) -> Device | None:
        """Evict until `needs` fit, or return a device that is too small even then."""
        self.free_dropped()
        if not _crowded(needs):
            return None
        if too_small(needs):
            self.executor.wait()
            gc.collect()  # graphs are cyclic, so dropped variables wait for the collector
            self.free_dropped()
            if hopeless := too_small(needs):
                return hopeless
        others = [each for ref in _everywhere[:] if (each := ref()) and each is not self]
        for programs in (self, *others):  # other sessions may share a cap or a card
            if _crowded(needs) and programs._lock.acquire(timeout=1):
                try:
                    programs.evict(lambda cut, old: not _crowded(needs).isdisjoint(old.devices))
                finally:
                    programs._lock.release()
        crowded = _crowded(needs)
        return next((device for device in needs if device in crowded), None)

    def _unload(self, cut: Cut, shapes: Shapes) -> None:
        self.executor.wait(cut.programs[shapes].names)
        cut.programs.pop(shapes).unload()


def needs_of(plan: Plan, setup: Setup, state: State) -> dict[Device, int]:
    """The bytes that loading `plan` would add to each device."""
    needs = {setup.devices[name]: arena.nbytes for name, arena in plan.arenas.items()}
    for variable, buffer in plan.variables.items():
        if variable not in state.buffers:
            device = setup.devices[buffer.device]
            needs[device] = needs.get(device, 0) + buffer.nbytes
    return needs


def too_small(needs: Mapping[Device, int]) -> Device | None:
    """A device on which `needs` would not fit even without any cached plan."""
    for device in needs:
        for free, cached, group in device.bounds():
            if needs[device] and sum(needs.get(each, 0) for each in group) > free + cached:
                return device
    return None


def _crowded(needs: Mapping[Device, int]) -> set[Device]:
    """The devices that share a bound which `needs` would exceed."""
    return {
        each
        for device in needs
        for free, _, group in device.bounds()
        if needs[device] and sum(needs.get(member, 0) for member in group) > free
        for each in group
    }
