"""Data parallelism as a rewrite of the forward graph.

Each node that treats examples one by one is copied to every device, for that device's rows. Where
examples meet, as in the mean of a loss or in batch norm, the rows are joined again. So the result
is that of one device whatever the loss, and `grad` finds the transfers of the backward pass.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any, cast

from nbflow.ir import dims, origin
from nbflow.ir.errors import DeviceError, GraphError
from nbflow.ir.graph import Node, Value
from nbflow.ir.messages import lines_of
from nbflow.ir.traversal import ordered, rebuild, resized
from nbflow.ops.core import modes
from nbflow.ops.core.scopes import device_name
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.slicing import concatenate_op, slice_along
from nbflow.transforms.rows import keeps_rows_apart, row_symbols, varying_axes


def checked_devices(devices: Any) -> list[str]:
    """The standard names of a user's devices, given by name or as `session.devices`."""
    if devices is None:
        return []
    listed = [devices] if isinstance(devices, str) else list(devices)
    names = [device_name(getattr(device, "name", device)) for device in listed]
    if not names or len(set(names)) < len(names):
        raise DeviceError(f'devices names each device once, as in ["gpu:0", "gpu:1"], not {names}.')
    return names


def spread_rows(
    results: Sequence[Tensor],
    batched: Sequence[Tensor],
    whole: Container[Value],
    devices: Sequence[str],
) -> list[Tensor]:
    """`results`, with the rows of the `batched` inputs shared out among `devices`."""
    if not (symbols := row_symbols(batched)):
        raise GraphError(
            "devices= splits the batch, so the data needs a first dim that can vary.\n"
            f'{lines_of(batched)}\nName it, as in nf.placeholder(("batch", ...)).'
        )
    shards = _Shards(symbols, devices)
    for node in ordered(results, whole):
        if not set(node.outputs) & set(batched):
            shards.add(node)
    return [cast(Tensor, shards.joined(value)) for value in results]


class _Shards:
    """For each value of the old graph, its stand-in in one piece, in parts, or both."""

    def __init__(self, symbols: set[str], devices: Sequence[str]) -> None:
        self._symbols, self._devices = symbols, devices
        self._joined: dict[Value, Value] = {}
        self._parts: dict[Value, list[Value]] = {}

    def add(self, node: Node) -> None:
        # Running averages move once for each node that tracks them, so those are not copied.
        if node.op is modes.track or not keeps_rows_apart(node, self._symbols):
            with origin.inheriting(node.origin):
                outputs = rebuild(node, tuple(map(self.joined, node.inputs)))
            self._joined.update(zip(node.outputs, outputs, strict=True))
            return
        inputs = zip(*map(self._split, node.inputs), strict=True)
        copies = [self._copy(node, number, operands) for number, operands in enumerate(inputs)]
        for y, *parts in zip(node.outputs, *copies, strict=True):
            if self._axes(y):
                self._parts[y] = parts
            else:  # such as a loop's counter, which every copy has
                self._joined[y] = parts[0]

    def joined(self, value: Value) -> Value:
        if value in self._parts and value not in self._joined:
            with origin.inheriting(value.node.origin._replace(device=None)):
                axis = self._axes(value)[0]
                self._joined[value] = concatenate_op(*self._parts[value], axis=axis)
        return self._joined.get(value, value)

    def _split(self, value: Value) -> list[Value]:
        if not (axes := self._axes(value)):
            return [self.joined(value)] * len(self._devices)
        if value not in self._parts:
            whole, dim = cast(Tensor, self.joined(value)), value.shape[axes[0]]
            cuts = [dims.substitute(dim, self._before(n)) for n in range(len(self._devices) + 1)]
            with origin.inheriting(value.node.origin):
                self._parts[value] = [
                    slice_along(whole, axes[0], start, end - start) for start, end in pairwise(cuts)
                ]
        return self._parts[value]

    def _before(self, number: int) -> dict[str, dims.Dim]:
        """How many rows the devices before this one take. The first get the odd ones."""
        count = len(self._devices)
        return {s: (dims.as_dim(s) * number + count - 1) // count for s in self._symbols}

    def _copy(self, node: Node, number: int, operands: Sequence[Value]) -> list[Value]:
        before, after = self._before(number), self._before(number + 1)
        sizes = {name: after[name] - before[name] for name in self._symbols}
        with origin.inheriting(node.origin._replace(device=self._devices[number])):
            return list(rebuild(node, tuple(operands), resized(node, sizes)))

    def _axes(self, value: Value) -> list[int]:
        return varying_axes(value, self._symbols)
