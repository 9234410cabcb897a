"""Data parallelism as a rewrite of the forward graph.

Each node that treats examples one by one is copied to every device, for that device's rows. Where
examples meet, as in the mean of a loss or in batch norm, the rows are joined again. So the result
is that of one device whatever the loss, and `grad` finds the transfers of the backward pass.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any, cast

from nbflow.compiler.passes import specialise
from nbflow.ir import dims, origin
from nbflow.ir.errors import DeviceError, GraphError
from nbflow.ir.graph import Function, Kind, Node, Value
from nbflow.ir.messages import lines_of
from nbflow.ir.traversal import functions, inline, ordered, rebuild
from nbflow.ops.core import modes
from nbflow.ops.core.scopes import device_name
from nbflow.ops.core.sources import placeholder_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.gather_scatter import gather_op
from nbflow.ops.shapes.slicing import concatenate_op, pad_op, slice_along, slice_op
from nbflow.ops.shapes.views import broadcast_op, reshape_op, transpose_op
from nbflow.train.objective import Objective

_UNKNOWN = (Kind.INPUT, Kind.FORMULA, Kind.SCATTER, Kind.HOST, Kind.WHILE)


def checked_devices(devices: Any) -> list[str]:
    """The standard names of a user's devices, given by name or as `session.devices`."""
    if devices is None:
        return []
    listed = [devices] if isinstance(devices, str) else list(devices)
    names = [device_name(getattr(device, "name", device)) for device in listed]
    if not names or len(set(names)) < len(names):
        raise DeviceError(f'devices names each device once, as in ["gpu:0", "gpu:1"], not {names}.')
    return names


def spread(
    objective: Objective, batched: Sequence[Tensor], whole: Container[Value], devices: Sequence[str]
) -> Objective:
    """`objective`, with the rows of the `batched` inputs shared out among `devices`."""
    symbols = {name for x in batched if x.ndim for name in dims.symbols(x.shape[0])}
    if not symbols:
        raise GraphError(
            "devices= splits the batch, so the data needs a first dim that can vary.\n"
            f'{lines_of(batched)}\nName it, as in nf.placeholder(("batch", ...)).'
        )
    results = [objective.loss, *objective.metrics.values()]
    shards = _Shards(symbols, devices)
    for node in ordered(results, whole):
        if not set(node.outputs) & set(batched):
            shards.add(node)
    loss, *metrics = (cast(Tensor, shards.joined(value)) for value in results)
    named = dict(zip(objective.metrics, metrics, strict=True))
    return Objective(loss, named, objective.optimizer, list(objective.gradients))


class _Shards:
    """For each value of the old graph, its stand-in in one piece, in parts, or both."""

    def __init__(self, symbols: set[str], devices: Sequence[str]) -> None:
        self._symbols, self._devices = symbols, devices
        self._joined: dict[Value, Value] = {}
        self._parts: dict[Value, list[Value]] = {}

    def add(self, node: Node) -> None:
        if not self._treats_rows_alone(node):
            with origin.inheriting(node.origin):
                outputs = rebuild(node, tuple(map(self.joined, node.inputs)))
            self._joined.update(zip(node.outputs, outputs, strict=True))
            return
        inputs = zip(*map(self._split, node.inputs), strict=True)
        copies = [self._copy(node, number, operands) for number, operands in enumerate(inputs)]
        self._parts.update(zip(node.outputs, map(list, zip(*copies, strict=True)), strict=True))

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
        sizes: dict[str, Any] = {name: after[name] - before[name] for name in self._symbols}
        with origin.inheriting(node.origin._replace(device=self._devices[number])):
            holes = [placeholder_op(shape=x.shape, dtype=x.dtype) for x in node.inputs]
            sized = specialise([*holes, *rebuild(node, tuple(holes))], sizes)
        return inline(Function(tuple(sized[: len(holes)]), tuple(sized[len(holes) :])), operands)

    def _axes(self, value: Value) -> list[int]:
        return [axis for axis, dim in enumerate(value.shape) if dims.symbols(dim) & self._symbols]

    def _treats_rows_alone(self, node: Node) -> bool:
        """A cautious answer: a wrong no only keeps the node on one device."""
        op, batched = node.op, [x for x in node.inputs if self._axes(x)]
        if op.kind in _UNKNOWN or op is modes.track or not (batched or op is broadcast_op):
            return False
        if not all(map(self._has_whole_rows, [*batched, *node.outputs])):
            return False
        if op is gather_op:
            return node.inputs[0] not in batched
        if bodies := functions(node).values():
            return not self._counts_rows(node) and all(map(self._body_treats_rows_alone, bodies))
        if op is reshape_op or "along" in node.attrs:  # the second is a convolution or a pooling
            return all(self._axes(x) == [0] for x in [*batched, *node.outputs])
        if op is transpose_op or op is broadcast_op:
            return True
        (axis,), x, y = self._axes(batched[0]), batched[0], node.outputs[0]
        if op is slice_op or op is pad_op:
            start, step = node.attrs["starts"][axis], node.attrs["steps"][axis]
            return bool(start == 0 and step == 1 and x.shape[axis] == y.shape[axis])
        worked_on = node.attrs.get("axes", node.attrs.get("axis", ()))
        return axis not in (worked_on if isinstance(worked_on, tuple) else (worked_on,))

    def _body_treats_rows_alone(self, body: Function) -> bool:
        nodes = ordered(body.results)
        used = (n for n in nodes if n.inputs and any(map(self._axes, [*n.inputs, *n.outputs])))
        return not any(map(self._counts_rows, nodes)) and all(map(self._treats_rows_alone, used))

    def _counts_rows(self, node: Node) -> bool:
        """Whether it loops over the rows, numbers them, or has their count as its value."""
        count = node.attrs.get("length", node.attrs.get("size"))
        return isinstance(count, dims.Size) and bool(dims.symbols(count) & self._symbols)

    def _has_whole_rows(self, value: Value) -> bool:
        """Whether exactly one of its dims varies with the batch, and in proportion to it."""
        if len(axes := self._axes(value)) != 1:
            return False
        dim = value.shape[axes[0]]
        doubled = {name: dims.as_dim(name) * 2 for name in self._symbols}
        return dims.substitute(dim, doubled) == dim * 2
