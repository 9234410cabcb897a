"""The loads and stores of a kernel that the processor would not foresee."""

from __future__ import annotations

from nbflow.backends.cpu.tiling import CACHED_BYTES, PAGE_PART, Tiling
from nbflow.backends.host_memory import CACHE_LINE
from nbflow.compiler.kernels.kernel import Kernel, offset_of
from nbflow.ir.scalar import Scalar

_AHEAD = 16
"""Iterations, which together take about as long as a load from memory."""


def prefetch_distance(kernel: Kernel, tiling: Tiling, code: Scalar) -> int:
    """How many elements ahead to prefetch for a load in the inner loop, or 0.

    In a sum over the rows of a wide matrix each load is on a new page, which is not foreseen.
    """
    if code.op != "load" or offset_of(code) is not None:
        return 0
    (buffer, address), axis = code.payload, kernel.inner[-1]
    gap = address.stride(axis) or 0
    far = gap * code.dtype.itemsize >= PAGE_PART and address.stride(tiling.axis) == 1
    large = buffer.nbytes > 2 * CACHED_BYTES and axis.size > 4 * _AHEAD
    return gap * _AHEAD if far and large else 0


def prefetched_for_epilogue(kernel: Kernel, tiling: Tiling) -> list[Scalar]:
    """What follows a product, if a tile's row has one line of it. That comes during the sum."""
    if kernel.product is None or not kernel.inner:
        return []
    return [
        code
        for code in kernel.phases[-1].once
        if code.op in ("load", "store")
        and offset_of(code) is None
        and code.payload.buffer.nbytes >= CACHED_BYTES // 8
        and code.payload.address.stride(tiling.axis) == 1
        and tiling.span(tiling.axis) * code.dtype.itemsize <= CACHE_LINE
        and tiling.unrolled in kernel.varies[code]
    ]
