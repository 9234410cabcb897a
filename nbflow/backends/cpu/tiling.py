"""Choosing how a kernel's loops map onto vector registers.

One axis is spread over the lanes of a few vectors, and for a product another is unrolled. Loads
that do not depend on an axis are shared along it, which is all that a matrix product's register
tile is. The same choice serves convolutions, row-wise kernels and plain element-wise ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nbflow.backends.cpu.processor import Processor
from nbflow.backends.host_memory import CACHE_LINE
from nbflow.compiler.kernels.kernel import Kernel, in_order, offset_of
from nbflow.compiler.kernels.loops import step
from nbflow.compiler.kernels.splitting import product_axes
from nbflow.ir.index import Axis, count
from nbflow.ir.scalar import Scalar

NO_AXIS = Axis(-1, 1)

# In issue slots, of which a core has about two in a cycle.
_SLOTS = {
    "const": 0,
    "div": 12,
    "sqrt": 16,
    "exp": 20,
    "log": 36,
    "tanh": 30,
    "erf": 48,
    "sin": 72,
    "cos": 72,
}
_ADD_LATENCY, _FMA_LATENCY = 8, 10
_NEW_LINE = 4
_ACROSS_LANES = 24

_SET_BYTES, _WAYS = 4096, 7

_BAND = 16
"""Rows that a copy reads side by side."""

_LONG_FORMULA = 6
"""Slots of arithmetic for each slot of memory."""

CACHED_BYTES = 512 * 1024
"""What a core can count on finding in its second-level cache."""

PAGE_PART = 2048
"""Bytes. Loads that are further apart are not prefetched, and each needs its own page."""


class Tiling(NamedTuple):
    """A tile has `vectors` vectors along `axis`, for each of `rows` positions on `unrolled`."""

    axis: Axis = NO_AXIS
    lanes: int = 1
    vectors: int = 1
    unrolled: Axis = NO_AXIS
    rows: int = 1

    def span(self, axis: Axis) -> int:
        """How much of an axis one tile covers."""
        if axis == self.axis:
            return min(axis.size, self.lanes * self.vectors)
        return self.rows if axis == self.unrolled else 1

    def steps(self, axes: tuple[Axis, ...]) -> int:
        """How many tiles cover `axes`."""
        return math.prod(-(-axis.size // self.span(axis)) for axis in axes)


def lanes_for(kernel: Kernel, processor: Processor) -> int:
    """Floats set the width. Indices and masks beside them take the registers that they need."""
    sizes = [code.dtype.itemsize for code in kernel.code if code.dtype.kind == "f"]
    return processor.vector_bytes // max(sizes, default=4)


def choose_tiling(kernel: Kernel, processor: Processor) -> Tiling:
    """The candidate with the lowest estimated cost."""
    usable = (t for t in _candidates(kernel, processor) if not (kernel.in_place and _overlaps(t)))
    return min(usable, key=lambda tiling: cost(kernel, tiling))


def _overlaps(tiling: Tiling) -> bool:
    return bool(tiling.axis.size % (tiling.lanes * tiling.vectors))


def tile_order(kernel: Kernel, tiling: Tiling) -> list[tuple[Axis, int]]:
    """The loops over tiles, from the slowest, each as an outer axis and a number of iterations.

    Row by row, a product reads the whole of its column factor for each tile of rows. If that is
    too large for the cache, it goes through all the rows for one block of columns at a time.
    A copy into panels takes a band of rows at a time, so that it reads each row from end to end.
    """

    def loops(axes: Iterable[Axis]) -> list[tuple[Axis, int]]:
        return [(axis, tiling.steps((axis,))) for axis in axes]

    if _copies_into_panels(kernel, tiling):
        *slow, panel, row, column = loops(kernel.outer)
        return [*slow, (row[0], row[1] // _BAND), panel, (row[0], _BAND), column]
    if kernel.product is None or tiling.unrolled == NO_AXIS:
        return loops(kernel.outer)
    factors = sorted(kernel.factors, key=lambda code: tiling.axis not in kernel.varies[code])
    batch, columns, rows = product_axes(kernel, *factors)
    column_bytes = kernel.width * kernel.product.dtype.itemsize
    if len(batch + columns + rows) < len(kernel.outer):
        return loops(kernel.outer)
    if count(columns) * column_bytes <= CACHED_BYTES:
        few = count(batch + columns) * column_bytes <= CACHED_BYTES // 4
        return loops(kernel.outer if few else [*batch, *rows, *columns])
    room = CACHED_BYTES // 2 // (column_bytes * tiling.span(tiling.axis))
    blocks: list[tuple[Axis, int]] = []
    within: list[tuple[Axis, int]] = []
    for axis, iterations in reversed(loops(columns)):
        near = next(n for n in range(max(1, min(room, iterations)), 0, -1) if iterations % n == 0)
        blocks.insert(0, (axis, iterations // near))
        within.insert(0, (axis, near))
        room = room // near if near == iterations else 0
    return [*loops(batch), *blocks, *loops(rows), *within]


def _copies_into_panels(kernel: Kernel, tiling: Tiling) -> bool:
    if len(kernel.code) != 2 or not kernel.loads or kernel.inner or len(kernel.outer) < 3:
        return False
    (*_, panel, row, column), source = kernel.outer, kernel.loads[0].payload.address
    across = 0 < step(source, panel) < step(source, row)
    return across and column == tiling.axis and row.size % _BAND == 0


def epilogue_tiling(kernel: Kernel, tiling: Tiling) -> Tiling:
    """The same tile, for what follows a product. Long formulas take narrow vectors in pairs.

    Each step of a formula waits for the one before, and the other vector fills that time.
    """
    assert kernel.product is not None
    lanes, (memory, arithmetic) = 2 * tiling.lanes, _slots(kernel, tiling, kernel.phases[-1].once)
    fit = tiling.vectors % 2 == 0 and tiling.span(tiling.axis) % lanes == 0
    narrow = lanes * kernel.product.dtype.itemsize <= CACHE_LINE
    paired = fit and narrow and arithmetic > _LONG_FORMULA * memory
    return tiling._replace(lanes=lanes, vectors=tiling.vectors // 2) if paired else tiling


def cost(kernel: Kernel, tiling: Tiling) -> float:
    """Roughly, the issue slots that the kernel takes."""
    total = 0.0
    latency = _ADD_LATENCY if kernel.product is None else _FMA_LATENCY
    tests = in_order(kernel.padding)  # they only set the loop's bounds
    for once, loop in kernel.phases:
        total += sum(_slots(kernel, tiling, once))
        if loop:
            reductions = sum(code.op == "reduce" for code in loop)
            memory, arithmetic = _slots(kernel, tiling, [c for c in loop if c not in tests])
            # A little of the smaller term breaks ties towards fewer loads.
            busy = max(memory, arithmetic, latency * bool(reductions)) + 0.2 * min(
                memory, arithmetic
            )
            total += busy * tiling.steps(kernel.inner)
            total += _ACROSS_LANES * reductions * tiling.rows * (tiling.axis in kernel.inner)
    return (total + 4 * len(kernel.outer)) * tiling.steps(kernel.outer)


def _slots(kernel: Kernel, tiling: Tiling, codes: list[Scalar]) -> tuple[float, float]:
    """What one tile spends on memory, and on arithmetic."""
    memory = arithmetic = 0.0
    for code in codes:
        varies = kernel.varies[code]
        copies = tiling.vectors if tiling.axis in varies else 1
        copies *= tiling.rows if tiling.unrolled in varies else 1
        if code.op not in ("load", "store"):
            arithmetic += copies * _SLOTS.get(code.op, 1)
            continue
        offset = offset_of(code)
        contiguous = code.payload.address.stride(tiling.axis) == 1
        contiguous &= offset is None or tiling.axis not in kernel.varies[offset]
        scattered = tiling.axis in varies and not contiguous
        slots = 2 * tiling.lanes + 1 if scattered else 1
        shared = tiling.axis not in varies and _takes_a_line_each(kernel, tiling, code)
        if shared or (not scattered and _evicts_itself(kernel, code)):
            slots = _NEW_LINE
        memory += copies * slots * (1 + (code.op == "store"))
    return memory, arithmetic


def _takes_a_line_each(kernel: Kernel, tiling: Tiling, access: Scalar) -> bool:
    """Whether an element seldom shares its cache line with the next row or the next iteration."""
    axes = (tiling.unrolled, *kernel.inner[-1:])
    gaps = (step(access.payload.address, axis) * access.dtype.itemsize for axis in axes)
    return all(2 * gap > CACHE_LINE for gap in gaps)


def _evicts_itself(kernel: Kernel, access: Scalar) -> bool:
    """Whether a product's iterations load more lines of one set of the cache than it holds."""
    if access not in kernel.factors or kernel.width <= 2 * _WAYS:
        return False
    gap = step(access.payload.address, kernel.inner[-1]) * access.dtype.itemsize
    return bool(gap) and gap % _SET_BYTES == 0


