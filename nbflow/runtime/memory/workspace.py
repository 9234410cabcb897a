"""`Workspace`: the device arrays behind the buffers of one plan."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from nbflow.backends.protocol import DeviceArray
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.memory.arena import ALIGNMENT, Arena
from nbflow.compiler.plan import Plan
from nbflow.ir.types import Array
from nbflow.runtime.feeds.conversion import deliver
from nbflow.runtime.memory.devices import Block, Device, send
from nbflow.runtime.memory.variables import VariableBuffer, VariableStore

Staged = Sequence[Array | VariableBuffer]

Scratch = weakref.WeakValueDictionary[str, Block]
"""For each device, the largest block of temporaries among the programs of one step."""


class Unchanging(np.ndarray[Any, Any]):
    """A feed that is never written to, and so need not be staged twice in a row."""


class Workspace:
    """Allocates a plan's arenas, and copies feeds into them and fetches out of them.

    Feeds and constants have a block of their own. Temporaries mean nothing between two runs, and
    the programs of one step never run at once, so they share a block if it is large enough.
    """

    def __init__(self, plan: Plan, devices: Mapping[str, Device]) -> None:
        self._plan, self._devices = plan, devices
        self.blocks: list[Block] = []
        self.arrays: dict[Buffer, DeviceArray] = {}
        self._inputs: list[tuple[Device, DeviceArray, Array | None]] = []
        self.fetches: list[DeviceArray] = []
        self._copied: list[object] = [None] * len(plan.feeds)

    def allocate(self, state: VariableStore, scratch: Scratch) -> None:
        plan, devices = self._plan, self._devices
        for name, arena in plan.arenas.items():
            start = _first_temporary(arena)
            self.blocks.append(Block(devices[name], start, cached=True))
            if shared_bytes(arena, scratch.get(name)):
                self.blocks.append(scratch[name])
            else:
                self.blocks.append(Block(devices[name], arena.nbytes - start, cached=True))
                if self.blocks[-1].nbytes:
                    scratch[name] = self.blocks[-1]
            for buffer, offset in arena.offsets.items():
                which, at = (-2, offset) if _lasts(buffer) else (-1, offset - start)
                self.arrays[buffer] = self.blocks[which].view(at, buffer.shape, buffer.dtype)
                if buffer.contents is not None:
                    devices[name].backend.upload(self.arrays[buffer], buffer.contents)
        for variable, buffer in plan.variables.items():
            self.arrays[buffer] = state.buffer(variable, devices[buffer.device]).array
        for buffer in plan.statuses:
            self.arrays[buffer] = devices[buffer.device].status
        self._inputs = [
            (devices[x.device], self.arrays[x], self.arrays[x.pointer] if x.pointer else None)
            for x in plan.feeds
        ]
        self.fetches = [self.arrays[buffer] for buffer in plan.fetches]

    def stage(self, feeds: Staged) -> None:
        """Copy the feeds into their buffers, or point at them. The run has to keep them alive.

        Resident data that is there already is left.
        """
        for number, data in enumerate(feeds):
            if data is self._copied[number]:
                continue
            device, target, pointer = self._inputs[number]
            self._copied[number] = None
            if pointer is not None:
                where = data if _can_be_borrowed(data) else target
                pointer[()] = where.ctypes.data
                if where is data:
                    continue
            if type(data) is np.ndarray:
                device.backend.upload(target, data)
            elif isinstance(data, VariableBuffer):
                send(device, target, data.device, data.array)
                self._copied[number] = data
            else:
                deliver(device.backend, target, data)
                self._copied[number] = data if type(data) is Unchanging else None

    def fetch(self) -> list[Array]:
        devices, arrays = self._devices, self.arrays
        return [devices[y.device].backend.download(arrays[y]) for y in self._plan.fetches]

    def free(self) -> None:
        """Only workspaces refer to their blocks, so each is freed with the last that uses it."""
        self._inputs, self.fetches, self._copied = [], [], []
        self.arrays.clear()
        self.blocks.clear()


def shared_bytes(arena: Arena, block: Block | None) -> int:
    """How much of an arena would be in `block`, and so takes no more memory."""
    nbytes = arena.nbytes - _first_temporary(arena)
    return nbytes if block and block.nbytes >= nbytes else 0


def _can_be_borrowed(data: object) -> TypeGuard[Array]:
    return type(data) is np.ndarray and data.flags.c_contiguous and data.flags.aligned


def _lasts(buffer: Buffer) -> bool:
    return buffer.role != "temporary"


def _first_temporary(arena: Arena) -> int:
    """An arena has its feeds and constants first."""
    ends = (offset + b.nbytes for b, offset in arena.offsets.items() if _lasts(b))
    return -(-max(ends, default=0) // ALIGNMENT) * ALIGNMENT
