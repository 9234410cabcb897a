"""Moving state onto devices: data from `put`, and everything when the set-up changes."""

from __future__ import annotations

import gc
from collections.abc import Sequence

from nbflow.ir.errors import DeviceError, OutOfMemoryError
from nbflow.ir.messages import lines_of, name_of
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Variable
from nbflow.runtime.memory.devices import Device
from nbflow.runtime.memory.eviction import Programs
from nbflow.runtime.memory.shortage import LimitError, shortage
from nbflow.runtime.memory.variables import Home, State
from nbflow.runtime.setup import Setup

_KEPT = "The old set-up stays."


def check_move(old: Setup, new: Setup, state: State, programs: Programs) -> None:
    """Refuse a set-up that lacks a variable's device, or is too small for the live state."""
    if _obstacle(state, old, new):
        gc.collect()  # a model that nothing refers to any more is no obstacle
        programs.free_dropped()
        if error := _obstacle(state, old, new):
            raise error


def move_in(variables: Sequence[Variable], setup: Setup, state: State, programs: Programs) -> None:
    """Give parked variables their homes in `setup`."""
    for device, group in _by_device(variables, setup).items():
        if programs.make_room({device: _total_bytes(group)}):
            raise _too_little(device, group)
        for variable in group:
            state.home(variable, device)
        device.backend.synchronize()


def house(
    variable: Variable, data: Array | None, setup: Setup, state: State, programs: Programs
) -> Home:
    """Give resident data a home, in which other devices find it finished."""
    device, nbytes = setup.devices[setup.place(variable.node)], variable.initial.nbytes
    setup.executor.wait([device.name])
    if programs.make_room({device: nbytes}):
        there = [other for other, home in state.buffers.items() if home.device is device]
        remedy = "Feed it in batches, or raise the limit with configure."
        raise OutOfMemoryError(shortage("This data", device, nbytes, there, remedy))
    home = state.home(variable, device, data)
    device.backend.synchronize()
    return home


def _by_device(variables: Sequence[Variable], setup: Setup) -> dict[Device, list[Variable]]:
    groups: dict[Device, list[Variable]] = {}
    for variable in variables:
        groups.setdefault(setup.devices[setup.place(variable.node)], []).append(variable)
    return groups


def _total_bytes(variables: Sequence[Variable]) -> int:
    return sum(variable.initial.nbytes for variable in variables)


def _too_little(device: Device, variables: Sequence[Variable]) -> LimitError:
    nbytes = _total_bytes(variables)
    return LimitError(shortage("The live state", device, nbytes, variables, _KEPT))


def _obstacle(state: State, old: Setup, new: Setup) -> DeviceError | None:
    for variable in state.variables():
        node = variable.node
        stale = node.origin.cell and node.origin.cell.replaced and variable not in state.buffers
        if not stale and old.find(node) and not new.find(node):
            return DeviceError(
                f"{name_of(variable)} is placed on {node.origin.device}, but the new devices would "
                f"be {', '.join(new.devices)}.\n{lines_of([variable])}\n{_KEPT} Keep that device, "
                "or let its variables move with nf.DeviceConfig(soft_placement=True)."
            )
    for device, variables in _by_device(list(state.buffers), new).items():
        if _total_bytes(variables) > device.memory_limit_bytes:
            return _too_little(device, variables)
    return None
