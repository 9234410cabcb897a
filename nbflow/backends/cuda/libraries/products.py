"""Large matrix products by cuBLAS."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbflow.backends.cuda.libraries.function import CudaFunction, Handles, Hardware
from nbflow.compiler.buffers import BFLOAT16, Strided
from nbflow.compiler.kernels.kernel import Kernel
from nbflow.compiler.kernels.splitting import as_matrix_product, product_axes
from nbflow.compiler.tasks import Launch, LibraryCall, Task
from nbflow.ir.index import count
from nbflow.ir.types import FLOAT32, FLOAT64

_FROM = 10**9
"""Multiply-adds. Below this, cuBLAS saves less than a separate epilogue and its start-up cost."""

_LATER_FROM, _SMALL_MATRIX = 10**10, 1 << 16
"""The same in float32 for a product that has padding, which generated code skips. Also for many
rows and a matrix of at most so many elements, where a separate epilogue costs all that it gains."""

_WITH_TENSOR_CORES_FROM = 5 * 10**7
"""The same where cuBLAS may use tensor cores, which generated code does not."""

_WORKSPACE, _LARGE_WORKSPACE = 4 << 20, 32 << 20
"""Bytes, without and with tensor cores. cuBLAS needs room to split a long sum."""


def by_cublas(launch: Launch, hardware: Hardware) -> Sequence[Task] | None:
    """A kernel's product as a call of cuBLAS, if it is large enough."""
    kernel = launch.kernel
    if kernel.product is None:
        return None
    form = hardware.form(kernel.product.dtype)
    rounds = hardware.has_tensor_cores_for(kernel.product.dtype)
    later = kernel.padding or _has_a_small_matrix(kernel)
    least = _LATER_FROM if later and kernel.product.dtype == FLOAT32 else _FROM
    large = kernel.rows * kernel.width >= (_WITH_TENSOR_CORES_FROM if rounds else least)
    fits = all(buffer.size < 2**31 for buffer in kernel.buffers)  # cuBLAS counts in 32 bits

    def function(batch: int, m: int, n: int, k: int) -> MatrixProduct:
        return MatrixProduct((form, form), (form,), 2 * batch * m * n * k, rounds)

    return as_matrix_product(launch, function) if large and fits else None


def _has_a_small_matrix(kernel: Kernel) -> bool:
    """Whether it is like a narrow dense layer's product, or one of that layer's gradients."""
    batch, *sides = map(count, product_axes(kernel, *kernel.factors))
    shortest, second, _ = sorted([kernel.width, *sides])
    return batch == 1 and shortest * second <= _SMALL_MATRIX


@dataclass(frozen=True)
class MatrixProduct(CudaFunction):
    """(batch, m, k) times (batch, k, n). Sums are in float32, or in float64 for that type."""

    name, library = "matmul", "cuBLAS"

    tensor_cores: bool

    def workspace_bytes(self, call: LibraryCall, handles: Handles | None) -> int:
        if handles is not None:
            handles.of(_open_cublas)  # which cannot be done while a graph is being recorded
        (result,), k = call.outputs, call.inputs[0].shape[2]
        may_split = self.tensor_cores and k > max(result.shape)
        return _LARGE_WORKSPACE if may_split else _WORKSPACE

    def launch(self, call: LibraryCall, handles: Handles, pointers: list[int]) -> None:
        """cuBLAS stores columns, so it is asked for the transpose: `c.T = b.T @ a.T`."""
        from nvmath.bindings import cublas

        (a, b), (c,), handle = call.inputs, call.outputs, handles.of(_open_cublas)
        batch, m, n = c.shape
        one, zero = (np.full(1, number, c.buffer.element_type) for number in (1, 0))
        kinds = cublas.ComputeType
        wide = kinds.COMPUTE_64F if c.buffer.dtype == FLOAT64 else kinds.COMPUTE_32F
        tf32 = self.tensor_cores and c.buffer.dtype == FLOAT32

        def matrix(x: Strided, pointer: int) -> tuple[int, int, int, int]:
            return pointer, _DATA_TYPES[x.buffer.dtype], max(x.strides[1:]), x.strides[0]

        cublas.set_workspace(handle, pointers[3], call.workspace[0].nbytes)
        cublas.gemm_strided_batched_ex(
            handle,
            *(cublas.Operation.N if x.strides[2] == 1 else cublas.Operation.T for x in (b, a)),
            *(n, m, a.shape[2]),
            *(one.ctypes.data, *matrix(b, pointers[1]), *matrix(a, pointers[0])),
            *(zero.ctypes.data, *matrix(c, pointers[2])),
            *(batch, kinds.COMPUTE_32F_FAST_TF32 if tf32 else wide, cublas.GemmAlgo.DEFAULT),
        )


_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, BFLOAT16: 14}
"""CUDA's `cudaDataType`."""


def _open_cublas(handles: Handles) -> Any:
    from nvmath.bindings import cublas

    from nbflow.backends.cuda.driver import owned_by

    handle = owned_by(handles, cublas.destroy, cublas.create())
    cublas.set_stream(handle, int(handles.stream))
    cublas.set_math_mode(handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
    return handle
