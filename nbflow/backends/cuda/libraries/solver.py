"""Cholesky and LU factorisations by cuSOLVER, and triangular systems by cuBLAS.

Both libraries store columns, so they see each of our matrices as its transpose, and both work in
place, so each call starts with a copy. `qr`, `eigh` and `svd` stay on the host: cuSOLVER's
iterations wait for the device, which a CUDA graph cannot record.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbflow import ops
from nbflow.backends.cuda.libraries.function import CudaFunction, Handles, Hardware
from nbflow.backends.cuda.libraries.products import _open_cublas
from nbflow.compiler.libraries import Form
from nbflow.compiler.tasks import LibraryCall
from nbflow.ir.graph import Node, Value
from nbflow.ir.types import FLOAT32, INT32, Type
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.linalg.decompositions import cholesky_op
from nbflow.ops.linalg.lapack import transposed
from nbflow.ops.linalg.solving import det_op, inv_op, slogdet_op, solve_op, solve_triangular_op

_FROM = 64
"""Rows. A smaller matrix takes less time on the host than cuSOLVER takes to load."""

_MOST_MATRICES = 16
"""Each matrix of a stack is a call of its own."""

_CUBLAS_WORKSPACE = 4 << 20
_CLAIMED = (cholesky_op, det_op, inv_op, slogdet_op, solve_op, solve_triangular_op)
_PLAIN = Form()


def by_cusolver(node: Node, hardware: Hardware) -> Sequence[Value] | None:
    """The outputs of a factorisation or a solve, for a few matrices that are not small."""
    if node.op not in _CLAIMED:
        return None
    operands: Any = node.inputs
    a, count = operands[0], math.prod(operands[0].sizes[:-2])
    if a.sizes[-1] < _FROM or count > _MOST_MATRICES or any(x.size >= 2**31 for x in operands):
        return None
    per_matrix, n = Type(a.shape[:-2], INT32), a.sizes[-1]
    if node.op is cholesky_op:
        factor = Cholesky((_PLAIN,), (_PLAIN,) * 2, count * n**3 // 3)
        lower, info = factor.of(a, results=[a.type, per_matrix])
        return _as_on_the_host(a, ops.tril(lower), info)
    b = operands[1] if len(operands) > 1 else ops.broadcast_to(ops.eye(n, dtype=a.dtype), a.shape)
    if node.op is solve_triangular_op:
        lower, unit = node.attrs["lower"], node.attrs["unit"]
        substitute = Triangular((_PLAIN,) * 2, (_PLAIN,), n * b.size, lower, unit)
        singular = ops.any(ops.equal(ops.diagonal(a, 0, -2, -1), 0), -1) & (not unit)
        (x,) = substitute.of(a, b, results=[b.type])
        return _as_on_the_host(a, x, ops.cast(singular, INT32))
    # Equal nodes merge, so a solve and a determinant of one matrix share this.
    factors, pivots, info = LU((_PLAIN,), (_PLAIN,) * 3, count * n**3).of(
        transposed(a), results=[a.type, Type(a.shape[:-1], INT32), per_matrix]
    )
    if node.op is det_op or node.op is slogdet_op:
        diagonal = ops.diagonal(factors, 0, -2, -1)
        swaps = ops.where(ops.equal(pivots, ops.arange(1, n + 1)), diagonal, -diagonal)
        if node.op is det_op:
            return [ops.prod(swaps, -1)]
        return ops.prod(ops.sign(swaps), -1), ops.sum(ops.log(abs(diagonal)), -1)
    columns, solve = transposed(b), SolveLU((_PLAIN,) * 3, (_PLAIN,) * 2, 2 * n * b.size)
    x, _ = solve.of(columns, factors, pivots, results=[columns.type, per_matrix])
    return _as_on_the_host(a, transposed(x), info)


def _as_on_the_host(a: Tensor, y: Tensor, info: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix that failed gives NaN. That is no error if it was not finite to begin with."""
    y = ops.where(ops.expand_dims(ops.equal(info, 0), (-1, -2)), y, np.nan)
    return y, ops.where(ops.all(ops.isfinite(a), (-1, -2)), info, 0)


@dataclass(frozen=True)
class Cholesky(CudaFunction):
    """A symmetric matrix to its factor, with leftovers above the diagonal, and `info`."""

    name, library = "cholesky", "cuSOLVER"

    def workspace_bytes(self, call: LibraryCall, handles: Handles | None) -> int:
        return _workspace(call, handles, "potrf", _UPPER)

    def launch(self, call: LibraryCall, handles: Handles, pointers: list[int]) -> None:
        n, potrf = call.inputs[0].shape[-1], _routine(call, "potrf")
        room = call.workspace[0].nbytes // call.inputs[0].buffer.dtype.itemsize
        for _, factor, info in _each_matrix(call, handles, pointers):
            potrf(handles.of(_open_cusolver), _UPPER, n, factor, n, pointers[-1], room, info)


