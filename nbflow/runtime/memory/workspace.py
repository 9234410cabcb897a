"""`Workspace`: the device arrays behind the buffers of one plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nbflow.backends.protocol import DeviceArray
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.plan import Plan
from nbflow.ir.types import Array
from nbflow.runtime.feeds.conversion import deliver
from nbflow.runtime.memory.devices import Block, Device, send
from nbflow.runtime.memory.variables import VariableBuffer, VariableStore

Staged = Sequence[Array | VariableBuffer]


class Workspace:
    """Allocates a plan's arenas, and copies feeds into them and fetches out of them."""

    def __init__(self, plan: Plan, devices: Mapping[str, Device]) -> None:
        self._plan, self._devices = plan, devices
        self._blocks: list[Block] = []
        self.arrays: dict[Buffer, DeviceArray] = {}
        self._outputs = [(devices[buffer.device], buffer) for buffer in plan.fetches]
        self._copied: list[VariableBuffer | None] = [None] * len(plan.feeds)

    def allocate(self, state: VariableStore) -> None:
        plan, devices = self._plan, self._devices
        for name, arena in plan.arenas.items():
            block = Block(devices[name], arena.nbytes, cached=True)
            self._blocks.append(block)
            for buffer, offset in arena.offsets.items():
                self.arrays[buffer] = block.view(offset, buffer.shape, buffer.dtype)
                if buffer.contents is not None:
                    block.device.backend.upload(self.arrays[buffer], buffer.contents)
        for variable, buffer in plan.variables.items():
            self.arrays[buffer] = state.buffer(variable, devices[buffer.device]).array
        for buffer in plan.statuses:
            self.arrays[buffer] = devices[buffer.device].status

    def stage(self, feeds: Staged) -> None:
        """Copy the feeds into their buffers. Resident data that is there already is left."""
        for number, data in enumerate(feeds):
            if data is self._copied[number]:
                continue
            buffer = self._plan.feeds[number]
            device = self._devices[buffer.device]
            self._copied[number] = None
            if isinstance(data, VariableBuffer):
                send(device, self.arrays[buffer], data.device, data.array)
                self._copied[number] = data
            else:
                deliver(device.backend, self.arrays[buffer], data)

    def fetch(self) -> list[Array]:
        return [device.backend.download(self.arrays[buffer]) for device, buffer in self._outputs]

    def free(self) -> None:
        self._copied = []
        self.arrays.clear()
        for block in self._blocks:
            block.free()
