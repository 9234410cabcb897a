"""Linear systems, inverses and determinants."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nbflow.ir import dims
from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.messages import shape_error
from nbflow.ir.types import Array, Type
from nbflow.ops.core.batching import mapped, same_op
from nbflow.ops.core.promotion import broadcast_shape, promote
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.sources import zeros_like
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.arithmetic import stop_gradient
from nbflow.ops.families import on_host
from nbflow.ops.linalg.lapack import checked, matrices, routine, transposed
from nbflow.ops.shapes.ranges import tril, triu
from nbflow.ops.shapes.views import broadcast_to, expand_dims, moveaxis, reshape

_SINGULAR = "that is singular", "Check its rows for repeats, or add a little to its diagonal."


def _solution_shape(a: Value, b: Value) -> list[dims.Shape]:
    if dims.agree_shapes(matrices("solve", a)[:-1], b.shape[:-1]) is None:
        raise shape_error("solve needs as many rows in b as in a", [a, b])
    return [b.shape]


def _batch_solve(node: Node, a: Tensor, b: Tensor, **attrs: Any) -> Any:
    """With one matrix for all rows, their right-hand sides are more columns."""
    if mapped(node, [a, b])[0]:
        return same_op(node, a, b, **attrs)
    columns = moveaxis(b, 0, -2)
    wide = reshape(columns, (*columns.shape[:-2], dims.count(columns.shape[-2:])))
    x, info = Node(node.op, [a, wide], attrs).outputs
    return moveaxis(reshape(x, columns.shape), -2, 0), info


def _vjp_solve(gs: Any, ys: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    share = _solved(solve_op, transposed(a), gs[0])
    return -share @ transposed(ys[0]), share


solve_op: TensorOp = routine(
    "solve",
    shapes=_solution_shape,
    compute=lambda a, b: [np.linalg.solve(a, b)],
    vjp=_vjp_solve,
    batch=_batch_solve,
)


def _substitute(a: Array, b: Array, *, lower: bool, unit: bool) -> list[Array]:
    import scipy.linalg

    x = np.empty_like(b)
    for at in np.ndindex(a.shape[:-2]) if b.size else ():
        x[at] = scipy.linalg.solve_triangular(
            a[at], b[at], lower=lower, unit_diagonal=unit, check_finite=False
        )
    return [x]


def _vjp_triangular(gs: Any, ys: Any, a: Tensor, b: Tensor, *, lower: bool, unit: bool) -> Any:
    share = _solved(solve_triangular_op, transposed(a), gs[0], lower=not lower, unit=unit)
    full = -share @ transposed(ys[0])
    return tril(full, -unit) if lower else triu(full, +unit), share


solve_triangular_op: TensorOp = routine(
    "solve_triangular",
    shapes=_solution_shape,
    compute=_substitute,
    vjp=_vjp_triangular,
    batch=_batch_solve,
)


def _solved(op: TensorOp, a: Any, b: Any, **attrs: bool) -> Tensor:
    """Apply a solver with NumPy's broadcasting."""
    a, b = promote(op.name, [a, b], "float")
    square = matrices(op.name, a)[-2:]
    columns = expand_dims(b, 1) if b.ndim == 1 else b
    stack = broadcast_shape([a.shape[:-2], columns.shape[:-2]])
    if stack is None or not b.ndim or dims.agree(square[0], columns.shape[-2]) is None:
        remedy = (
            "b is one vector (n,), or matrices (..., n, k). Give a stack of vectors a last axis."
        )
        raise shape_error(f"{op.name} needs as many rows in b as in a", [a, b], remedy)
    a, columns = (
        broadcast_to(a, stack + a.shape[-2:]),
        broadcast_to(columns, stack + columns.shape[-2:]),
    )
    (x,) = checked(op.outputs(a, columns, **attrs), _SINGULAR)
    return reshape(x, x.shape[:-1]) if b.ndim == 1 else x


def solve(a: Any, b: Any) -> Tensor:
    """The `x` with `a @ x = b`, for `a` (..., n, n) and `b` (n,) or (..., n, k).

    >>> nf.run(nf.linalg.solve([[2.0, 0.0], [1.0, 1.0]], [2.0, 3.0])).tolist()
    [1.0, 2.0]
    """
    return _solved(solve_op, a, b)


