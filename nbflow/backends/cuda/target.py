"""What the compiler asks of a GPU: which work goes to a library, and how kernels are split."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from nbflow.backends.cuda.codegen.rows import reduction_parts
from nbflow.backends.cuda.codegen.tiling import Factor, as_matrices, product_parts
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.kernels.kernel import Kernel, load, store
from nbflow.compiler.kernels.loops import normalise
from nbflow.compiler.kernels.splitting import as_gemm, split_reduction
from nbflow.compiler.plan import Target
from nbflow.compiler.tasks import Gemm, Launch, Repeat, Task
from nbflow.ir.index import Index, count, ravel
from nbflow.ir.types import FLOAT32, INT64, UINT8

_BLAS_FROM = 10**9
"""Multiply-adds. Below this, cuBLAS saves less than a separate epilogue and its start-up cost."""

_TF32_FROM = 5 * 10**7
"""The same where cuBLAS may use tensor cores, which generated code does not."""

_BLAS_WORKSPACE = 4 << 20

_MOST_UNROLLED = 4096
"""Tasks in all the iterations of a loop. Written out, it runs faster but takes longer to load."""

_WORTH_PACKING = 256
"""How often each element of a factor has to be used for a copy in a better order to pay."""


@dataclass(eq=False)
class BlasCall(Gemm):
    """A product by cuBLAS. Its workspace is planned, and so charged, like any other buffer."""

    workspace: Buffer

    @property
    def writes(self) -> list[Buffer]:
        return [self.c, self.workspace]


@dataclass(eq=False)
class Loop(Repeat):
    """A `Repeat` that stays a loop in the graph. Any other is unrolled."""

    counter: Buffer

    @property
    def writes(self) -> list[Buffer]:
        return [self.counter, *super().writes]


class CudaTarget(Target):
    slack = 8 << 20
    longest_segment = 5 * 10**12

    def __init__(self, multiprocessors: int, precision: str) -> None:
        self._multiprocessors, self._tf32 = multiprocessors, precision == "tf32"

    def refine(self, task: Task) -> Sequence[Task]:
        if isinstance(task, Repeat) and not _unrolls(task):
            counter = Buffer((), INT64, task.device)
            return [Loop(task.device, task.nodes, task.count, task.body, counter)]
        if not isinstance(task, Launch):
            return [task]
        matrices = as_matrices(task.kernel)
        if matrices is None:
            return split_reduction(task, reduction_parts(task.kernel, self._multiprocessors))
        if by_blas := self._by_blas(task):
            return by_blas
        parts = product_parts(matrices, self._multiprocessors)
        for factor, other in ((matrices.a, matrices.b), (matrices.b, matrices.a)):
            if factor.stride > 1 and count(other.axes) >= _WORTH_PACKING:
                pack, main = _packed(task, factor)
                return [pack, *split_reduction(main, parts)]
        return split_reduction(task, parts)

    def _by_blas(self, launch: Launch) -> list[Task] | None:
        kernel = launch.kernel
        assert kernel.product is not None
        least = _TF32_FROM if self._tf32 and kernel.product.dtype == FLOAT32 else _BLAS_FROM
        large = kernel.rows * kernel.width >= least
        fits = all(buffer.size < 2**31 for buffer in kernel.buffers)  # cuBLAS counts in 32 bits
        tasks = as_gemm(launch) if large and fits else None
        if tasks is None:
            return None
        workspace = Buffer((_BLAS_WORKSPACE,), UINT8, launch.device)
        return [BlasCall(**vars(tasks[0]), workspace=workspace), *tasks[1:]]


def _unrolls(loop: Repeat) -> bool:
    nested = any(task.bodies for task in loop.body)
    return not nested and loop.count * len(loop.body) <= _MOST_UNROLLED


def _packed(launch: Launch, factor: Factor) -> list[Launch]:
    """A product, after a copy of one factor into the order in which its tiles read it."""
    kernel, value = launch.kernel, factor.value
    shared = [axis for axis in kernel.outer if axis in kernel.varies[value] - set(factor.axes)]
    axes = [*shared, *factor.axes, *kernel.inner]
    shape = tuple(axis.size for axis in axes)
    copy = Buffer(shape, value.dtype, launch.device, value=value.payload.buffer.value)
    at = ravel([Index.of(axis) for axis in axes], shape)
    new = kernel.replacing({value: load(copy, at)})
    kernels = (
        Kernel.of(axes, (), [store(copy, at, value)]),
        Kernel.of(kernel.outer, kernel.inner, [new[code] for code in kernel.stores]),
    )
    return [dataclasses.replace(launch, kernel=normalise(each)) for each in kernels]