@dataclass(frozen=True)
class LU(CudaFunction):
    """A transposed matrix to its transposed factors, its pivots counted from 1, and `info`."""

    name, library = "lu", "cuSOLVER"

    def workspace_bytes(self, call: LibraryCall, handles: Handles | None) -> int:
        return _workspace(call, handles, "getrf", call.inputs[0].shape[-1])

    def launch(self, call: LibraryCall, handles: Handles, pointers: list[int]) -> None:
        n, getrf = call.inputs[0].shape[-1], _routine(call, "getrf")
        for _, factors, pivots, info in _each_matrix(call, handles, pointers):
            getrf(handles.of(_open_cusolver), n, n, factors, n, pointers[-1], pivots, info)


@dataclass(frozen=True)
class SolveLU(CudaFunction):
    """Transposed right-hand sides and the results of `LU` to transposed solutions."""

    name, library = "solve", "cuSOLVER"

    def launch(self, call: LibraryCall, handles: Handles, pointers: list[int]) -> None:
        (k, n), getrs = call.inputs[0].shape[-2:], _routine(call, "getrs")
        for _, factors, pivots, x, info in _each_matrix(call, handles, pointers):
            getrs(handles.of(_open_cusolver), _AS_IT_IS, n, k, factors, n, pivots, x, n, info)


@dataclass(frozen=True)
class Triangular(CudaFunction):
    """`a` and `b` to the `x` with `a @ x = b`. cuBLAS is asked for `x.T @ a.T = b.T`."""

    name, library = "solve_triangular", "cuBLAS"

    lower: bool
    unit: bool

    def workspace_bytes(self, call: LibraryCall, handles: Handles | None) -> int:
        if handles is not None:
            handles.of(_open_cublas)
        return _CUBLAS_WORKSPACE

    def launch(self, call: LibraryCall, handles: Handles, pointers: list[int]) -> None:
        from nvmath.bindings import cublas

        (n, k), dtype = call.outputs[0].shape[-2:], call.outputs[0].buffer.dtype
        handle, one = handles.of(_open_cublas), np.ones(1, dtype)
        trsm = cublas.strsm if dtype == FLOAT32 else cublas.dtrsm
        form = _RIGHT, _UPPER if self.lower else _LOWER, _AS_IT_IS, int(self.unit)
        cublas.set_workspace(handle, pointers[-1], _CUBLAS_WORKSPACE)
        for a, _, x in _each_matrix(call, handles, pointers, source=1):
            trsm(handle, *form, k, n, one.ctypes.data, a, n, x, k)


# The numbers of cuBLAS's enumerations, which cuSOLVER shares.
_LOWER, _UPPER, _RIGHT, _AS_IT_IS = 0, 1, 1, 0


def _each_matrix(
    call: LibraryCall, handles: Handles, pointers: list[int], source: int = 0
) -> Iterator[list[int]]:
    """Copy the input `source` to the first output, and give each matrix's operands' addresses."""
    from cuda.bindings import driver

    from nbflow.backends.cuda.driver import checked

    operands, count = call.inputs + call.outputs, math.prod(call.inputs[0].shape[:-2])
    nbytes = [math.prod(x.shape) * x.buffer.dtype.itemsize for x in operands]
    target = pointers[len(call.inputs)]
    checked(driver.cuMemcpyAsync(target, pointers[source], nbytes[source], handles.stream))
    for at in range(count):
        yield [start + at * size // count for start, size in zip(pointers, nbytes, strict=False)]


def _workspace(call: LibraryCall, handles: Handles | None, routine: str, first: int) -> int:
    """What cuSOLVER asks for. Its handle is opened here, before any graph is being recorded."""
    if handles is None:
        return 0
    n, handle = call.inputs[0].shape[-1], handles.of(_open_cusolver)
    with handles.context:
        elements: int = _routine(call, f"{routine}_buffer_size")(handle, first, n, 0, n)
    return max(elements, 1) * call.inputs[0].buffer.dtype.itemsize


def _routine(call: LibraryCall, name: str) -> Any:
    from nvmath.bindings import cusolverDn

    return getattr(cusolverDn, ("s" if call.inputs[0].buffer.dtype == FLOAT32 else "d") + name)


def _open_cusolver(handles: Handles) -> Any:
    from nvmath.bindings import cusolverDn

    from nbflow.backends.cuda.driver import owned_by

    handle = owned_by(handles, cusolverDn.destroy, cusolverDn.create())
    cusolverDn.set_stream(handle, int(handles.stream))
    return handle
