"""Turning what a Python function builds into a closed graph, the body of a loop or a branch."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any

from nbflow import ops
from nbflow.ir import dims, origin
from nbflow.ir.errors import DTypeError, GraphError
from nbflow.ir.graph import Function, Kind, Node, Value, next_serial
from nbflow.ir.messages import explain, shape_error
from nbflow.ir.traversal import OlderThan, ordered, rewrite
from nbflow.ir.types import BOOL, DType
from nbflow.ops.core import modes
from nbflow.ops.core.sources import as_tensor, placeholder_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.views import broadcast_op
from nbflow.support import trees

_TICK_STRIDE = 0x5851F42D4C957F2D
"""Odd, so that different ticks stay different; large, so that no loop runs into the next tick."""


class Trace:
    """Marks where a body starts: nodes built later are in it, and older ones are captured."""

    def __init__(self) -> None:
        self.outside = OlderThan(next_serial())

    def close(
        self, parameters: Sequence[Value], results: Sequence[Value]
    ) -> tuple[Function, list[Value]]:
        """A function of `parameters` and then of whatever else `results` read; and the latter."""
        own = set(parameters)
        captures = [
            value
            for value in values_read(results, self.outside)
            if value not in own and (value in self.outside or value.node.op.kind is Kind.INPUT)
        ]
        return abstracted(parameters, captures, results), captures

    def redrawn(self, results: Sequence[Value], iteration: Tensor) -> list[Value]:
        """`results`, with the random draws made since the trace began depending on `iteration`."""
        ticks = [n.outputs[0] for n in ordered(results, self.outside) if n.op is modes.tick]
        fresh = {tick: ops.multiply(tick, _TICK_STRIDE) + (iteration + 1) for tick in ticks}
        return rewrite(results, replacements=dict(fresh.items()), keep=self.outside)


def values_read(results: Sequence[Value], given: Container[Value] = ()) -> list[Value]:
    """`results` and every value that goes into them, but nothing behind `given`."""
    inputs = (x for node in ordered(results, given) for x in node.inputs)
    return list(dict.fromkeys([*inputs, *results]))


def abstracted(
    parameters: Sequence[Value], cut: Sequence[Value], results: Sequence[Value]
) -> Function:
    """`results` as a function of `parameters` and of a new parameter for each value in `cut`."""
    stand_ins: dict[Value, Value] = {}
    for value in cut:
        with origin.inheriting(value.node.origin):
            stand_ins[value] = parameter(value, value.label)
    closed = rewrite(results, replacements=stand_ins)
    return Function((*parameters, *stand_ins.values()), tuple(closed))


def parameter(like: Value, label: str | None = None, *, row: bool = False) -> Tensor:
    """A body's parameter with the type of `like`, or of one `row` of it."""
    stand_in = placeholder_op(shape=like.shape[row:], dtype=like.dtype)
    stand_in.label = label
    return stand_in


def dependents(sources: Iterable[Value], nodes: Sequence[Node]) -> set[Value]:
    """`sources`, and the outputs of `nodes` that are computed from any of them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def require_shapes(rule: str, expected: Sequence[Value], given: Sequence[Value]) -> None:
    """Refuse the first pair whose shapes differ."""
    for a, b in zip(expected, given, strict=True):
        if dims.agree_shapes(a.shape, b.shape) is None:
            remedy = "Give both one shape, with nf.zeros, nf.broadcast_to or nf.reshape."
            raise shape_error(rule, [a, b], remedy)


def require_dtypes(rule: str, expected: Sequence[Value], given: Sequence[Value]) -> None:
    """Refuse the first pair whose element types differ."""
    for a, b in zip(expected, given, strict=True):
        if a.dtype != b.dtype:
            raise DTypeError(explain(rule, [a, b], "Convert one with nf.cast.", types=True))


def require_functions(op: str, **functions: Any) -> None:
    """Refuse arguments that cannot be called."""
    for name, function in functions.items():
        if not callable(function):
            raise DTypeError(
                f"{op} needs a function as {name}, but was given {function!r}. Put the "
                "computation in a def or a lambda."
            )


def leaves_like(rule: str, expected: Any, given: Any, *, arrays: bool = False) -> list[Any]:
    """The leaves of `given` in the order of those of `expected`, whose structure it must have.

    A list may stand for a tuple, and the keys of a dict may be in any order. With `arrays`, a
    list of numbers may stand for a tensor.
    """

    def aligned(a: Any, b: Any) -> Any:
        if arrays and isinstance(a, Tensor) and is_numbers(b):
            return as_tensor(b, a.dtype)
        if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
            return [aligned(a[key], b[key]) for key in a]
        if isinstance(a, list | tuple) and isinstance(b, list | tuple) and len(a) == len(b):
            return list(map(aligned, a, b))
        nested = isinstance(a, dict | list | tuple) or isinstance(b, dict | list | tuple)
        if nested or (a is None) != (b is None):
            raise GraphError(
                f"{rule}, but one is {outline(expected)} and the other is {outline(given)}.\n"
                f"  {origin.current()}\nGive both the same tuples, lists and dict keys."
            )
        return b

    return trees.flatten(aligned(expected, given))[0]


def is_numbers(tree: Any) -> bool:
    """Whether `tree` is an array written out as nested lists or tuples of plain numbers."""
    return (
        isinstance(tree, list | tuple)
        and bool(tree)
        and all(isinstance(item, int | float) or is_numbers(item) for item in tree)
    )


def outline(tree: Any) -> str:
    """The structure of a tree, for a message."""
    leaves, structure = trees.flatten(tree)
    return repr(trees.unflatten(structure, [...] * len(leaves))).replace("Ellipsis", "tensor")


def tensors_in(op: str, tree: Any) -> tuple[list[Tensor], Hashable]:
    """The leaves and the structure of a user's tensor, or tree of tensors."""
    leaves, structure = trees.flatten(tree)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            remedy = " Call it on an input, and pass the result." * callable(leaf)
            raise DTypeError(f"{op} needs tensors, but was given a {type(leaf).__name__}.{remedy}")
    return leaves, structure


def held_to(x: Any, shape: dims.Shape) -> Tensor:
    """`x` under other names for its sizes. A run checks that they are equal."""
    return x if x.shape == shape else broadcast_op(x, shape=shape, axes=())


def beside(value: Any, peers: Iterable[Any]) -> Tensor:
    """`value` as a tensor. Plain floats take the type of the first float tensor among `peers`."""
    tensor = as_tensor(value)
    floats = (x.dtype for x in peers if isinstance(x, Tensor) and x.dtype.kind == "f")
    return as_tensor(value, next(floats, None)) if tensor.dtype.kind == "f" else tensor


def adapted(value: Any, dtype: DType) -> Tensor:
    """`value` as a tensor. A plain number or array takes `dtype` unless it loses its meaning."""
    tensor = as_tensor(value)
    fits = dtype.kind == "f" or (dtype.kind in "iu" and tensor.dtype.kind in "iu")
    return as_tensor(value, dtype) if fits else tensor


def predicate(op: str, value: Any) -> Tensor:
    """`value` as one bool."""
    flag = ops.cast(value, BOOL)
    if any(dim != 1 for dim in flag.shape):
        remedy = "Reduce it with nf.any or nf.all, or choose element by element with nf.where."
        raise shape_error(f"{op} needs one bool to decide on", [flag], remedy)
    return ops.reshape(flag, ())
