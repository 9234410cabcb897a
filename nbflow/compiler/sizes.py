"""Which sizes a graph allows, found without compiling it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from nbflow.compiler.passes import specialise
from nbflow.ir import dims, origin
from nbflow.ir.dims import Size
from nbflow.ir.errors import FedShapeError, NbflowError, ShapeError
from nbflow.ir.graph import Node, Value
from nbflow.ir.limits import require_within_limits
from nbflow.ir.traversal import functions, ordered
from nbflow.ops.core.sources import placeholder_op

Sizes = Mapping[str, int]

_LARGE = 1009, 1013, 1019, 1021
"""A different prime for each symbol of a node, so that no two products are equal by chance."""


def all_nodes(values: Iterable[Value]) -> Iterator[Node]:
    """The nodes that `values` need, with those inside their loops and branches."""
    for node in ordered(values):
        yield node
        for body in functions(node).values():
            yield from all_nodes(body.results)


def dynamic_dims(node: Node) -> list[Size]:
    """The dynamic dims in the shapes and the attributes of `node` itself."""
    found = [dim for x in node.inputs + node.outputs for dim in x.shape if type(dim) is Size]
    return list(dict.fromkeys([*found, *sizes_among(node.attrs.values())]))


def sizes_among(attrs: Iterable[Any]) -> Iterator[Size]:
    """The dynamic dims among attributes, which may be nested tuples."""
    for attr in attrs:
        if type(attr) is Size:
            yield attr
        elif type(attr) is tuple:
            yield from sizes_among(attr)


def require_possible(values: Sequence[Value], sizes: Sizes) -> None:
    """Refuse sizes that make a dim negative, or a tensor larger than nbflow's limits."""
    for shape, node in {y.shape: n for n in all_nodes(values) for y in n.outputs}.items():
        filled = tuple(dims.substitute(dim, sizes) for dim in shape)
        if any(isinstance(dim, int) and dim < 0 for dim in filled):
            specialise(values, sizes)  # an op may have a better explanation
            raise FedShapeError(
                f"A size cannot be negative, but {dims.show(shape)} is {dims.show(filled)} at the "
                f"fed sizes.\n  {node.origin}\nFeed larger arrays."
            )
        try:
            with origin.inheriting(node.origin):
                require_within_limits(filled)
        except ShapeError as error:
            raise FedShapeError(f"At the fed sizes: {error}") from None


class Constraints:
    """What a graph asks of its sizes, reduced to the few nodes that can refuse any from 1 up.

    An op asks for equal dims, or for one at least as large as another. If that holds for dims
    that are polynomials at every mix of small and large sizes, it holds in between. The nodes
    that are left, such as a slice of a table by a dynamic length, are tried at each set of sizes.
    """

    def __init__(self, values: Sequence[Value]) -> None:
        self._extents: dict[Size, Node] = {}
        distinct: dict[Hashable, Node] = {}
        for node in all_nodes(values):
            for dim in sizes_among(y.shape for y in node.outputs):
                if not dim.only_grows:
                    self._extents.setdefault(dim, node)
            if node.inputs and dynamic_dims(node):
                distinct.setdefault((node.op, *node.attrs.items(), *_types(node)), node)
        self._doubtful = [probe for probe in map(_Probe, distinct.values()) if probe.may_refuse()]

    def refuser(self, sizes: Sizes) -> Node | None:
        """A node that does not allow `sizes`, if there is one."""
        for dim, node in self._extents.items():
            if int(dims.substitute(dim, sizes)) < 0:
                return node
        refusing = (p for p in self._doubtful if not p.allows(*[sizes[k] for k in p.names]))
        return next((probe.node for probe in refusing), None)


def _types(node: Node) -> list[Hashable]:
    return [x.type for x in node.inputs]


class _Probe:
    """One node on placeholders, so that its `infer` can be tried without the rest of the graph."""

    def __init__(self, node: Node) -> None:
        self.node, self._dims = node, dynamic_dims(node)
        self.names = sorted(set().union(*map(dims.symbols, self._dims)))
        with origin.inheriting(node.origin):
            inputs = [placeholder_op(shape=x.shape, dtype=x.dtype) for x in node.inputs]
            self._outputs = Node(node.op, inputs, node.attrs).outputs
        self.allows = functools.lru_cache(4096)(self._allows)

    def may_refuse(self) -> bool:
        if len(self.names) > len(_LARGE) or not all(dim.is_polynomial for dim in self._dims):
            return True
        corners = itertools.product(*[(1, large) for large in _LARGE[: len(self.names)]])
        return not all(itertools.starmap(self._allows, corners))

    def _allows(self, *sizes: int) -> bool:
        try:
            specialise(self._outputs, dict(zip(self.names, sizes, strict=True)))
        except NbflowError:
            return False
        return True
