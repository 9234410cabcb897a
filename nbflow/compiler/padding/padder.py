"""The pass that makes a step's graph right at any bound of its dynamic dims."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from nbflow import ops
from nbflow.compiler.padding.control import padded_control
from nbflow.compiler.padding.host import on_true_elements
from nbflow.compiler.padding.masks import TrueSizes, zero_padded
from nbflow.compiler.padding.rearranging import AS_GATHERS
from nbflow.compiler.padding.skipping import with_given_mask, with_true_letters, with_true_rows
from nbflow.compiler.sizes import Sizes, all_nodes, dynamic_dims, sizes_among
from nbflow.compiler.step_graph import StepGraph
from nbflow.ir import dims, origin
from nbflow.ir.dims import Dim, Size
from nbflow.ir.graph import Kind, Node, Op, Rule, Value, next_serial
from nbflow.ir.messages import name_of
from nbflow.ir.traversal import OlderThan, functions, ordered, rebuild, resized, rewrite
from nbflow.ir.types import BOOL, FLOAT64, INT64
from nbflow.ops.algebra import cumulative
from nbflow.ops.core.sources import iota_op, placeholder_op, size_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.families import check
from nbflow.ops.neural import attention, convolution, windows
from nbflow.ops.shapes import gather_scatter, slicing, views

Inputs = tuple[Any, ...]

COUNT = "number of sizes"
"""The symbol for the length of the feed of true sizes."""


class Padded(NamedTuple):
    """A graph to compile at bounds. Its other feeds have to be padded with zeros."""

    graph: StepGraph
    true_dims: tuple[Size, ...]
    """The dims whose true values make up the graph's last feed."""
    pinned: dict[Size, Node]
    """The dims that a bound has to leave as they are, each with a node that needs that."""
    extents: dict[Size, Node]
    """The dims of tensors that a bound might make smaller, which it must not."""


def pad_graph(step: StepGraph, skipped: Container[str] = ()) -> Padded:
    """`step`, for sizes below its bounds. The device is told where the symbols `skipped` pad it."""
    nodes = [*(x.node for x in step.feeds), *ordered(step.results)]
    beside = next((node for node in nodes if dynamic_dims(node)), None)
    with origin.inheriting(beside.origin if beside else origin.Origin()):
        vector = placeholder_op(shape=(dims.as_dim(COUNT),), dtype=INT64)
    true = TrueSizes(vector, {}, zeroed=step.feeds)
    pinned, extents = dict[Size, Node](), dict[Size, Node]()
    results = _Padder(true, pinned, extents, skipped).whole(step.results)
    graph = step.with_values([*step.feeds, *results])._replace(feeds=(*step.feeds, vector))
    return Padded(graph, tuple(true.places), pinned, extents)


def expansion(node: Node, inputs: Sequence[Value]) -> list[Value] | None:
    """A composite in simpler ops, or `None` if writing those takes the sizes as numbers."""
    try:
        with origin.inheriting(node.origin):
            result = node.op.expand and node.op.expand(*inputs, **node.attrs)
    except Exception:  # if it is not for the sizes, the exact plan raises it again
        return None
    return None if result is None else list(result) if node.op.many else [result]