def _collides(kernel: Kernel, axis: Axis) -> bool:
    """Whether a factor's rows along `axis` all compete for one set of the first-level cache."""
    factors = (code for code in kernel.factors if code.op == "load")
    gaps = (step(code.payload.address, axis) * code.dtype.itemsize for code in factors)
    return any(gap and gap % _SET_BYTES == 0 for gap in gaps)


def _candidates(kernel: Kernel, processor: Processor) -> Iterator[Tiling]:
    yield Tiling()
    widest = lanes_for(kernel, processor)
    size = sum(_SLOTS.get(code.op, 1) for code in kernel.code)
    for axis in reversed(kernel.outer + kernel.inner):
        lanes = min(widest, 1 << (axis.size - 1).bit_length())
        most = 1 if axis in kernel.inner else min(4, -(-axis.size // lanes))
        if kernel.product is None:
            # Copies hide a reduction's latency and the cost of looping, but take time to compile.
            single_loop = len(kernel.phases) <= 2
            # A sum down the columns should use the whole of each cache line that it visits.
            line = CACHE_LINE // processor.vector_bytes if kernel.inner else 1
            yield Tiling(axis, lanes, min(most, max(line, 48 // size)) if single_loop else 1)
            continue
        for vectors in range(1, most + 1):
            yield Tiling(axis, lanes, vectors)
            room = min(12, (processor.registers - vectors - 2) // vectors)
            for other in kernel.outer:
                if other != axis and room > 1:
                    most_rows = min(room, _WAYS) if _collides(kernel, other) else room
                    even = -(-other.size // -(-other.size // most_rows))
                    divisor = next(n for n in range(most_rows, 0, -1) if other.size % n == 0)
                    yield from (Tiling(axis, lanes, vectors, other, n) for n in {even, divisor})
