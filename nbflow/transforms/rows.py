"""Following the rows of a batch through a graph, to learn whether it may be cut into batches.

A value *keeps rows apart* along an axis if its part for some rows can be computed from those rows
alone. Nothing here goes by names. The answer comes from an op's kind, from the index rule of a
view, from the expansion of a composite, and from the body of a loop or a branch. Whatever cannot
be shown to keep rows apart is taken to mix them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, Final

from nbflow.ir import dims, scalar
from nbflow.ir.errors import ShapeError
from nbflow.ir.graph import Function, Kind, Node, Value
from nbflow.ir.index import Axis, Index, Position
from nbflow.ir.traversal import ordered, resized
from nbflow.ops.core import modes
from nbflow.ops.core.sources import iota_op, placeholder_op
from nbflow.ops.random import draw_op
from nbflow.ops.shapes.gather_scatter import gather_op

# What is known of a value is one of these, or else the axis along which it keeps rows apart.
_SHARED: Final = -1  # it is the same for any batch
_MIXED: Final = -2
_NUMBERS: Final = -3  # each element is the number of its row, as in arange(batch)

_SAMPLE_BATCHES = (1009, 1010)
_SAMPLE_SIZE = 5040
"""Index rules and some expansions need numbers. Other symbols get distinct multiples of this."""


def row_axes(
    outputs: Iterable[Value], batched: Sequence[Value], axes: Sequence[int] = ()
) -> dict[Value, int | None]:
    """The values under `outputs` that depend on the rows of `batched`, or on their number.

    Each maps to the axis along which it keeps rows apart, or to `None` if rows have met in it.
    The rows are a dynamic dim of each of `batched`: the first, or that in `axes`. `training` is
    taken to be off, and random draws count as apart, although another cut draws other numbers.
    """
    follower = _Follower(row_symbols(batched, axes), exact=False)
    pairs = zip(batched, axes or repeat(0), strict=False)
    given = {x: axis if follower.axis(x) == axis else _MIXED for x, axis in pairs}
    found = follower.follow(list(outputs), given)
    return {x: state if state >= 0 else None for x, state in found.items() if state != _SHARED}


def row_symbols(batched: Iterable[Value], axes: Sequence[int] = ()) -> set[str]:
    """The symbols that count the rows of `batched`, which are their first axes or `axes`."""
    pairs = zip(batched, axes or repeat(0), strict=False)
    return {name for x, axis in pairs if x.ndim for name in dims.symbols(x.shape[axis])}


def varying_axes(value: Value, symbols: set[str]) -> list[int]:
    """The axes of `value` whose size depends on `symbols`."""
    return [axis for axis, dim in enumerate(value.shape) if dims.symbols(dim) & symbols]


def keeps_rows_apart(node: Node, symbols: set[str]) -> bool:
    """Whether `node`, run on parts of the rows, gives exactly the parts of its results."""
    follower = _Follower(symbols, exact=True)
    states = follower.through(node, [follower.axis(x) for x in node.inputs])
    return max(states, default=_SHARED) >= 0 and min(states) >= _SHARED


class _Follower:
    """Finds the state of each value from the states of its node's inputs."""

    def __init__(self, symbols: set[str], *, exact: bool) -> None:
        self._symbols, self._exact = symbols, exact
        self._doubled = {name: dims.as_dim(name) * 2 for name in symbols}

    def axis(self, value: Value) -> int:
        """The one axis whose size is in proportion to the rows, judging by the shape alone."""
        if not (axes := varying_axes(value, self._symbols)):
            return _SHARED
        dim = value.shape[axes[0]]
        in_proportion = dims.substitute(dim, self._doubled) == dim * 2
        return axes[0] if len(axes) == 1 and in_proportion else _MIXED

    def follow(self, results: Sequence[Value], given: Mapping[Value, int]) -> dict[Value, int]:
        states = dict(given)
        for node in ordered(results, given):
            found = self.through(node, [states[x] for x in node.inputs])
            states.update(zip(node.outputs, found, strict=True))
        return states

    def through(self, node: Node, states: list[int]) -> list[int]:
        op, y = node.op, node.outputs[0] if node.outputs else None
        counts_rows = resized(node, self._doubled)
        if y is None or not (counts_rows or set(states) - {_SHARED}):
            return [_SHARED] * len(node.outputs)
        if op is modes.if_training:
            return [_common(states) if self._exact else states[1]]
        if op is draw_op:
            return [_MIXED if self._exact else self.axis(y)]
        if op is iota_op:
            return [_NUMBERS if _is_symbol(y.shape[0]) else _MIXED]
        if op.kind in (Kind.SCAN, Kind.WHILE):
            return self._loop(node, states)
        if op.kind is Kind.COND and states[0] == _SHARED:
            branches = (self._call(node.attrs[k], states[1:]) for k in ("if_true", "if_false"))
            return list(map(_common, zip(*branches, strict=True)))
        if op.expand and node.inputs:
            return self._expansion(node, states)
        axes = [self.axis(y) for y in node.outputs]
        if _MIXED not in states and min(axes) >= 0:
            if op is gather_op:
                return [self._gather(node, states)]
            if op.kind is Kind.CHECK and states == [_NUMBERS]:
                return states
            if op.kind is Kind.VIEW and states == [_NUMBERS] and _is_symbol(y.shape[axes[0]]):
                return states if self._reads_own_row(node) else [_MIXED]
            if _NUMBERS not in states and self._primitive(node, states, bool(counts_rows)):
                return axes
        return [_MIXED] * len(axes)

    def _primitive(self, node: Node, states: list[int], counts_rows: bool) -> bool:
        """Whether the node keeps rows apart, given that its operands do and that shapes allow."""
        match node.op.kind:
            case Kind.ELEMENTWISE | Kind.CHECK:
                return not counts_rows and _common(states) >= 0
            case Kind.VIEW | Kind.WINDOW | Kind.INDEXED:
                return self._reads_own_row(node)
            case Kind.REDUCTION:
                return states[0] not in node.attrs["axes"]
            case Kind.CONTRACTION:
                *operands, result = node.attrs["subscripts"]
                letter = result[self.axis(node.outputs[0])]
                return [letters.find(letter) for letters in operands] == states
            case Kind.HOST:
                return set(states) == {0} and _is_batched(node)
        return False

    def _gather(self, node: Node, states: list[int]) -> int:
        (table, *indices), axis = states, self.axis(node.outputs[0])
        if table >= len(indices):
            return axis if set(indices) == {_SHARED} else _MIXED
        if table >= 0:  # each row has to pick from itself, as in x[arange(batch), labels]
            if indices[table] != _NUMBERS or not _is_symbol(node.inputs[0].shape[table]):
                return _MIXED
            indices[table] = self.axis(node.inputs[1 + table])
        return axis if table != _NUMBERS and set(indices) == {axis} else _MIXED

    def _reads_own_row(self, node: Node) -> bool:
        """Whether the op's index rule reads only a row's own elements, wherever the row is."""
        row, y, traces = Index.of(Axis(-1, min(_SAMPLE_BATCHES))), node.outputs[0], []
        for count in _SAMPLE_BATCHES:
            sizes = self._samples(node) | dict.fromkeys(self._symbols, count)
            shape, axis = _at(y.shape, sizes), self.axis(y)
            position = [Index.of(Axis(*each)) for each in enumerate(shape)]
            width = shape[axis] // count
            position[axis] = row * width + Index.of(Axis(axis, width))
            operands = [_Reads(x, _at(x.shape, sizes)) for x in node.inputs]
            attrs = resized(node, sizes) or node.attrs
            assert node.op.scalar
            if node.op.kind is Kind.INDEXED:
                node.op.scalar(tuple(position), *operands, **attrs)
            else:
                operands[0].at(node.op.scalar(tuple(position), operands[0].shape, **attrs))
            for x, operand in zip(node.inputs, operands, strict=True):
                if not operand.stay_in(row, self.axis(x), count):
                    return False
            traces.append([operand.positions for operand in operands])
        return traces[0] == traces[1]

    def _expansion(self, node: Node, states: list[int]) -> list[int]:
        """An expansion that needs the number of rows as a number is one that works along them."""
        assert node.op.expand
        for sizes in ({}, self._samples(node)):
            shapes = [tuple(dims.substitute(dim, sizes) for dim in x.shape) for x in node.inputs]
            holes = [
                placeholder_op(shape=shape, dtype=x.dtype)
                for shape, x in zip(shapes, node.inputs, strict=True)
            ]
            try:
                results = node.op.expand(*holes, **(resized(node, sizes) or node.attrs))
            except (ShapeError, TypeError):
                continue
            ys = tuple(results) if node.op.many else (results,)
            return self._call(Function(tuple(holes), ys), states)
        return [_MIXED] * len(node.outputs)

    def _loop(self, node: Node, states: list[int]) -> list[int]:
        body, test = node.attrs["body"], node.attrs.get("test")
        carries = node.attrs.get("carries", len(body.results))
        if dims.symbols(node.attrs.get("length", 0)) & self._symbols:
            return [_MIXED] * len(node.outputs)
        for k in range(carries, carries + node.attrs.get("sequences", 0)):
            states[k] = states[k] - 1 if states[k] > 0 else _common([states[k], _SHARED])
        while True:
            results = self._call(body, states)
            state = list(map(_common, zip(states[:carries], results, strict=False)))
            if state == states[:carries]:
                break
            states[:carries] = state
        if test and self._call(test, states) != [_SHARED]:
            return [_MIXED] * len(node.outputs)
        return state + [each + 1 if each >= 0 else each for each in results[carries:]]

    def _call(self, function: Function, states: Sequence[int]) -> list[int]:
        found = self.follow(function.results, dict(zip(function.parameters, states, strict=True)))
        return [found[y] for y in function.results]

    def _samples(self, node: Node) -> dict[str, dims.Dim]:
        shapes = [x.shape for x in (*node.inputs, *node.outputs)]
        lengths = [a for attr in node.attrs.values() if isinstance(attr, tuple) for a in attr]
        sizes = [dim for shape in (*shapes, lengths) for dim in shape if isinstance(dim, dims.Size)]
        others = sorted(set().union(*map(dims.symbols, sizes)) - self._symbols)
        return {name: _SAMPLE_SIZE * number for number, name in enumerate(others, 1)}


