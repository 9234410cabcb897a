"""The rewrite behind `vmap`: a graph for one row becomes a graph for many.

Values that differ by row get a new first axis, and all others stay as they are. Each node is
replaced by what its op's `batch` rule builds. An op without one gets it from its kind. For a
composite or a host op that is `lifted`, which derives every rule from the op's own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from nbflow import ops
from nbflow.ir import dims
from nbflow.ir.dims import Dim
from nbflow.ir.errors import GraphError, ShapeError
from nbflow.ir.graph import Function, Kind, Node, Op, Rule, Value, next_serial
from nbflow.ir.traversal import OlderThan, functions, rebuild, rewrite
from nbflow.ir.types import Array, Type
from nbflow.ops.core import modes
from nbflow.ops.core.batching import along_axes, mapped, same_op
from nbflow.ops.core.record import LiftedOp, TensorOp
from nbflow.ops.core.sources import placeholder_op
from nbflow.ops.core.tensor import Tensor
from nbflow.support import trees
from nbflow.transforms import bodies
from nbflow.transforms.rows import keeps_rows_apart

Flags = tuple[bool, ...]
"""For each operand, whether it has the added axis."""


def batched(
    results: Sequence[Value], wholes: Mapping[Value, Value], keep: Container[Value] | None = None
) -> list[Value]:
    """`results` for all rows, where `wholes` maps what stands for one row to all of them.

    A result that does not depend on any row is returned without the added axis.
    """

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if not any(mapped(node, inputs)):
            return rebuild(node, inputs)
        outputs = _rule_of(node)(node, *inputs, **node.attrs)
        outputs = [outputs] if isinstance(outputs, Value) else outputs
        for new, old in zip(outputs, node.outputs, strict=True):
            if new not in existing:
                new.label = old.label
        return outputs

    existing = OlderThan(next_serial())
    return rewrite(results, rule, wholes, keep)


def batched_function(function: Function, flags: Sequence[bool], size: Dim) -> Function:
    """`function` with a first axis of `size` added to those parameters that `flags` picks."""
    parameters = tuple(
        bodies.parameter(ops.broadcast_to(x, (size, *x.shape)), x.label) if flag else x
        for x, flag in zip(function.parameters, flags, strict=True)
    )
    wholes = dict(zip(function.parameters, parameters, strict=True))
    return Function(parameters, tuple(batched(function.results, wholes)))


def batched_loop_body(body: Function, flags: Sequence[bool], size: Dim, carries: int) -> Function:
    """A loop's body for all rows. A carry has the added axis if it ever depends on a row."""
    flags = list(flags)
    while True:
        new = batched_function(body, flags, size)
        gained = [k for k in range(carries) if new.results[k].ndim > new.parameters[k].ndim]
        if not gained:
            break
        flags = [flag or k in gained for k, flag in enumerate(flags)]
    state = [ops.broadcast_to(new.results[k], new.parameters[k].shape) for k in range(carries)]
    return new._replace(results=(*state, *new.results[carries:]))


def _rule_of(node: Node) -> Rule:
    op = node.op
    if op.batch:
        return op.batch
    if op is modes.track:
        return _batch_track
    if op.kind in (Kind.ELEMENTWISE, Kind.CHECK) or op is modes.if_training:
        return same_op
    if op.kind is Kind.REDUCTION:
        return along_axes
    if op.kind in (Kind.COMPOSITE, Kind.HOST, Kind.VIEW, Kind.WINDOW):
        return lambda node, *xs, **attrs: lifted(op, mapped(node, xs)).outputs(*xs, **attrs)
    raise GraphError(f"vmap needs a batch rule for the op {op.name}.\n  {node.origin}")


def _batch_track(node: Node, x: Tensor, average: Tensor, sample: Tensor, **attrs: Any) -> Tensor:
    """A running average that all rows share moves towards the mean of their samples."""
    sample = ops.mean(sample, 0) if sample.ndim > average.ndim else sample
    return modes.track(x, average, ops.broadcast_to(sample, average.shape), **attrs)


@functools.lru_cache(maxsize=1024)
def lifted(op: Op, flags: Flags, expand: Rule | None = None) -> TensorOp:
    """The op that applies `op` to each row of the operands that `flags` picks.

    It stays one node until sizes are known, so it keeps the gradient that `op` defines.
    """
    rules = _Lifted(op, flags, expand)
    kind = Kind.COMPOSITE if expand else op.kind
    return LiftedOp(
        f"vmap({op.name})",
        kind,
        rules.infer,
        rules.reference,
        op.vjp and rules.vjp,
        op.scalar and rules.locate,
        rules.expand if kind is Kind.COMPOSITE else None,
        many=op.many,
        inner=op,
    )


