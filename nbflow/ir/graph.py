"""Ops, the nodes that apply them, and the values that flow between nodes.

There is no graph object. A node points at its inputs and nothing else, so a graph is whatever can
be reached from the values in hand.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbflow.ir import limits, origin
from nbflow.ir.types import Type

Rule = Callable[..., Any]


class Kind(enum.Enum):
    """How the compiler treats an op. Passes ask for the kind, and keep no lists of ops."""

    INPUT = enum.auto()  # its value comes from outside: a feed, a variable, a constant
    FORMULA = enum.auto()  # has no inputs; `scalar(index)` is so cheap that it is never stored
    ELEMENTWISE = enum.auto()  # `scalar(*elements)`, on operands of one shape
    CHECK = enum.auto()  # passes its operand on; the step fails where `scalar(element)` is false
    VIEW = enum.auto()  # rearranges all of its operand; `scalar(index, shape)` is the index to read
    WINDOW = enum.auto()  # a view that may skip elements
    INDEXED = enum.auto()  # `scalar(index, *operands)` reads its operands wherever it likes
    REDUCTION = enum.auto()  # reduces the axes in `axes` with the primitive named by `scalar()`
    CONTRACTION = enum.auto()  # a sum of products of two operands
    SCATTER = enum.auto()  # writes rows at positions that are data
    COMPOSITE = enum.auto()  # `expand` rewrites it in other ops
    SCAN = enum.auto()
    COND = enum.auto()
    WHILE = enum.auto()
    HOST = enum.auto()  # runs its `reference` in Python on every back end


class Value:
    """One output of a node. Values are compared by identity."""

    __slots__ = ("__weakref__", "dtype", "label", "node", "position", "shape")

    def __init__(self, node: Node, position: int, type_: Type) -> None:
        self.node = node
        self.position = position
        self.shape, self.dtype = type_
        limits.require_within_limits(self.shape)
        self.label: str | None = None
        """What the user calls it: the `name=` argument, or the Python name in a cell."""

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, once it has no dynamic dims."""
        return tuple(map(int, self.shape))


@dataclass(eq=False, repr=False)
class Op:
    """The rules that define one operation. Each gets the node's attributes by keyword."""

    name: str
    kind: Kind
    infer: Rule
    """`infer(*values)`: the output's `Type`, or a list of them. Raises the user's errors."""
    reference: Rule | None = None
    """`reference(*arrays)`: the result in plain NumPy, against which the back ends are tested."""
    vjp: Rule | None = None
    """`vjp(g, y, *xs)`: the gradient of each input, or `None` where there is none.

    If the op has `many` outputs, `g` and `y` are tuples, `g` may hold `None`, and the keyword
    `needed` tells which inputs want a gradient.
    """
    scalar: Rule | None = None
    """How a kernel computes one element. Its arguments depend on the kind."""
    expand: Rule | None = None
    """`expand(*values)`: the same result from simpler ops. Runs once all sizes are known."""
    simplify: Rule | None = None
    """`simplify(*values)`: a cheaper value with the same result, or `None`."""
    picked: Rule | None = None
    """`picked(*values)`: for each input, a mask of the elements that are used, or `None`."""
    fault: Rule | None = None
    """`fault(node, element)`: the error to raise when a check fails."""
    batch: Rule | None = None
    """`batch(node, *values)`: the outputs of `node` for each entry of an added first axis.

    At least one of `values` has that axis. Most ops leave this out, and get it from their kind.
    """
    many: bool = False
    value_class: type[Value] = Value

    def __repr__(self) -> str:
        return f"<op {self.name}>"


_serials = itertools.count()


def next_serial() -> int:
    """A number above that of every existing node, and below that of every later one."""
    return next(_serials)


class Node:
    """An op applied to values. Immutable, and compared by identity."""

    __slots__ = ("__weakref__", "attrs", "inputs", "op", "origin", "outputs", "serial")

    def __init__(self, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> None:
        types = op.infer(*inputs, **attrs)
        self.op = op
        self.inputs = tuple(inputs)
        self.attrs = attrs
        self.origin = origin.current()
        self.serial = next(_serials)
        self.outputs: tuple[Value, ...] = (
            tuple(op.value_class(self, i, type_) for i, type_ in enumerate(types))
            if op.many
            else (op.value_class(self, 0, types),)
        )

    def __repr__(self) -> str:
        return f"<{self.op.name} node, {self.origin.place}>"


class Function(NamedTuple):
    """A closed graph: the only inputs under `results` are `parameters` and constants."""

    parameters: tuple[Value, ...]
    results: tuple[Value, ...]

    def split(self, at: int) -> tuple[Function, Function]:
        """Two functions of the same parameters: of the first `at` results, and of the rest."""
        return self._replace(results=self.results[:at]), self._replace(results=self.results[at:])
