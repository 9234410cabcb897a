"""Jacobians, Hessians and Hessian-vector products."""

from __future__ import annotations

from typing import Any

from nbflow import ops
from nbflow.ir import origin
from nbflow.ops.core.sources import as_tensor, iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.support import trees
from nbflow.transforms import bodies
from nbflow.transforms.gradients import backpropagate, grad, incoming, or_zeros, require_floats
from nbflow.transforms.scans import scan


def jacobian(y: Tensor, wrt: Any) -> Any:
    """The derivative of each element of `y` by each element of `x`: shape `y.shape + x.shape`.

    `wrt` is a tensor `x`, or a list or dict of them. It runs one backward pass for each element
    of `y`, in a scan.
    """
    xs, structure = trees.flatten(wrt)
    require_floats("jacobian", [y, *xs])
    with origin.within(role="gradient"):
        flat, positions = ops.reshape(y, (y.size,)), iota_op(size=y.size)

        def row(_: None, position: Tensor) -> tuple[None, Any]:
            # With `where`, the infinite slope of one element does not spoil the other rows.
            return None, grad(ops.sum(ops.where(ops.equal(positions, position), flat, 0)), xs)

        stacks = scan(row, None, positions)[1]
        blocks = [ops.reshape(rows, y.shape + x.shape) for rows, x in zip(stacks, xs, strict=True)]
    return trees.unflatten(structure, blocks)


def hessian(y: Tensor, wrt: Any) -> Any:
    """The second derivatives of the scalar `y`: shape `x.shape + x.shape`.

    For a list or dict of tensors, `result[a][b]` is the block for `wrt[a]` and `wrt[b]`.
    """
    slopes, structure = trees.flatten(grad(y, wrt))
    return trees.unflatten(structure, [jacobian(slope, wrt) for slope in slopes])


def hvp(y: Tensor, wrt: Any, vector: Any) -> Any:
    """The Hessian of the scalar `y` times `vector`, at the cost of about two gradients.

    `vector` and the result have the structure and the shapes of `wrt`.
    """
    xs, structure = trees.flatten(wrt)
    slopes = grad(y, xs)
    if isinstance(wrt, Tensor):
        vector = as_tensor(vector, wrt.dtype)
    parts = bodies.leaves_like("hvp needs a vector with the structure of wrt", wrt, vector)
    vectors = [as_tensor(part, x.dtype) for part, x in zip(parts, xs, strict=True)]
    bodies.require_shapes("hvp needs a vector with the shapes of wrt", xs, vectors)
    with origin.within(role="gradient"):
        found = backpropagate(slopes, list(map(incoming, slopes, vectors)), xs)
    return trees.unflatten(structure, or_zeros(found, xs))
