"""The value of a tensor over many batches: what it would be if they were all one batch.

The mean of the batches' values is right only for a mean over rows. In general, a graph is cut
where its rows meet. What crosses the cut, its *parts*, is added up or gathered batch by batch, and
the rest of the graph, its *head*, runs once on the totals. So a masked mean is a sum over a sum, F1
is a formula of three sums, and AUC is computed from the gathered scores.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np

from nbflow import ops
from nbflow.ir import dims, origin
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.traversal import ordered, rewrite
from nbflow.ir.types import FLOAT64, Array
from nbflow.ops.core import modes
from nbflow.ops.core.sources import size_op
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.session import Session
from nbflow.transforms.rows import row_axes, row_symbols, varying_axes

How = Literal["sum", "mean", "max", "min", "gather"]
Parts = dict[Value, How]

_REDUCTIONS: dict[str, How] = {
    "sum": "sum",
    "max": "max",
    "min": "min",
    "mean": "mean",
    "softmax_cross_entropy": "mean",
}
_LINEAR = ("add", "subtract", "negative", "cast", "sum", "mean")
_EMPTY = {"max": -math.inf, "min": math.inf}
_MOST_PAIRED_ROWS = 20_000
"""For a head that compares every row with every other."""


class Rows:
    """How the values of a graph depend on the rows of a batch, which the `batched` tensors are fed.

    With `ragged`, the other dynamic dims may differ from batch to batch too. So they may in the
    batches of an iterable, whose rows need not be the first axis.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        batched: Sequence[Tensor],
        whole: Any,
        iterated: bool,
        ragged: bool = False,
    ) -> None:
        self.batched, self._ragged = [x for x in batched if x.ndim], ragged or iterated
        shapes = [x.shape for x in self.batched]
        axes = dims.batch_axes(shapes) if iterated else [0] * len(shapes)
        self.dims = [shape[axis] for shape, axis in zip(shapes, axes, strict=True)]
        """The number of rows of each of `batched`."""
        self._fed = {*batched, *whole}
        self._symbols = row_symbols(self.batched, axes)
        self._of_data = row_axes(outputs, self.batched, axes) if self._symbols else {}
        self.apart = {x: axis for x, axis in self._of_data.items() if axis is not None}
        """The values in which each row depends on that row alone, with the axis of the rows."""
        self._drifting: set[Value] = set()
        """Those that may change from batch to batch for another reason than the data."""
        for node in ordered(outputs, self._fed):
            source = isinstance(node.outputs[0], Variable) or node.op in (modes.tick, size_op)
            if source or any(x in self._drifting for x in node.inputs):
                self._drifting.update(node.outputs)

    def count(self) -> Tensor:
        """The number of rows in the batch."""
        return ops.constant(self.dims[0] if self.dims else 1, FLOAT64)

    def counts(self, dim: dims.Dim) -> bool:
        """Whether `dim` goes with the number of rows."""
        return bool(dims.symbols(dim) & self._symbols)

    def meet_in(self, node: Node) -> bool:
        """Whether rows that were apart in the inputs of `node` are not in its result."""
        apart = [x in self.apart for x in node.inputs if x in self._of_data]
        return bool(apart) and all(apart) and node.outputs[0] not in self.apart

    def axes(self, value: Value) -> list[int]:
        """The axes of `value` whose size goes with the number of rows."""
        return varying_axes(value, self._symbols)

    def parts(self, value: Tensor, gather: bool) -> Parts:
        """Where to cut the graph of `value`.

        Without `gather`, the cut is at the last reductions over rows, whatever lies behind them.
        """
        if not self._symbols:
            return {value: "mean"}
        parts: Parts = {}
        seen, stack = set(), [cast(Value, value)]
        while stack:
            if (x := stack.pop()) in seen:
                continue
            seen.add(x)
            if how := self._how(x, gather):
                parts[x] = how
            elif x not in self._fed and (x in self._of_data or x in self._drifting):
                stack += x.node.inputs
        return parts if gather or "gather" not in parts.values() else {value: "mean"}

    def weight(self, part: Value) -> Tensor:
        """How much the batch counts in a part that is a mean: its number of rows, or of tokens."""
        return ops.constant(self._counted(part), FLOAT64) if self._counted(part) else self.count()

    def is_mean(self, value: Tensor, parts: Parts) -> bool:
        """Whether the mean of the batches' values, weighted by their rows, is all that it takes."""
        if not self._symbols or value not in self._of_data:
            return True
        for part, how in parts.items():
            others = dims.symbols(self._counted(part) or 1) - self._symbols
            if how != "mean" or (others and self._ragged):
                return False
        return all(map(self._is_linear, ordered([value], parts.keys() | self._fed)))

    def _how(self, x: Value, gather: bool) -> How | None:
        node, static = x.node, all(isinstance(dim, int) for dim in x.shape)
        if x not in self._of_data:
            return "mean" if x in self._drifting and not x.ndim and x.dtype.kind == "f" else None
        if self.axes(x):
            return "gather" if x in self.apart else None
        if node.op is size_op:
            size = node.attrs["size"]
            doubled = dims.substitute(size, {s: dims.as_dim(s) * 2 for s in self._symbols})
            return "sum" if doubled == size * 2 else None if gather else "mean"
        if node.op.name == "divide" and node.inputs[1].node.op is size_op:  # a mean, written out
            return "mean" if all(self._how(y, gather) == "sum" for y in node.inputs) else None
        with_rows = [y for y in node.inputs if self.axes(y)]
        if not (static and with_rows):
            return None
        summed = node.op.kind is Kind.CONTRACTION
        how = "sum" if summed else _REDUCTIONS.get(node.op.name)
        if not gather:
            return how or "mean"
        return how if all(y in self.apart for y in node.inputs if y in self._of_data) else None

    def _counted(self, part: Value) -> dims.Dim | None:
        if part.node.op.name == "divide" and part.node.inputs[1].node.op is size_op:
            return cast(dims.Dim, part.node.inputs[1].node.attrs["size"])
        operand = next((y for y in part.node.inputs if self.axes(y)), None)
        if operand is None:
            return None
        return dims.count(dim for dim in operand.shape if not isinstance(dim, int))

    def _is_linear(self, node: Node) -> bool:
        varying = [x in self._of_data for x in node.inputs]
        if not any(varying):
            return not any(y in self._of_data for y in node.outputs)
        if node.op.name in ("multiply", "divide"):
            return varying != [True, True] and not (node.op.name == "divide" and varying[1])
        exact = node.op.name != "cast" or node.outputs[0].dtype.kind == "f"
        return exact and (node.op.name in _LINEAR or node.op.kind is Kind.VIEW)


