"""The Cholesky, QR, eigenvalue and singular value decompositions, and their gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nbflow.ir import dims
from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Value
from nbflow.ir.types import BOOL, Array
from nbflow.ops.algebra import reductions
from nbflow.ops.core.promotion import promote
from nbflow.ops.core.sources import zeros_like
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.arithmetic import stop_gradient
from nbflow.ops.elementwise.logic import equal, isfinite, where
from nbflow.ops.linalg.lapack import checked, matrices, or_zero, routine, transposed
from nbflow.ops.linalg.solving import solve_triangular
from nbflow.ops.shapes.joining import concatenate
from nbflow.ops.shapes.ranges import eye, offsets, tril
from nbflow.ops.shapes.slicing import slice_along
from nbflow.ops.shapes.views import expand_dims

_INDEFINITE = (
    "that is not positive definite",
    'Add a little to its diagonal, as in a + 1e-6 * nf.eye(n), or work in "float64".',
)
_NOT_CONVERGED = "on which LAPACK did not converge", 'Scale it, or work in "float64".'

_ASYMMETRY = 1e-4
"""A matrix counts as symmetric if it differs from its transpose by less than this share."""


def _symmetric(op: str, given: Any, upper: bool) -> Tensor:
    """The symmetric matrix that `given` stands for.

    As in NumPy, one triangle is enough. If both are there, both count, so that the gradient is
    symmetric and a step along it leaves the matrix so.
    """
    (a,) = promote(op, [given], "float")
    size = matrices(op, a)[-1]
    a, mirrored = (transposed(a), a) if upper else (a, transposed(a))
    fixed = stop_gradient(a)
    total, gap = (
        reductions.sum(abs(x), (-1, -2), True) for x in (fixed, fixed - transposed(fixed))
    )
    both = isfinite(total) & (gap <= _ASYMMETRY * total)
    return where(both, a + (mirrored - a) / 2, _from_lower(a, size))


def _from_lower(a: Tensor, size: dims.Dim) -> Tensor:
    return where(offsets(size, size) <= 0, a, transposed(a))


def _finite(a: Array) -> Array:
    """LAPACK's iterations may never end on a matrix that holds infinity."""
    if not np.isfinite(a).all():
        raise np.linalg.LinAlgError
    return a


def _vjp_cholesky(gs: Any, ys: Any, a: Tensor) -> Tensor:
    (lower,) = ys
    inner = tril(transposed(lower) @ gs[0]) * (1 - eye(lower.shape[-1], dtype=a.dtype) / 2)
    left = solve_triangular(lower, inner, trans=1, lower=True)
    return solve_triangular(lower, transposed(left), trans=1, lower=True)


cholesky_op = routine(
    "cholesky",
    shapes=lambda a: [matrices("cholesky", a)],
    compute=lambda a: [np.linalg.cholesky(a)],
    vjp=_vjp_cholesky,
)


