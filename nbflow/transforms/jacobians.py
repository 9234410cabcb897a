"""Jacobians, Hessians and Hessian-vector products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nbflow import ops
from nbflow.ir import dims, origin
from nbflow.ir.errors import DTypeError
from nbflow.ir.graph import Kind, Node
from nbflow.ir.traversal import everywhere, ordered
from nbflow.ops.core.record import UserOp
from nbflow.ops.core.sources import iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.slicing import slice_along
from nbflow.support import trees
from nbflow.transforms.control.scans import scan
from nbflow.transforms.gradients import (
    backpropagate,
    grad,
    influenced_by,
    or_zeros,
    require_floats,
    warn_of_lookalikes,
)
from nbflow.transforms.mapping import vmap
from nbflow.transforms.tangents import directions, push_forward

_MOST_ELEMENTS = 2**25
"""Passes run side by side as long as their values have no more elements than this, together."""

_TYPICAL_SIZE = 64
"""What a dynamic dim is taken to be, where only speed and memory depend on it."""


def jacobian(y: Tensor, wrt: Any) -> Any:
    """The derivative of each element of `y` by each element of `x`: shape `y.shape + x.shape`.

    `wrt` is a tensor `x`, or a list or dict of them. It takes a backward pass for each element of
    `y`, or a forward pass for each element of `wrt` if those are fewer, and batches the passes.

    >>> x = nf.constant([1.0, 2.0])
    >>> nf.run(nf.jacobian(x * x[0], x)).tolist()
    [[2.0, 0.0], [2.0, 1.0]]
    """
    if callable(y):
        raise DTypeError("jacobian takes a result, not a function: write nf.jacobian(f(x), x).")
    xs, structure = trees.flatten(wrt)
    require_floats("jacobian", [y, *xs])
    warn_of_lookalikes("jacobian", "its block is zero", [y], xs)
    return trees.unflatten(structure, _blocks(y, xs))


def hessian(y: Tensor, wrt: Any) -> Any:
    """The second derivatives of the scalar `y`: shape `x.shape + x.shape`.

    For a list or dict of tensors, `result[a][b]` is the block for `wrt[a]` and `wrt[b]`.

    >>> x = nf.constant([1.0, 2.0])
    >>> nf.run(nf.hessian(x[0] * x[1] ** 2, x)).tolist()
    [[0.0, 4.0], [4.0, 2.0]]
    """
    xs, structure = trees.flatten(wrt)
    rows = [trees.unflatten(structure, _blocks(slope, xs)) for slope in grad(y, xs)]
    return trees.unflatten(structure, rows)


def hvp(y: Tensor, wrt: Any, vector: Any) -> Any:
    """The Hessian of the scalar `y` times `vector`, at the cost of about two gradients.

    `vector` and the result have the structure and the shapes of `wrt`.

    >>> x = nf.constant([1.0, 2.0])
    >>> nf.run(nf.hvp(x[0] * x[1] ** 2, x, [1.0, 1.0])).tolist()
    [4.0, 6.0]
    """
    xs, structure = trees.flatten(wrt)
    slopes = grad(y, xs)
    vectors = directions("hvp needs a vector", wrt, vector)
    with origin.within(role="gradient"):
        return trees.unflatten(structure, or_zeros(backpropagate(slopes, vectors, xs), xs))


def _blocks(y: Tensor, xs: Sequence[Tensor]) -> list[Tensor]:
    nodes = ordered([y])
    active = influenced_by(xs, nodes)
    between = list(everywhere(node for node in nodes if not active.isdisjoint(node.outputs)))
    elements = sum(_typical(dims.count(x.shape)) for x in active)
    width = max(_MOST_ELEMENTS // max(elements, 1), 1)

    def backward(picked: Tensor) -> list[Tensor]:
        # With `where`, the infinite slope of one element does not spoil the other rows.
        return or_zeros(backpropagate([ops.where(picked, y, 0)], [ops.ones_like(y)], xs), xs)

    def forward(x: Tensor) -> Tensor:
        (columns,) = _for_each(x, lambda at: or_zeros(push_forward([y], [x], [at]), [y]), width)
        return ops.moveaxis(columns, range(x.ndim), range(y.ndim, columns.ndim))

    with origin.within(role="gradient"):
        return list(map(forward, xs)) if _forward(y, xs, between) else _for_each(y, backward, width)


def _forward(y: Tensor, xs: Sequence[Tensor], between: Sequence[Node]) -> bool:
    """Whether to use forward mode.

    Only that gets through a loop without a bound. A user's own rule is for backward mode, where
    it is cheap and need not be linear.
    """
    if any(node.op.kind is Kind.WHILE for node in between):
        return True
    fewer = sum(_typical(x.size) for x in xs) < _typical(y.size)
    return fewer and not any(isinstance(node.op, UserOp) for node in between)


def _for_each(x: Tensor, one: Callable[[Tensor], list[Tensor]], width: int) -> list[Tensor]:
    """The results of `one(mask)` for the mask of each element of `x`, `width` masks at a time."""
    numbers = ops.reshape(iota_op(size=x.size), x.shape)
    several = vmap(lambda number: one(ops.equal(numbers, number)))
    if isinstance(x.size, int) and x.size <= width:
        stacks = several(iota_op(size=x.size))
    else:
        typical = max(_typical(x.size), 1)
        width = -(-typical // -(-typical // width))  # even rounds, so that the last wastes little
        rounds = (x.size + width - 1) // width
        batches = ops.reshape(iota_op(size=rounds * width), (rounds, width))
        parts = scan(lambda _, batch: (None, several(batch)), None, batches)[1]
        joined = [ops.reshape(part, (rounds * width, *part.shape[2:])) for part in parts]
        stacks = [slice_along(stack, 0, 0, x.size) for stack in joined]
    return [ops.reshape(stack, x.shape + stack.shape[1:]) for stack in stacks]


def _typical(size: dims.Dim) -> int:
    return int(dims.substitute(size, dict.fromkeys(dims.symbols(size), _TYPICAL_SIZE)))
