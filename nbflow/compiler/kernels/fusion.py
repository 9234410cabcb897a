"""Deciding which nodes share a kernel.

A group grows backwards from its root. It takes a producer once all of that producer's consumers
have a group, and stores the value if any of them is in another one. Those other groups were formed
earlier and so run later, which is why no cycle can arise.

A producer is taken only if the kernel would compute each of its elements exactly once: either one
for every position of the loops, or one for every row. Views are never taken or stored. They are
merged into the index at which their operand is read.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from nbflow.compiler.kernels.loops import LARGE
from nbflow.ir import scalar
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.index import ZERO, Axis, Index, Position, count, ravel, unravel
from nbflow.ir.scalar import Scalar
from nbflow.ir.types import BOOL

VIEWS = (Kind.VIEW, Kind.WINDOW)
_REDUCING = (Kind.REDUCTION, Kind.CONTRACTION)
_FUSIBLE = (Kind.ELEMENTWISE, Kind.CHECK, Kind.INDEXED, *_REDUCING)

_MOST_NODES = 96
"""Keeps kernels quick to compile, and compile time linear in the size of the graph."""

_WIDEST_ROW = 4096
"""A wider row leaves the cache between its loops, and is better split over many threads."""


class Read(NamedTuple):
    """The payload of a "read": an element that is either computed in the group, or loaded."""

    value: Value
    position: Position
    picked: int = 0
    """How many leading indices are data, and are the read's last arguments."""


def underlying(value: Value) -> Value:
    """The value that `value` is a view of."""
    while value.node.op.kind in VIEWS:
        value = value.node.inputs[0]
    return value


class _Operand:
    """An input of a node in a group. It implements `scalar.Operand`."""

    def __init__(self, group: Group, value: Value) -> None:
        self.group, self.value = group, value
        self.shape, self.dtype = value.sizes, value.dtype

    def at(self, position: Position, where: Scalar | None = None) -> Scalar:
        value, covered = self.value, where is None
        while (node := value.node).op.kind in VIEWS:
            assert node.op.scalar
            value = node.inputs[0]
            position = node.op.scalar(position, value.sizes, **node.attrs)
            covered &= node.op.kind is Kind.VIEW
        if node.op.kind is Kind.FORMULA and node.op.scalar:
            element: Scalar = node.op.scalar(position, **node.attrs)
            return element
        return self.group.read(Read(value, position), [] if where is None else [where], covered)

    def pick(self, leading: list[Scalar], rest: Position) -> Scalar:
        clamped = [
            scalar.minimum(scalar.maximum(index, 0), size - 1)
            for index, size in zip(leading, self.shape, strict=False)
        ]
        position = (ZERO,) * len(leading) + rest
        return self.group.read(Read(self.value, position, len(leading)), clamped, covered=False)


class Group:
    """The nodes of one kernel, as expressions over its loops."""

    def __init__(self, root: Node) -> None:
        self._axis_count = 0
        self.outer: list[Axis] = []
        self.inner: list[Axis] | None = None
        """`None` until a node settles what a row is."""
        self.nodes: list[Node] = []
        self.positions = {root.outputs[0]: self._new_axes(root.outputs[0].sizes, self.outer)}
        """Where each value that the group computes or reads is needed first."""
        self.definitions: dict[Value, Scalar] = {}
        self.stored: list[Value] = []
        self._must_load: set[Value] = set()
        self._closed = False

    def read(self, read: Read, args: list[Scalar], covered: bool) -> Scalar:
        """`covered` promises that the loops reach every element of the value."""
        first = self.positions.setdefault(read.value, read.position)
        if not covered or self._closed or first != read.position:
            self._must_load.add(read.value)
        return Scalar("read", read.value.dtype, tuple(args), read)

    def take(self, node: Node, stored: bool, row_width: float | None) -> bool:
        """Compute `node` here if no work repeats. `row_width` is that of a reduction behind it."""
        (value,) = node.outputs
        if value in self._must_load or len(self.nodes) >= _MOST_NODES:
            return False
        axes = set().union(*(index.axes() for index in self.positions[value]))
        if count(axes) != math.prod(value.sizes):
            return False
        others = [axis for axis in self.outer if axis not in axes]
        if others and not self._settle_rows(others, row_width):
            return False
        per_row = axes == set(self.outer)
        if not per_row and axes != {*self.outer, *(self.inner or ())}:
            return False
        if node.op.kind in _REDUCING and not (per_row and self._can_reduce(node)):
            return False
        if stored and not per_row and self._reduces_columns():
            return False  # as a root, the value may become the epilogue of a product
        self.nodes.append(node)
        self.definitions[value] = self._element(node, self.positions[value])
        if stored:
            self.stored.append(value)
        return True

    def _settle_rows(self, others: list[Axis], row_width: float | None) -> bool:
        """Make `others` the inner axes, for a value that is repeated along them."""
        if self.inner is not None or row_width != count(others) or row_width > _WIDEST_ROW:
            return False
        self.inner, self.outer = others, [axis for axis in self.outer if axis not in others]
        return True

    def _can_reduce(self, node: Node) -> bool:
        if self.inner is None:
            return True
        if any(other.op.kind is Kind.CONTRACTION for other in [node, *self.nodes]):
            return False
        return count(self.inner) == _row_width(node) <= _WIDEST_ROW

    def _reduces_columns(self) -> bool:
        reductions = (node for node in self.nodes if node.op.kind is Kind.REDUCTION)
        return any(node.attrs["axes"][0] == 0 for node in reductions)

    def _new_axes(self, sizes: Iterable[int], loops: list[Axis]) -> Position:
        axes = [Axis(self._axis_count + number, size) for number, size in enumerate(sizes)]
        self._axis_count += len(axes)
        loops += [axis for axis in axes if axis.size != 1]
        return tuple(map(Index.of, axes))

    def _reduced_position(self, sizes: list[int]) -> Position:
        if self.inner is None:
            self.inner = []
            return self._new_axes(sizes, self.inner)
        flat = ravel([Index.of(axis) for axis in self.inner], [axis.size for axis in self.inner])
        return unravel(flat, sizes)

    def _element(self, node: Node, position: Position) -> Scalar:
        op, operands = node.op, [_Operand(self, x) for x in node.inputs]
        if op.kind is Kind.CONTRACTION:
            return self._product(node, position, *operands)
        assert op.scalar
        if op.kind is Kind.REDUCTION:
            (x,), axes = operands, node.attrs["axes"]
            kept, reduced = iter(position), iter(self._reduced_position([x.shape[a] for a in axes]))
            source = tuple(next(reduced if a in axes else kept) for a in range(len(x.shape)))
            return Scalar("reduce", x.dtype, (x.at(source),), op.scalar())
        if op.kind is Kind.INDEXED:
            result: Scalar = op.scalar(position, *operands, **node.attrs)
            return result
        elements = [x.at(position) for x in operands]
        result = op.scalar(*elements, **node.attrs)
        if op.kind is Kind.CHECK:
            assert result.dtype == BOOL
            return Scalar("require", elements[0].dtype, (result, *elements), node)
        return result

    def _product(
        self, node: Node, position: Position, a: _Operand, b: _Operand, *sizes: _Operand
    ) -> Scalar:
        of_a, of_b, of_result = node.attrs["subscripts"]
        summed = {k: size for k, size in zip(of_a, a.shape, strict=True) if k not in of_result}
        at = dict(zip(of_result, position, strict=True))
        at.update(zip(summed, self._reduced_position(list(summed.values())), strict=True))
        self._closed = True  # an operand is read many times over, so it has to be in memory
        factors = a.at(tuple(at[k] for k in of_a)), b.at(tuple(at[k] for k in of_b))
        padded = node.attrs.get("padded", ())
        needed = [scalar.index(at[k]) < sizes[0].at((Index.of(place),)) for k, place in padded]
        self._closed = False
        return Scalar("reduce", a.dtype, (*factors, *needed), "dot")


