"""The memory policy: which programs stay loaded, and which are evicted to make room."""

from __future__ import annotations

import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping

from nbflow.compiler.plan import Plan
from nbflow.ops.core.tensor import Variable
from nbflow.runtime.execution.program import Program
from nbflow.runtime.memory.devices import Device
from nbflow.runtime.memory.variables import VariableStore
from nbflow.runtime.memory.workspace import Scratch, shared_bytes
from nbflow.runtime.setup import Setup
from nbflow.runtime.subgraph import Subgraph

Needs = Mapping[Device, int]
"""Bytes to be added to each device."""

_TIMES_THE_LARGEST = 8
"""The programs of a step may together take the memory of so many of its largest."""

_MOST_PROGRAMS = 128
"""Of a step. Their code is not charged to any device."""

_everywhere: list[weakref.ref[ProgramCache]] = []


class ProgramCache:
    """The loaded programs of a session. They die with their steps; this can unload them sooner."""

    def __init__(self, state: VariableStore, lock: threading.RLock) -> None:
        self._state, self._lock = state, lock
        self.subgraphs = weakref.WeakSet[Subgraph]()
        self.uses = itertools.count(1)
        """The clock by which a step stamps the program that it uses."""
        self.dropped: list[Variable] = []
        """Resident data whose handle is gone. A finaliser that freed it could come in mid-step."""
        _everywhere.append(weakref.ref(self, _everywhere.remove))

    def keep(self, subgraph: Subgraph, key: Hashable, program: Program) -> None:
        """Cache `program`, and unload the step's least recently used if they take too much."""
        programs = subgraph.programs
        most = _TIMES_THE_LARGEST * max(_bytes([each]) for each in (program, *programs.values()))
        while len(programs) >= _MOST_PROGRAMS or _bytes([program, *programs.values()]) > most:
            oldest = min(programs, key=lambda old: programs[old].last_used)
            _unload(programs, oldest)
            subgraph.crowded_out.append(oldest)
        programs[key] = program

    def evict(self, unwanted: Callable[[Subgraph, Program], bool] = lambda *_: True) -> None:
        """Unload some programs, or all, the least recently used first. They load again on use."""
        loaded = [(each, *item) for each in self.subgraphs for item in each.programs.items()]
        for subgraph, key, program in sorted(loaded, key=lambda entry: entry[2].last_used):
            if unwanted(subgraph, program):
                _unload(subgraph.programs, key)

    def free_dropped(self) -> None:
        while self.dropped:
            with self._lock:
                gone = {self.dropped.pop() for _ in range(len(self.dropped))}
                self.evict(lambda _, old, gone=gone: not gone.isdisjoint(old.plan.variables))  # type: ignore[misc]
                for variable in gone:
                    self._state.discard(variable)

    def make_room(self, needs: Needs, setup: Setup) -> Device | None:
        """Evict until `needs` fit, or return a device that is too small even then."""
        self.free_dropped()
        if not _crowded(needs):
            return None
        if too_small(needs):
            setup.executor.wait()
            gc.collect()  # graphs are cyclic, so dropped variables wait for the collector
            self.free_dropped()
            if hopeless := too_small(needs):
                return hopeless
        others = [each for ref in _everywhere[:] if (each := ref()) and each is not self]
        for cache in (self, *others):  # other sessions may share a cap or a card
            cache.yield_to(needs)
        return next(iter(_crowded(needs)), None)

    def yield_to(self, needs: Needs) -> None:
        """Evict what stands in the way of `needs`, unless this cache's session stays busy."""
        if _crowded(needs) and self._lock.acquire(timeout=1):
            try:
                before = {each: set(each.programs) for each in self.subgraphs}
                self.evict(lambda _, old: not set(old.devices).isdisjoint(_crowded(needs)))
                for subgraph, keys in before.items():
                    subgraph.pushed_out += keys.difference(subgraph.programs)
            finally:
                self._lock.release()


def _bytes(programs: list[Program]) -> int:
    blocks = {block for program in programs for block in program.workspace.blocks}
    return sum(block.nbytes for block in blocks)


def _unload(programs: dict[Hashable, Program], key: Hashable) -> None:
    programs[key].wait()  # first, since an interrupted wait has to leave it in the cache
    programs.pop(key).unload()


def needs_of(plan: Plan, setup: Setup, state: VariableStore) -> Needs:
    """The bytes that loading `plan` would add to each device."""
    needs = {setup.devices[name]: arena.nbytes for name, arena in plan.arenas.items()}
    for variable, buffer in plan.variables.items():
        if not state.find(variable):
            device = setup.devices[buffer.device]
            needs[device] = needs.get(device, 0) + buffer.nbytes
    return needs


def fits_beside(needs: Needs, plan: Plan, scratch: Scratch) -> bool:
    """Whether `plan` fits with nothing evicted, once its temporaries are in `scratch`."""
    saved = {name: shared_bytes(arena, scratch.get(name)) for name, arena in plan.arenas.items()}
    return not _crowded({device: n - saved.get(device.name, 0) for device, n in needs.items()})


def too_small(needs: Needs) -> Device | None:
    """A device on which `needs` would not fit even without any cached plan."""
    return next(iter(_crowded(needs, evicted=True)), None)


def _crowded(needs: Needs, *, evicted: bool = False) -> list[Device]:
    """The devices that share a bound which `needs` would exceed, each after the one that asks."""
    return [
        each
        for device in needs
        for free, cached, group in device.bounds()
        if needs[device] and sum(needs.get(member, 0) for member in group) > free + cached * evicted
        for each in (device, *group)
    ]
