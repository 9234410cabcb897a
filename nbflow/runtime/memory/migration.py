"""Moving live data onto and off devices: for `put`, `release` and `configure`.

The caller of each function holds the session's lock.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence

from nbflow.ir.errors import DeviceError, FeedError, OutOfMemoryError
from nbflow.ir.graph import Value
from nbflow.ir.messages import lines_of, name_of
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Variable
from nbflow.runtime.context import Context
from nbflow.runtime.feeds.conversion import as_array
from nbflow.runtime.feeds.resident import Resident
from nbflow.runtime.memory.devices import Device
from nbflow.runtime.memory.shortage import LimitError, shortage
from nbflow.runtime.memory.variables import VariableBuffer, VariableStore
from nbflow.runtime.setup import Setup
from nbflow.support.interrupts import uninterrupted

_KEPT = "The old set-up stays."


def put(context: Context, data: Array, device: str | None) -> Resident:
    """A copy of `data` on a device, which is freed some time after its handle has gone."""
    resident = Resident(data, device)
    buffer_of(context, resident, data)
    weakref.finalize(resident, context.programs.dropped.append, resident.variable)
    return resident


def buffer_of(context: Context, resident: Resident, data: Array | None = None) -> VariableBuffer:
    """The buffer of resident data. It is made if need be, and other devices find it filled."""
    variable, state = resident.variable, context.state
    if buffer := state.find(variable):
        return buffer
    setup = context.setup
    device = setup.devices[setup.place(variable.node)]
    setup.executor.wait([device.name])
    if context.programs.make_room({device: resident.nbytes}, setup):
        there = [other for other, buffer in state.loaded().items() if buffer.device is device]
        remedy = "Feed it in batches, or raise the limit with configure."
        raise OutOfMemoryError(shortage("This data", device, resident.nbytes, there, remedy))
    buffer = state.buffer(variable, device, data)
    device.backend.synchronize()
    return buffer


def converted(context: Context, resident: Resident, tensor: Value) -> Resident:
    """Resident data in the type of the tensor that it is fed to."""
    if resident.variable not in context.state:
        raise FeedError("This feed was put on a device by another session. Use that session.")
    if resident.dtype == tensor.dtype:
        return resident
    if tensor.dtype not in resident.conversions:
        context.synchronize()
        array = as_array(tensor, context.state.read(resident.variable))
        node = resident.variable.node
        device = node.origin.device and context.setup.find(node)
        resident.conversions[tensor.dtype] = put(context, array, device)
    return resident.conversions[tensor.dtype]


def offload_all(context: Context) -> None:
    """Move the variables to the host, and unload all programs."""
    context.synchronize()
    offload_now(context)


def offload_now(context: Context) -> None:
    """`offload_all` when no job is left. A failed check stays for its own thread to find."""
    context.programs.free_dropped()
    context.programs.evict()
    for variable in context.state.loaded():
        context.state.offload(variable)


def change_setup(context: Context, new: Setup) -> None:
    """Move everything to the devices of `new`. If that fails, the old set-up stays whole."""
    old, state = context.setup, context.state
    context.synchronize()
    context.programs.free_dropped()
    if _obstacle(state, old, new):
        gc.collect()  # a model that nothing refers to any more is no obstacle
        context.programs.free_dropped()
        if error := _obstacle(state, old, new):
            raise error
    with uninterrupted():
        variables = list(state.loaded())
        try:
            _move(context, variables, new)
        except Exception:
            _move(context, variables, old)
            raise


def _move(context: Context, variables: Sequence[Variable], setup: Setup) -> None:
    offload_all(context)
    context.current = setup
    for subgraph in context.programs.subgraphs:
        subgraph.forget_bounds()
    for device, group, nbytes in _by_device([v for v in variables if v in context.state], setup):
        if context.programs.make_room({device: nbytes}, setup):
            raise LimitError(shortage("The live state", device, nbytes, group, _KEPT))
        for variable in group:
            context.state.buffer(variable, device)
        device.backend.synchronize()


def _by_device(
    variables: Sequence[Variable], setup: Setup
) -> list[tuple[Device, list[Variable], int]]:
    groups: dict[Device, list[Variable]] = {}
    for variable in variables:
        groups.setdefault(setup.devices[setup.place(variable.node)], []).append(variable)
    return [(at, group, sum(v.initial.nbytes for v in group)) for at, group in groups.items()]


def _obstacle(state: VariableStore, old: Setup, new: Setup) -> DeviceError | None:
    for variable in state.variables():
        node = variable.node
        stale = node.origin.cell and node.origin.cell.replaced and not state.find(variable)
        if not stale and old.find(node) and not new.find(node):
            return DeviceError(
                f"{name_of(variable)} is placed on {node.origin.device}, but the new devices would "
                f"be {', '.join(new.devices)}.\n{lines_of([variable])}\n{_KEPT} Keep that device, "
                "or let its variables move with nf.DeviceConfig(soft_placement=True)."
            )
    for device, group, nbytes in _by_device(list(state.loaded()), new):
        if nbytes > device.memory_limit_bytes:
            return LimitError(shortage("The live state", device, nbytes, group, _KEPT))
    return None