class _Reads:
    """An operand that notes the positions at which an index rule reads it."""

    def __init__(self, value: Value, shape: tuple[int, ...]) -> None:
        self.shape, self.dtype = shape, value.dtype
        self.positions: list[Position | None] = []

    def at(self, position: Position, where: Any = None) -> scalar.Scalar:
        self.positions.append(position)
        return scalar.const(0, self.dtype)

    def pick(self, leading: Any, rest: Position) -> scalar.Scalar:
        self.positions.append(None)
        return scalar.const(0, self.dtype)

    def stay_in(self, row: Index, axis: int, rows: int) -> bool:
        """Whether all reads are of `row`, on `axis`, at a place that is the same in every row."""
        for position in self.positions:
            if position is None:
                return False
            within = list(position)
            if axis >= 0 and (width := self.shape[axis] // rows):
                if position[axis] // width != row:
                    return False
                within[axis] -= row * width
            if any(index.axes() & row.axes() for index in within):
                return False
        return True


def _is_batched(node: Node) -> bool:
    """Whether `node` is what its op's batching rule makes of the node for one row."""
    rows = [placeholder_op(shape=x.shape[1:], dtype=x.dtype) for x in node.inputs]
    try:
        one = Node(node.op, rows, node.attrs)
    except ShapeError:
        return False
    built = node.op.batch(one, *node.inputs, **node.attrs) if node.op.batch else None
    again = built[0].node if isinstance(built, tuple) else None
    return bool(
        again and (again.op, again.inputs, again.attrs) == (node.op, node.inputs, node.attrs)
    )


def _common(states: Sequence[int]) -> int:
    return states[0] if len(set(states)) == 1 else _MIXED


def _is_symbol(dim: dims.Dim) -> bool:
    return isinstance(dim, dims.Size) and dim.symbol is not None


def _at(shape: dims.Shape, sizes: Mapping[str, dims.Dim]) -> tuple[int, ...]:
    return tuple(int(dims.substitute(dim, sizes)) for dim in shape)