class Total:
    """Variables that add up the `parts` of `value`. Where `first` holds, they start again."""

    def __init__(
        self, value: Tensor, parts: Parts, rows: Rows, first: Tensor | None = None
    ) -> None:
        self._rows, self.first = rows, first
        self.updates: dict[Variable, Tensor] = {}
        """What adds a batch."""
        self.gathered = [cast(Tensor, x) for x, how in parts.items() if how == "gather"]
        """What has to be fetched from each batch, for `finish`."""
        self.totals: dict[Value, Tensor] = {}
        """For each other part, its value over all batches so far."""
        self.shares: dict[Value, Tensor] = {}
        """For each mean, the batch's share in it, once all batches have been added."""
        for part, how in cast(dict[Tensor, How], parts).items():
            if how == "mean":
                weight = rows.weight(part)
                weights = self._add(weight, "sum")
                self.shares[part] = weight / weights
                total = self._add(weight * ops.cast(part, FLOAT64), "sum") / weights
                self.totals[part] = ops.cast(total, part.dtype)
            elif how != "gather":
                self.totals[part] = ops.cast(self._add(part, how), part.dtype)
        stop = {x: x for x in self.gathered} | self.totals
        self.result = cast(Tensor, rewrite([value], replacements=stop)[0])
        """The head: `value` from the totals and from the gathered parts."""
        self._step: Any = None

    def head(self) -> list[Node]:
        """The nodes that `finish` runs."""
        return ordered([self.result], set(self.gathered))

    def pairs_rows(self) -> bool:
        """Whether the head compares every row with every other."""
        return any(len(self._rows.axes(x)) > 1 for node in self.head() for x in node.outputs)

    def runs_the_model(self) -> bool:
        """Whether the head has weights or a loop, so that it is more than a formula for a score."""
        return any(
            node.op.kind is Kind.SCAN
            or (isinstance(x := node.outputs[0], Variable) and x not in self.updates)
            for node in self.head()
        )

    def empty(self) -> dict[Variable, Array]:
        """The values of its variables before the first batch."""
        return {variable: variable.initial for variable in self.updates}

    def finish(
        self,
        session: Session,
        chunks: Sequence[Sequence[Array]],
        rows: int,
        whole: Mapping[Any, Any],
    ) -> Array:
        """The value over `rows` rows. `chunks` has, for each gathered part, its batches.

        Raises `ValueError` if those do not fit together, or `MemoryError` if there are too many.
        """
        if rows > _MOST_PAIRED_ROWS and self.pairs_rows():
            raise MemoryError(f"it pairs all rows, which is done for up to {_MOST_PAIRED_ROWS:,}")
        if self._step is None:
            self._step = session.compile(self.result)
            self._step.warns_if_stale = False
            self._sizers = [ops.placeholder((size,), "bool") for size in set(self._rows.dims)]
        feeds = {x: np.broadcast_to(False, rows) for x in self._sizers}
        for part, arrays in zip(self.gathered, chunks, strict=True):
            feeds[part] = joined(arrays, self._rows.apart[part])
        result: Array = self._step({**whole, **feeds})
        return result

    def _add(self, part: Tensor, how: str) -> Variable:
        with origin.within(device=None):
            total = ops.variable(np.full(part.sizes, _EMPTY.get(how, 0)), FLOAT64, "total", False)
            old = total if self.first is None else ops.where(self.first, total.initial, total)
            combine = {"max": ops.maximum, "min": ops.minimum}.get(how, ops.add)
            self.updates[total] = combine(old, ops.cast(part, FLOAT64))
        return total


def joined(arrays: Sequence[Array], axis: int) -> Array:
    """The batches end to end. Raises `ValueError` with their shapes if they do not fit."""
    shapes = {a.shape[:axis] + a.shape[axis + 1 :]: a.shape for a in arrays}
    if len(shapes) > 1:
        first, second, *_ = shapes.values()
        raise ValueError(f"one batch gives the shape {first}, and another {second}")
    return np.concatenate(arrays, axis)
