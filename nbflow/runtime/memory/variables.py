"""The values of variables. They belong to a session; a `Variable` holds only its first one."""

from __future__ import annotations

import weakref
from typing import cast

from nbflow.backends.protocol import DeviceArray
from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Node
from nbflow.ir.messages import lines_of, name_of
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Variable
from nbflow.runtime.feeds.conversion import deliver
from nbflow.runtime.memory.devices import Block, Device

_changed: weakref.WeakSet[Variable] = weakref.WeakSet()
"""The variables that some session has trained or assigned."""


class VariableBuffer(Block):
    """The one buffer of a variable. Compiled code holds its address, so it never moves."""

    def __init__(self, device: Device, value: Array) -> None:
        super().__init__(device, value.nbytes, cached=False)
        self.array: DeviceArray = self.view(0, value.shape, value.dtype)
        deliver(device.backend, self.array, value)

    def free(self) -> None:
        self.array = None
        super().free()


class VariableStore:
    """A variable is in a buffer on a device, offloaded to the host, or not yet used."""

    def __init__(self) -> None:
        self._buffers = weakref.WeakKeyDictionary[Node, VariableBuffer]()
        """By node, because each look-up compares its key with `==`, which is slow on a tensor."""
        self._offloaded: weakref.WeakKeyDictionary[Variable, Array] = weakref.WeakKeyDictionary()

    def __contains__(self, variable: Variable) -> bool:
        return variable.node in self._buffers or variable in self._offloaded

    def variables(self) -> list[Variable]:
        return [*self.loaded(), *self._offloaded]

    def loaded(self) -> dict[Variable, VariableBuffer]:
        """The variables that are on a device, and their buffers."""
        return {cast(Variable, node.outputs[0]): buffer for node, buffer in self._buffers.items()}

    def find(self, variable: Variable) -> VariableBuffer | None:
        """The variable's buffer, if it is on a device."""
        return self._buffers.get(variable.node)

    def buffer(
        self, variable: Variable, device: Device, value: Array | None = None
    ) -> VariableBuffer:
        """The variable's buffer, which is made and filled at its first use."""
        if not self.find(variable):
            value = self._offloaded.get(variable, variable.initial) if value is None else value
            self._buffers[variable.node] = VariableBuffer(device, value)
            self._offloaded.pop(variable, None)
        return self._buffers[variable.node]

    def read(self, variable: Variable) -> Array:
        """A copy of the value. A variable that only another session has trained is refused."""
        if buffer := self.find(variable):
            return buffer.device.backend.download(buffer.array)
        if variable in _changed and variable not in self._offloaded:
            raise GraphError(
                f"{name_of(variable)} has been trained in another session, and never used in this "
                f"one, which would give its untrained value.\n{lines_of([variable])}\n"
                "Pass the session that trained it as session=."
            )
        return self._offloaded.get(variable, variable.initial).copy()

    def write(self, variable: Variable, value: Array) -> None:
        """Set a variable to an array of its shape and type."""
        if buffer := self.find(variable):
            buffer.device.backend.upload(buffer.array, value)
        else:
            self._offloaded[variable] = value.copy()
        self.note_change(variable)

    @staticmethod
    def note_change(variable: Variable) -> None:
        _changed.add(variable)

    def offload(self, variable: Variable) -> None:
        """Move a value to the host. No program may refer to its buffer any more."""
        if self.find(variable):
            self._offloaded[variable] = self.read(variable)
            self._buffers.pop(variable.node).free()

    def discard(self, variable: Variable) -> None:
        """Forget a value. No program may refer to its buffer any more."""
        self._offloaded.pop(variable, None)
        if buffer := self._buffers.pop(variable.node, None):
            buffer.free()
