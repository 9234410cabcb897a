"""Masks, which put a known value in the padding of a tensor, and the true sizes that they read."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from nbflow.compiler.sizes import sizes_among
from nbflow.ir import scalar
from nbflow.ir.dims import Size
from nbflow.ir.graph import Function, Kind, Node, Value
from nbflow.ir.index import Index, Position
from nbflow.ir.scalar import Operand, Scalar
from nbflow.ir.traversal import ordered, rebuild, rewrite
from nbflow.ir.types import Array
from nbflow.ops.core.record import TensorOp, like_first
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.families import elementwise
from nbflow.ops.shapes.slicing import slice_along

Along = tuple[tuple[int, int], ...]
"""Axes, each with the place of its true size in the feed of sizes."""


def corner(shape: tuple[int, ...]) -> tuple[Any, ...]:
    """The index of the true elements in a padded array."""
    return *map(slice, shape), ...


def with_zeros_to(array: Array, shape: tuple[int, ...]) -> Array:
    """`array`, padded."""
    padded = np.zeros(shape, array.dtype)
    padded[corner(array.shape)] = array
    return padded


def _reference(x: Array, sizes: Array, *, along: Along, fill: Any) -> Array:
    masked = x.copy()
    for axis, place in along:
        np.moveaxis(masked, axis, 0)[sizes[place] :] = fill
    return masked


def _element(position: Position, x: Operand, sizes: Operand, *, along: Along, fill: Any) -> Scalar:
    tests = (scalar.index(position[axis]) < sizes.at((Index.of(at),)) for axis, at in along)
    return scalar.select(functools.reduce(operator.and_, tests), x.at(position), fill)


mask_op = TensorOp("mask", Kind.INDEXED, infer=like_first, reference=_reference, scalar=_element)
"""`x` with `fill` beyond the true size of some axes. It selects, since 0 * NaN would be NaN."""

zero_padded = elementwise(
    "zero_padded", takes="any", reference=lambda x: x, scalar=lambda x: x, simplify=lambda x: x
)
"""`x`, with its builder's promise that zeros follow its true elements. It then needs no mask."""


class TrueSizes:
    """The vector of true sizes, as one graph or loop body sees it. All share `places`."""

    def __init__(self, vector: Tensor, places: dict[Size, int], zeroed: Iterable[Value] = ()):
        self.vector, self.places = vector, places
        self._zeroed = set(zeroed)
        """The values whose padding is zero as they are."""
        self._wanted: dict[Value, Along] = {}

    def place(self, dim: Size) -> int:
        """Where `dim` is in the vector, which grows as more are asked for."""
        return self.places.setdefault(dim, len(self.places))

    def of(self, dim: Size) -> Tensor:
        """The true value of `dim`, as an int64 scalar."""
        return slice_along(self.vector, 0, self.place(dim), 1).reshape(())

    def note_zeroed(self, x: Value) -> None:
        """Take note that the padding of `x` is zero as it is."""
        self._zeroed.add(x)

    def masked(self, x: Value, fill: Any, axes: Iterable[int] | None = None) -> Value:
        """`x` with `fill` in the padding of `axes`, or of all axes."""
        along = self._along(x, range(x.ndim) if axes is None else axes)
        if not along or (fill == 0 and x in self._zeroed):
            return x
        return mask_op(x, self.vector, along=along, fill=x.dtype.type(fill).item())

    def zeroed(self, x: Value) -> Value:
        """`x` with zeros in all its padding, for an op that reads it from memory.

        The mask goes before any views, where it can join the kernel that computes the value.
        """
        node = x.node
        if node.op.kind in (Kind.VIEW, Kind.WINDOW) and _padding(x) == _padding(node.inputs[0]):
            return rebuild(node, (self.zeroed(node.inputs[0]),))[0] if _padding(x) else x
        if node.op.kind not in (Kind.INPUT, Kind.VIEW, Kind.WINDOW, Kind.FORMULA) and _padding(x):
            self._wanted[x] = self._along(x, range(x.ndim))
        return self.masked(x, 0)

    def shared(self, results: Sequence[Value]) -> list[Value]:
        """`results` with every reader of a zeroed value reading that, so that only it is stored."""
        wanted, used = self._wanted, set(ordered(results))
        masks = {n for n in used if n.op is mask_op and n.attrs["fill"] == 0}
        stored = {n.inputs[0] for n in masks if wanted.get(n.inputs[0]) == n.attrs["along"]}

        def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
            if node in masks and node.inputs[0] in stored:
                return inputs[:1]
            if stacks := stored.intersection(_whole_stacks(node)):
                outputs = self._zeroing_rows(node, inputs, stacks)
            else:
                outputs = rebuild(node, inputs)
            late = stored.intersection(node.outputs) - stacks
            return [
                self._labelled(self.masked(new, 0), old) if old in late else new
                for old, new in zip(node.outputs, outputs, strict=True)
            ]

        return rewrite(results, rule)

    def _zeroing_rows(
        self, scan: Node, inputs: tuple[Value, ...], stacks: set[Value]
    ) -> Sequence[Value]:
        """A padded scan that masks each row of `stacks` as it computes it, which saves a pass."""
        parameters, results = scan.attrs["body"]
        inner = TrueSizes(parameters[-1], self.places)
        pairs = zip(scan.outputs, results, strict=True)
        rows = inner.shared([inner.zeroed(row) if y in stacks else row for y, row in pairs])
        return rebuild(scan, inputs, {**scan.attrs, "body": Function(parameters, tuple(rows))})

    @staticmethod
    def _labelled(new: Value, old: Value) -> Value:
        new.label = old.label
        return new

    def _along(self, x: Value, axes: Iterable[int]) -> Along:
        dynamic = (axis for axis in axes if isinstance(x.shape[axis], Size))
        return tuple((axis, self.place(cast(Size, x.shape[axis]))) for axis in dynamic)


def _whole_stacks(node: Node) -> Sequence[Value]:
    """The stacks of a scan that visits all their rows."""
    whole = node.op.kind is Kind.SCAN and "stop" not in node.attrs
    return node.outputs[node.attrs["carries"] :] if whole else ()


def _padding(x: Value) -> Counter[Size]:
    return Counter(sizes_among(x.shape))