class _Padder:
    """Pads one graph or body. Each rule takes a node and its padded inputs."""

    def __init__(
        self,
        true: TrueSizes,
        pinned: dict[Size, Node],
        extents: dict[Size, Node],
        skipped: Container[str],
    ):
        self.true, self._pinned, self._extents, self._skipped = true, pinned, extents, skipped
        self._composite: Node | None = None
        self._unmerged: dict[Value, Value] = {}
        """The operand of each reshape that has become a gather."""

    def whole(self, results: Sequence[Value]) -> list[Value]:
        return self.true.shared(self._padded(results, ()))

    def _padded(self, values: Sequence[Value], keep: Container[Value]) -> list[Value]:
        return rewrite(values, self._rule, keep=keep)

    def _rule(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        inner = all_nodes(y for body in functions(node).values() for y in body.results)
        if not dynamic_dims(node) and not any(map(dynamic_dims, inner)):
            return rebuild(node, inputs)
        for dim in sizes_among(y.shape for y in node.outputs):
            if not dim.only_grows:
                self._extents.setdefault(dim, self._composite or node)
        if node.op in AS_GATHERS and (outputs := self._built(AS_GATHERS[node.op], node, inputs)):
            if node.op is views.reshape_op:
                self._unmerged[outputs[0]] = inputs[0]
            return outputs
        rule = _BY_OP.get(node.op) or _BY_KIND.get(node.op.kind, _Padder.pin)
        return rule(self, node, inputs)

    def _built(self, build: Rule, node: Node, inputs: Inputs) -> list[Value] | None:
        """What `build` makes of the operands, padded in turn."""
        existing = OlderThan(next_serial())
        result = build(*inputs, **node.attrs)
        return None if result is None else self._padded([result], existing)

    def pin(self, node: Node, inputs: Inputs, some: Iterable[Dim] | None = None) -> Sequence[Value]:
        """The last resort: the node is right if its dims, or `some`, are not padded at all."""
        for dim in sizes_among(dynamic_dims(node) if some is None else some):
            self._pinned.setdefault(dim, self._composite or node)
        return rebuild(node, inputs)

    def unchanged(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        """For an op whose true results come from true elements alone, wherever the padding ends."""
        return rebuild(node, inputs)

    def elementwise(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        return self.pin(node, inputs, node.attrs.values())

    def size(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        return [ops.cast(self.true.of(node.attrs["size"]), node.attrs["dtype"])]

    def promised(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        self.true.note_zeroed(inputs[0])
        return inputs

    def composite(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        """It stays whole, for a library to claim, if nothing in its expansion has to change."""
        existing, outer = OlderThan(next_serial()), self._composite
        parts = expansion(node, inputs)
        if parts is None:
            inner = all_nodes(y for body in functions(node).values() for y in body.results)
            return self.pin(node, inputs, [d for n in (node, *inner) for d in dynamic_dims(n)])
        self._composite = outer or node
        padded, self._composite = self._padded(parts, existing), outer
        if all(new is old for new, old in zip(padded, parts, strict=True)):
            return rebuild(node, inputs)
        for new, old in zip(padded, node.outputs, strict=True):
            new.label = new.label if new in existing else old.label
        return padded

    def reduction(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        assert node.op.scalar
        (x,) = inputs
        if x.dtype.kind in "iu":
            lowest, highest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        else:
            lowest, highest = (0, 1) if x.dtype.kind == "b" else (-np.inf, np.inf)  # type: ignore[assignment]
        neutral = {"add": 0, "mul": 1, "max": lowest, "min": highest}[node.op.scalar()]
        return rebuild(node, (self.true.masked(x, neutral, node.attrs["axes"]),))

    def contraction(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        """Both factors are masked, since a zero in one would not hide a NaN in the other."""
        letters, _, kept = node.attrs["subscripts"]
        summed = [dim for k, dim in zip(letters, inputs[0].shape, strict=True) if k not in kept]
        factors = tuple(map(self.true.zeroed, inputs)) if any(sizes_among(summed)) else inputs
        return with_true_letters(node, factors, self.true, self._skipped)

    def linear(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        """For an op that sums products of its operands, to which zeros add nothing."""
        return rebuild(node, tuple(map(self.true.zeroed, inputs)))

    def convolution(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        """Zeros after the true end are its own border. The border in front must not move."""
        x, other = inputs
        for slide, length in zip(node.attrs["along"], node.attrs.get("sizes", x.shape[2:])):  # noqa: B905
            self.pin(node, node.inputs, slide.border(length)[:1])
        by_row = not any(sizes_among((x.shape[1:], other.shape)))
        return rebuild(node, inputs) if by_row else self.linear(node, inputs)

    def attention(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        """A mask hides padded keys. Padded queries have no gradient, so they add nothing."""
        first = 3 if node.op is attention.attention_gradient_op else 0  # it has g, y and lse first
        (q, k, v), masks = inputs[first : first + 3], inputs[first + 3 :]
        queries, keys = q.shape[-2], k.shape[-2]
        if any(sizes_among((q.shape[-1], v.shape[-1]))):
            return self.composite(node, inputs)
        if not any(sizes_among((queries, keys))):
            return rebuild(node, inputs)
        q, k = (with_true_rows(self.true.zeroed(x), self.true, self._skipped) for x in (q, k))
        if isinstance(keys, Size) and not (node.attrs["causal"] and keys == queries):
            is_true = ops.expand_dims(iota_op(size=keys) < self.true.of(keys), 0)
            masks = (with_given_mask(functools.reduce(ops.logical_and, masks, is_true), masks, k),)
        before = [self.true.zeroed(inputs[0]), *inputs[1:first]] if first else []
        return Node(node.op, [*before, q, k, self.true.zeroed(v), *masks], node.attrs).outputs

    def overlap(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        return rebuild(node, (self.true.masked(inputs[0], 0, [node.attrs["axis"]]),))

    def pad(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        (x,), shape = inputs, node.attrs["shape"]
        grown = [axis for axis in range(x.ndim) if x.shape[axis] != shape[axis]]
        return rebuild(node, (self.true.masked(x, node.attrs["fill"], grown),))

    def scatter(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        """Padding adds zeros, spread so that no one row gets them all; or writes to a spare row."""
        table, rows, updates = inputs
        (count,), height = rows.shape, table.shape[0]
        if not isinstance(count, Size):
            return rebuild(node, inputs)
        if node.attrs["add"]:
            return rebuild(node, (table, *self._addends(rows, updates, height)))
        taller = ops.pad(table, ((0, 1), (0, 0)))
        is_true = iota_op(size=count) < self.true.of(count)
        (written,) = rebuild(node, (taller, ops.where(is_true, rows, height), updates))
        return [slicing.slice_along(cast(Tensor, written), 0, 0, height)]

    def _addends(self, rows: Value, updates: Value, height: Dim) -> tuple[Value, Value]:
        """If both have been flattened alike, their padding can stay among the true elements."""
        ids, values = (self._unmerged.get(x, x) for x in (rows, updates))
        if values.shape[: ids.ndim] != ids.shape or any(sizes_among(values.shape[ids.ndim :])):
            ids, values = rows, updates
        is_true = self.true.masked(ops.ones(ids.shape, BOOL), False)
        spread = ops.reshape(iota_op(size=rows.shape[0]) % height, ids.shape)
        ids, values = ops.where(is_true, ids, spread), self.true.zeroed(values)
        return ops.reshape(ids, rows.shape), ops.reshape(values, updates.shape)

    def check(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        """The padding gets a value that passes. A test against a true size joins the graph."""
        (x,), op = inputs, node.op
        assert op.reference
        if not any(sizes_among(node.attrs.values())):
            for fill in 0, 1:
                if np.all(op.reference(np.array(fill, x.dtype), **node.attrs)):
                    if (masked := self.true.masked(x, fill)) is not x:
                        masked.label = name_of(x)  # for the error
                    return rebuild(node, (masked,))
            return self.pin(node, inputs)
        if x.dtype.kind == "f":
            return self.pin(node, inputs)
        existing = OlderThan(next_serial())
        (passes,) = self._padded([op.reference(x, **node.attrs)], existing)
        offenders = ops.where(self.true.masked(passes, True), np.nan, ops.cast(x, FLOAT64))
        return [ops.where(ops.isnan(_no_offenders(offenders, check=node)), x, 0)]

    def host(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        return on_true_elements(node, inputs, self.true)

    def control(self, node: Node, inputs: Inputs) -> Sequence[Value]:
        def pad(results: Sequence[Value], true: TrueSizes) -> list[Value]:
            return _Padder(true, self._pinned, self._extents, self._skipped).whole(results)

        return padded_control(node, inputs, self.true, pad)


_no_offenders = check(
    "no_offenders",
    reference=lambda x, check: np.isnan(x),
    scalar=lambda x, check: ~(abs(x) >= 0),
    fault=lambda node, x: node.attrs["check"].op.fault(node.attrs["check"], int(x)),
)
"""Fails in the name of another check, on whole numbers, at any element that is not NaN."""


def at_true_sizes(check: Node, sizes: Sizes) -> Node:
    """A failed check of a padded plan, whose error gives `sizes` in place of their names."""
    if check.op is _no_offenders and (attrs := resized(original := check.attrs["check"], sizes)):
        with origin.inheriting(original.origin):
            return Node(original.op, original.inputs, attrs)
    return check


_Rule = Callable[[_Padder, Node, Inputs], Sequence[Value]]

_BY_KIND: dict[Kind, _Rule] = {
    Kind.INPUT: _Padder.unchanged,
    Kind.ELEMENTWISE: _Padder.elementwise,
    Kind.CHECK: _Padder.check,
    Kind.REDUCTION: _Padder.reduction,
    Kind.CONTRACTION: _Padder.contraction,
    Kind.SCATTER: _Padder.scatter,
    Kind.HOST: _Padder.host,
    Kind.COMPOSITE: _Padder.composite,
    **dict.fromkeys((Kind.SCAN, Kind.COND, Kind.WHILE), _Padder.control),
}

_IN_PLACE = *AS_GATHERS, iota_op, views.transpose_op, views.broadcast_op, windows.windows_op
_CAUSAL = cumulative.cumsum_op, cumulative.cumprod_op, cumulative.recurrence_op
_CONVOLUTIONS = convolution.conv_op, convolution.conv_transpose_op, convolution.conv_filters_op

_BY_OP: dict[Op, _Rule] = {
    **dict.fromkeys((*_IN_PLACE, gather_scatter.gather_op, *_CAUSAL), _Padder.unchanged),
    **dict.fromkeys(_CONVOLUTIONS, _Padder.convolution),
    **dict.fromkeys((attention.attention_op, attention.attention_gradient_op), _Padder.attention),
    windows.overlap_op: _Padder.overlap,
    slicing.pad_op: _Padder.pad,
    size_op: _Padder.size,
    zero_padded: _Padder.promised,
}
"""The primitives that index their operands in a way of their own, and the composites that need
no expansion. Any other op of those kinds pins its dims, and so is slow but never wrong."""