def solve_triangular(
    a: Any, b: Any, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Tensor:
    """`solve` for the upper or the `lower` triangle of `a`; with `trans=1`, for its transpose.

    With `unit_diagonal`, the diagonal is taken to be ones.

    >>> a = [[2.0, 0.0], [1.0, 1.0]]
    >>> nf.run(nf.linalg.solve_triangular(a, [2.0, 3.0], lower=True)).tolist()
    [1.0, 2.0]
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise GraphError(f'solve_triangular takes 0, 1, "N" or "T" as trans, not {trans!r}.')
    a, b = promote("solve_triangular", [a, b], "float")
    matrices("solve_triangular", a)
    if trans not in (0, "N"):
        a, lower = transposed(a), not lower
    return _solved(solve_triangular_op, a, b, lower=bool(lower), unit=bool(unit_diagonal))


inv_op = routine(
    "inv",
    shapes=lambda a: [matrices("inv", a)],
    compute=lambda a: [np.linalg.inv(a)],
    vjp=lambda gs, ys, a: -transposed(ys[0]) @ gs[0] @ transposed(ys[0]),
)


def inv(a: Any) -> Tensor:
    """The inverse of each matrix of (..., n, n). To multiply by it, `solve` is more exact.

    >>> nf.run(nf.linalg.inv([[2.0, 0.0], [0.0, 4.0]])).tolist()
    [[0.5, 0.0], [0.0, 0.25]]
    """
    return checked(inv_op.outputs(*promote("inv", [a], "float")), _SINGULAR)[0]


def _cofactors(a: Array) -> Array:
    """`det(a) * inv(a).T`, or for a singular matrix its limit, from the singular values."""
    scale = np.linalg.det(a)[..., None, None]
    singular = (scale == 0)[..., 0, 0]
    regular = np.where(scale == 0, np.eye(a.shape[-1]), a)
    result: Array = scale * np.linalg.inv(regular).mT
    u, s, vh = np.linalg.svd(a[singular])
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[:, None]).prod(-1)
    result[singular] = np.linalg.det(u @ vh)[:, None, None] * u * others[:, None] @ vh
    return result


def _vjp_cofactors(g: Tensor, y: Tensor, a: Tensor) -> Tensor:
    inverse = transposed(inv(a))
    return (g * y).sum((-1, -2), keepdims=True) * inverse - y @ transposed(g) @ inverse


cofactors_op = TensorOp(
    "cofactors",
    Kind.HOST,
    infer=lambda a: Type(matrices("det", a), a.dtype),
    reference=_cofactors,
    vjp=_vjp_cofactors,
    batch=same_op,
)

det_op = on_host(
    "det",
    infer=lambda a: Type(matrices("det", a)[:-2], a.dtype),
    reference=np.linalg.det,
    vjp=lambda g, y, a: expand_dims(g, (-1, -2)) * cofactors_op(a),
    batch=same_op,
)


def det(a: Any) -> Tensor:
    """The determinant of each matrix of (..., n, n). It has a gradient at a singular one too.

    >>> float(nf.run(nf.linalg.det([[1.0, 2.0], [3.0, 4.0]])))
    -2.0
    """
    return det_op(*promote("det", [a], "float"))


def _vjp_slogdet(gs: Any, ys: Any, a: Tensor, *, needed: Any) -> Tensor:
    return zeros_like(a) if gs[1] is None else expand_dims(gs[1], (-1, -2)) * transposed(inv(a))


slogdet_op = TensorOp(
    "slogdet",
    Kind.HOST,
    infer=lambda a: [Type(matrices("slogdet", a)[:-2], a.dtype)] * 2,
    reference=np.linalg.slogdet,
    vjp=_vjp_slogdet,
    batch=same_op,
    many=True,
)


class SlogdetResult(NamedTuple):
    """A determinant, as `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


def slogdet(a: Any) -> SlogdetResult:
    """The sign of each determinant of (..., n, n), and the logarithm of its absolute value.

    >>> sign, logarithm = nf.run(nf.linalg.slogdet(-np.eye(3)))
    >>> float(sign), float(logarithm)
    (-1.0, 0.0)
    """
    sign, logarithm = slogdet_op.outputs(*promote("slogdet", [a], "float"))
    return SlogdetResult(stop_gradient(sign), logarithm)