def fuse(
    nodes: Sequence[Node], results: Iterable[Value], device_of: Callable[[Node], str]
) -> list[Group | Node]:
    """`nodes` as groups, and as the nodes that cannot be in one, in an order that can run."""
    work = [node for node in nodes if node.op.kind not in (*VIEWS, Kind.FORMULA)]
    sources = {node: list(dict.fromkeys(map(underlying, node.inputs))) for node in work}
    consumers = Counter(value for node in work for value in sources[node])
    waiting = consumers.copy()
    consumers.update(results)
    widths = _row_widths(work)
    placed: set[Node] = set()

    def awaits(node: Node) -> bool:
        """Whether it reads what another device computes."""
        computed = (x.node for x in sources[node] if x.node.op.kind is not Kind.INPUT)
        return any(device_of(other) != device_of(node) for other in computed)

    def may_join(producer: Node, consumer: Node) -> bool:
        """A device's share of a sum stays apart, or it would wait for the others' to begin."""
        if producer.op.kind not in _FUSIBLE or device_of(producer) != device_of(consumer):
            return False
        return producer.op.kind not in _REDUCING or not awaits(consumer) or awaits(producer)

    def grow(root: Node) -> Group:
        group, inside = Group(root), Counter[Value]()
        candidates, progress = [root], True
        # A candidate that is refused may fit once another has settled what a row is.
        while progress:
            refused, progress = [], False
            while candidates:
                node = candidates.pop()
                (value,) = node.outputs
                if not group.take(node, inside[value] < consumers[value], widths.get(node)):
                    refused.append(node)
                    continue
                progress = True
                placed.add(node)
                inside.update(sources[node])
                waiting.subtract(sources[node])
                ready = (x.node for x in sources[node] if not waiting[x])
                candidates += [producer for producer in ready if may_join(producer, node)]
            candidates = refused
        return group

    units: list[Group | Node] = []
    for node in reversed(work):
        if node.op.kind not in _FUSIBLE or 0 in node.outputs[0].shape:
            waiting.subtract(sources[node])
            units.append(node)
        elif node not in placed:
            units.append(grow(node))
    return units[::-1]


def _row_width(node: Node) -> float:
    """How many elements a reduction takes in. A large batch counts as too wide to be a row,
    since its few columns would leave most threads idle."""
    sizes, axes = node.inputs[0].sizes, node.attrs["axes"]
    over_batch = axes[0] == 0 and math.prod(sizes) >= LARGE
    return math.inf if over_batch else math.prod(sizes[axis] for axis in axes)


def _row_widths(nodes: Sequence[Node]) -> dict[Node, float]:
    """For each reduction, and each element-wise function of one, how many elements it reduces."""
    widths = {}
    for node in nodes:
        if node.op.kind is Kind.REDUCTION:
            widths[node] = _row_width(node)
        elif node.op.kind is Kind.ELEMENTWISE:
            for x in map(underlying, node.inputs):
                if x.node in widths and math.prod(x.sizes) == math.prod(node.outputs[0].sizes):
                    widths[node] = widths[x.node]
    return widths