class _Lifted:
    """The rules of a `lifted` op."""

    def __init__(self, op: Op, flags: Flags, expand: Rule | None) -> None:
        self._op, self._flags, self._expand = op, flags, expand

    def infer(self, *inputs: Any, **attrs: Any) -> Any:
        types = [Type((self._size(inputs), *y.shape), y.dtype) for y in self._node(inputs, attrs)]
        return self._packed(types)

    def reference(self, *arrays: Array, **attrs: Any) -> Any:
        assert self._op.reference
        size = self._size(arrays)
        results = [np.empty((size, *y.sizes), y.dtype) for y in self._node(arrays, attrs)]
        for at in range(size):
            row = [x[at, ...] if flag else x for x, flag in zip(arrays, self._flags, strict=True)]
            found = self._op.reference(*row, **attrs)
            for result, part in zip(results, found if self._op.many else [found], strict=True):
                result[at] = part
        return self._packed(results)

    def locate(self, position: Any, source: tuple[int, ...], **attrs: Any) -> Any:
        assert self._op.scalar
        return position[0], *self._op.scalar(position[1:], source[1:], **attrs)

    def vjp(self, g: Any, y: Any, *inputs: Tensor, **attrs: Any) -> list[Any]:
        """Each row's gradient. An operand that the rows share gets their sum."""
        wholes, structure = trees.flatten((g, y))

        def for_one_row(*rows: Value) -> Any:
            assert self._op.vjp
            given = trees.unflatten(structure, rows[: len(wholes)])
            shares = self._op.vjp(*given, *rows[len(wholes) :], **attrs)
            return shares if isinstance(shares, tuple | list) else [shares]

        shares = _over_rows(for_one_row, [*wholes, *inputs], (True,) * len(wholes) + self._flags)
        pairs = zip(shares, self._flags, strict=True)
        return [share if flag or share is None else ops.sum(share, 0) for share, flag in pairs]

    def expand(self, *inputs: Tensor, **attrs: Any) -> Any:
        if self._size(inputs) == 0:
            return self._packed(
                [ops.zeros((0, *y.shape), y.dtype) for y in self._node(inputs, attrs)]
            )
        if self._expand:
            return self._expand(*inputs, **attrs)
        assert self._op.expand
        if merged := self._merged(inputs, attrs):
            return self._packed(merged)
        return _over_rows(functools.partial(self._op.expand, **attrs), inputs, self._flags)

    def _merged(self, inputs: Sequence[Tensor], attrs: Mapping[str, Any]) -> list[Tensor] | None:
        """The op itself on a longer batch, if it has a batch axis. A library may then run it."""
        pairs = list(zip(inputs, self._flags, strict=True))
        (first, *others) = {x.shape[:2] for x, flag in pairs if flag}
        if others or len(first) < 2:
            return None
        rows = dims.as_dim(None)
        holes = [
            placeholder_op(shape=(rows, *x.shape[2:]) if flag else x.shape, dtype=x.dtype)
            for x, flag in pairs
        ]
        try:
            trial = Node(self._op, holes, attrs)
        except ShapeError:
            return None
        leading = all(y.ndim and y.shape[0] == rows for y in trial.outputs)
        if functions(trial) or not leading or not keeps_rows_apart(trial, dims.symbols(rows)):
            return None
        count = dims.count(first)
        longer = [ops.reshape(x, (count, *x.shape[2:])) if flag else x for x, flag in pairs]
        return [ops.reshape(y, first + y.shape[1:]) for y in Node(self._op, longer, attrs).outputs]

    def _node(self, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> tuple[Value, ...]:
        """The outputs of the op for one row of `inputs`, which are values or arrays."""
        rows = [
            bodies.parameter(x, getattr(x, "label", None), row=flag)
            for x, flag in zip(inputs, self._flags, strict=True)
        ]
        return Node(self._op, rows, attrs).outputs

    def _size(self, inputs: Sequence[Any]) -> Any:
        return inputs[self._flags.index(True)].shape[0]

    def _packed(self, results: list[Any]) -> Any:
        return results if self._op.many else results[0]


def _over_rows(build: Callable[..., Any], inputs: Sequence[Value], flags: Flags) -> Any:
    """What `build` makes of each row of the `inputs` that `flags` picks, stacked."""
    size, outside = inputs[flags.index(True)].shape[0], OlderThan(next_serial())
    rows = [
        bodies.parameter(x, x.label, row=True) if flag else x
        for x, flag in zip(inputs, flags, strict=True)
    ]
    leaves, structure = trees.flatten(build(*rows))
    wholes = batched(leaves, dict(zip(rows, inputs, strict=True)), outside)
    return trees.unflatten(
        structure, map(ops.broadcast_to, wholes, ((size, *y.shape) for y in leaves))
    )
