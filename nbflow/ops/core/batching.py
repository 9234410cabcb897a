"""Batching rules that many ops share: how an op runs over an added first axis (see `Op.batch`)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbflow.ir.dims import Dim
from nbflow.ir.graph import Node, Value
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.views import broadcast_to, shifted


def mapped(node: Node, values: Sequence[Value]) -> tuple[bool, ...]:
    """For each of `values`, which stand for the inputs of `node`, whether it has the added axis."""
    return tuple(new.ndim > old.ndim for new, old in zip(values, node.inputs, strict=True))


def added_size(node: Node, values: Sequence[Value]) -> Dim:
    """The size of the added axis."""
    return values[mapped(node, values).index(True)].shape[0]


def with_axis(node: Node, values: Sequence[Value]) -> list[Tensor]:
    """`values`, with those that lack the added axis repeated along it."""
    size = added_size(node, values)
    pairs = zip(values, mapped(node, values), strict=True)
    return [broadcast_to(x, x.shape if flag else (size, *x.shape)) for x, flag in pairs]


def same_op(node: Node, *values: Value, **attrs: Any) -> tuple[Value, ...]:
    """The rule of an op that takes any number of leading axes, and treats their entries alike."""
    return Node(node.op, with_axis(node, values), attrs).outputs


def along_axes(node: Node, *values: Value, **attrs: Any) -> tuple[Value, ...]:
    """The rule of an op that works along its `axis` or `axes`, and treats all other axes alike."""
    moved = {"axis": attrs["axis"] + 1} if "axis" in attrs else {"axes": shifted(attrs["axes"])}
    return same_op(node, *values, **attrs | moved)