def cholesky(a: Any, *, upper: bool = False) -> Tensor:
    """The lower triangular `l` with `l @ l.T = a`, for positive definite matrices (..., n, n).

    >>> nf.run(nf.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]])).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    (lower,) = checked(cholesky_op.outputs(_symmetric("cholesky", a, upper)), _INDEFINITE)
    return transposed(lower) if upper else lower


def _reduced(op: str, a: Value) -> list[dims.Shape]:
    """The shapes (..., m, k), (..., k) and (..., k, n), where k is the smaller of m and n."""
    *stack, m, n = matrices(op, a, square=False)
    k = dims.smaller(m, n)
    return [(*stack, m, k), (*stack, k), (*stack, k, n)]


def _vjp_qr(gs: Any, ys: Any, a: Tensor) -> Tensor:
    """The columns of a wide matrix beyond its square part only pass through `q`."""
    (q, r), (gq, gr) = ys, map(or_zero, gs, ys)
    k, n = r.shape[-2:]
    square, g_square = (slice_along(x, x.ndim - 1, 0, k) for x in (r, gr))
    rest, g_rest = (slice_along(x, x.ndim - 1, k, n - k) for x in (a, gr))
    if k != n:
        gq = gq + rest @ transposed(g_rest)
    inner = _from_lower(square @ transposed(g_square) - transposed(gq) @ q, k)
    share = transposed(solve_triangular(square, transposed(gq + q @ inner)))
    return share if k == n else concatenate([share, q @ g_rest], -1).reshape(a.shape)


qr_op = routine("qr", shapes=lambda a: _reduced("qr", a)[::2], compute=np.linalg.qr, vjp=_vjp_qr)


class QRResult(NamedTuple):
    """A matrix as `Q @ R`."""

    Q: Tensor
    R: Tensor


def qr(a: Any, mode: str = "reduced") -> QRResult:
    """`a` (..., m, n) as orthonormal columns (..., m, k) times a triangle, with k = min(m, n).

    >>> q, r = nf.linalg.qr([[3.0], [4.0]])
    >>> abs(nf.run(r)).tolist()
    [[5.0]]
    """
    if mode != "reduced":
        raise GraphError(f"qr gives the reduced decomposition only, not mode={mode!r}.")
    return QRResult(*qr_op.outputs(*promote("qr", [a], "float"))[:-1])


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """`top / bottom`, but 0 for 0 / 0: a tie between vectors that nothing uses does no harm."""
    return top / where(equal(bottom, 0) & equal(top, 0), np.inf, bottom)


def _rotation(vectors: Tensor, g: Tensor, values: Tensor) -> Tensor:
    """The gradient for turning the vectors towards each other: larger where `values` are close."""
    gaps = expand_dims(values, -2) - expand_dims(values, -1)
    return _ratio(where(eye(values.shape[-1], dtype=BOOL), 0, transposed(vectors) @ g), gaps)


def _diagonal(g: Tensor | None, values: Tensor) -> Tensor:
    return where(eye(values.shape[-1], dtype=BOOL), expand_dims(or_zero(g, values), -1), 0)


def _vjp_eigh(gs: Any, ys: Any, a: Tensor) -> Tensor:
    values, vectors = ys
    inner = _diagonal(gs[0], values)
    inner = inner if gs[1] is None else inner + _rotation(vectors, gs[1], values)
    share: Tensor = vectors @ inner @ transposed(vectors)
    return share


eigh_op = routine(
    "eigh",
    shapes=lambda a: [matrices("eigh", a)[:-1], matrices("eigh", a)],
    compute=lambda a: np.linalg.eigh(_finite(a)),
    vjp=_vjp_eigh,
)


class EighResult(NamedTuple):
    """A symmetric matrix as `eigenvectors * eigenvalues @ eigenvectors.T`."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def eigh(a: Any, UPLO: str = "L") -> EighResult:  # noqa: N803 (NumPy's name)
    """The eigenvalues of symmetric matrices (..., n, n), ascending, and the vectors as columns.

    >>> nf.run(nf.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues).tolist()
    [1.0, 3.0]
    """
    if str(UPLO).upper() not in ("L", "U"):
        raise GraphError(f'eigh takes "L" or "U" as UPLO, not {UPLO!r}.')
    outputs = eigh_op.outputs(_symmetric("eigh", a, UPLO.upper() == "U"))
    return EighResult(*checked(outputs, _NOT_CONVERGED))


def _vjp_svd(gs: Any, ys: Any, a: Tensor) -> Tensor:
    u, s, vh = ys
    gu, gv = gs[0], None if gs[2] is None else transposed(gs[2])
    across = expand_dims(s, -2)

    def through(vectors: Tensor, g: Tensor | None) -> Tensor:
        """For one side, the gradient of `a` times the vectors of the other side."""
        if g is None:
            return zeros_like(vectors)
        turn = _rotation(vectors, g, s * s)
        within = vectors @ ((turn + transposed(turn)) * across)
        if vectors.shape[-1] == vectors.shape[-2]:
            return within
        return within + _ratio(g - vectors @ (transposed(vectors) @ g), across)

    left = u * expand_dims(or_zero(gs[1], s), -2) + through(u, gu)
    share: Tensor = left @ vh
    return share if gv is None else share + u @ transposed(through(transposed(vh), gv))


svd_op = routine(
    "svd",
    shapes=lambda a: _reduced("svd", a),
    compute=lambda a: np.linalg.svd(_finite(a), full_matrices=False),
    vjp=_vjp_svd,
)


class SVDResult(NamedTuple):
    """A matrix as `U * S @ Vh`."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def svd(a: Any, full_matrices: bool = False, compute_uv: bool = True) -> Any:
    """`a` (..., m, n) as `U` (..., m, k), `S` (..., k) descending and `Vh`, with k = min(m, n).

    Without `compute_uv`, the result is `S` alone.

    >>> nf.run(nf.linalg.svd([[3.0, 0.0, 0.0], [0.0, -4.0, 0.0]]).S).tolist()
    [4.0, 3.0]
    """
    if full_matrices:
        raise GraphError("svd gives the reduced decomposition only. Leave full_matrices out.")
    result = SVDResult(*checked(svd_op.outputs(*promote("svd", [a], "float")), _NOT_CONVERGED))
    return result if compute_uv else result.S
