"""What the ops of linear algebra share: their operands, their calls of LAPACK, and their failures.

An op that can fail does not raise. As in LAPACK, its last output is `info`, which is not 0 for a
matrix that failed. A check on that aborts the step, on whichever device the op ran.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbflow.ir import dims, scalar
from nbflow.ir.errors import NbflowError
from nbflow.ir.graph import Kind, Node, Rule, Value
from nbflow.ir.messages import shape_error
from nbflow.ir.types import INT32, Array, Type
from nbflow.ops.core.batching import same_op
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.sources import zeros_like
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.logic import equal, where
from nbflow.ops.families import check
from nbflow.ops.shapes.views import expand_dims, swapaxes


class LinAlgError(NbflowError, np.linalg.LinAlgError):
    """A matrix is singular or not positive definite, or a decomposition did not converge."""


def matrices(op: str, a: Value, *, square: bool = True) -> dims.Shape:
    """The shape of `a`, which has to be a matrix or a stack of them."""
    if a.ndim < 2:
        raise shape_error(f"{op} needs a matrix, or a stack of them", [a], "Reshape it.")
    if not square:
        return a.shape
    if (size := dims.agree(*a.shape[-2:])) is None:
        raise shape_error(f"{op} needs square matrices on the last two axes", [a])
    return (*a.shape[:-2], size, size)


def transposed(a: Tensor) -> Tensor:
    """Each matrix of a stack, transposed."""
    return swapaxes(a, -1, -2)


def routine(
    name: str, *, shapes: Rule, compute: Rule, vjp: Rule, batch: Rule = same_op
) -> TensorOp:
    """An op on stacks of matrices, whose outputs are those of `compute` and then `info`.

    `shapes(*operands)` are those of its results. `compute` may raise NumPy's `LinAlgError`.
    `vjp(gs, ys, *operands)` does not see `info`.
    """

    def infer(a: Value, *others: Value, **attrs: Any) -> list[Type]:
        types = [Type(shape, a.dtype) for shape in shapes(a, *others)]
        return [*types, Type(a.shape[:-2], INT32)]

    def reference(*arrays: Array, **attrs: Any) -> list[Array]:
        results = [np.full(shape, np.nan, arrays[0].dtype) for shape in shapes(*arrays)]
        return [*results, _fill(results, lambda *xs: compute(*xs, **attrs), arrays)]

    def pull_back(gs: Any, ys: Any, *xs: Tensor, needed: Any, **attrs: Any) -> Any:
        return vjp(gs[:-1], ys[:-1], *xs, **attrs)

    return TensorOp(name, Kind.HOST, infer, reference, pull_back, batch=batch, many=True)


def _fill(results: list[Array], compute: Callable[..., Any], arrays: Sequence[Array]) -> Array:
    """Write the results, and return `info`. A matrix with NaN in it gives NaN, and no error."""
    info = np.zeros(arrays[0].shape[:-2], INT32)

    def succeeds(at: Any) -> bool:
        try:
            found = compute(*(x[at] for x in arrays))
        except np.linalg.LinAlgError:
            return False
        for result, part in zip(results, found, strict=True):
            result[at] = part
        return True

    if not succeeds(...):
        for at in np.ndindex(info.shape):
            info[at] = not succeeds(at) and np.isfinite(arrays[0][at]).all()
    return info


def _failure(node: Node, element: int) -> LinAlgError:
    gradient = "The gradient of " * (node.origin.role == "gradient")
    user = node.origin.call or node.inputs[0].node.op.name
    problem, remedy = node.attrs["failure"]
    return LinAlgError(
        f"{gradient}{user} met a matrix {problem}, so the step was not committed.\n"
        f"  {node.origin}\n{remedy}"
    )


_succeeded = check(
    "succeeded",
    reference=lambda info, failure: info == 0,
    scalar=lambda info, failure: scalar.equal(info, 0),
    fault=_failure,
)


def checked(outputs: Sequence[Tensor], failure: tuple[str, str]) -> list[Tensor]:
    """The results of a `routine`. Any step that uses them fails if `info` says so.

    `failure` is what is wrong with such a matrix, and a remedy.
    """
    fine = equal(_succeeded(outputs[-1], failure=failure), 0)
    return [where(expand_dims(fine, range(fine.ndim, y.ndim)), y, np.nan) for y in outputs[:-1]]


def or_zero(g: Tensor | None, y: Tensor) -> Tensor:
    """The gradient that has reached the output `y`, which is `None` if nothing used it."""
    return zeros_like(y) if g is None else g
