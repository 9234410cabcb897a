"""Copying a factor of a product into the order in which its tiles read it.

A tile holds a few vectors of columns for each of a few rows. Each iteration of its loop loads
those vectors from one factor, and one number for each row from the other.
"""

from __future__ import annotations

import dataclasses
import itertools

from nbflow.backends.cpu.processor import Processor
from nbflow.backends.cpu.tiling import CACHED_BYTES, PAGE_PART, lanes_for
from nbflow.backends.host_memory import CACHE_LINE
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.kernels.kernel import Kernel, load, store
from nbflow.compiler.kernels.loops import normalise, split_axis, step
from nbflow.compiler.kernels.splitting import product_axes, restricted
from nbflow.compiler.tasks import Launch
from nbflow.ir.index import Axis, Index, count, ravel

_WORTH_TRANSPOSING = 8
_WORTH_COMPACTING = 128
_ALWAYS_WORTH_COMPACTING = 512
"""How often each element has to be used for a copy to pay."""

_MUCH_LARGER = 16

_ROWS = 12
"""A panel of so many rows holds two full tiles. One as wide as a cache line has tiles of four."""

_HEAVY = 10**9
"""Multiply-adds from which full tiles are worth a second kernel, for the rows left over."""

_FAR_APART = 512
"""Loads that are a multiple of this many bytes apart compete for a small part of the cache."""


def packed(launch: Launch, processor: Processor, times: int = 1) -> list[Launch]:
    """The copies that are worth making for `launch`, and then `launch` on those copies.

    A copy of the factor with the columns serves for so many `times`, as weights do in a loop.
    """
    kernel, product = launch.kernel, launch.kernel.product
    if product is None or any(factor.op != "load" for factor in kernel.factors):
        return [launch]
    _, *own = product_axes(kernel, *kernel.factors)
    if not all(own):
        return [launch]
    lanes = lanes_for(kernel, processor)
    # The side whose axis is fastest in the result also gives plain stores.
    columns = max((0, 1), key=lambda s: (own[s][-1].size > lanes // 2, own[s][-1].number))
    # A large factor that would have to be transposed is better streamed past a copy of a small one,
    # unless its own copy serves many times.
    wide, narrow = own[columns], own[1 - columns]
    across = all(kernel.factors[columns].payload.address.stride(axis) != 1 for axis in wide)
    if across and narrow[-1].size >= lanes and count(wide) >= _MUCH_LARGER * times * count(narrow):
        columns = 1 - columns
    copies: list[Kernel] = []
    for side in (columns, 1 - columns):
        factor = kernel.factors[side]
        reuse = count(own[1 - side]) * (times if side == columns else 1)
        address, size = factor.payload.address, factor.dtype.itemsize
        contiguous = any(address.stride(a) == 1 and a.size > lanes // 2 for a in own[side])
        gap = step(address, kernel.inner[-1]) * size if kernel.inner else 0
        needed = _WORTH_COMPACTING if side == columns else _ALWAYS_WORTH_COMPACTING
        sparse = reuse >= needed and _sparse(gap, kernel.width)
        crowded = contiguous and (sparse or _crowded(gap, kernel.width, reuse, processor))
        if crowded or (side == columns and not contiguous and reuse >= _WORTH_TRANSPOSING):
            axis, line = own[side][-1], CACHE_LINE // size
            heavy = kernel.rows * kernel.width >= _HEAVY and axis.size % line == 0
            rows = _ROWS if heavy or axis.size % _ROWS == 0 else line
            width = processor.registers // 8 * lanes if side == columns else rows
            whole = axis.size - axis.size % width
            pays = reuse >= _WORTH_COMPACTING if side == columns else heavy
            if pays and 8 * width <= whole < axis.size:
                # Panels need a whole number of them. What is left over goes by itself.
                reader = dataclasses.replace(launch, kernel=kernel)
                ranges = range(whole, axis.size), range(whole)
                parts = (packed(restricted(reader, axis, r), processor, times) for r in ranges)
                return [*_launches(launch, copies), *itertools.chain(*parts)]
            if side != columns and whole < axis.size:
                width = 1  # rows do without panels: each is then read from end to end
            copy, kernel = _pack(kernel, side, axis, width, launch.device)
            copies.append(copy)
    if not copies:
        return [launch]
    return _launches(launch, [*copies, kernel])


def _launches(like: Launch, kernels: list[Kernel]) -> list[Launch]:
    return [dataclasses.replace(like, kernel=normalise(each)) for each in kernels]


def _crowded(gap: int, iterations: int, reuse: int, processor: Processor) -> bool:
    """Whether loads that are `gap` bytes apart miss the cache often enough for a copy to pay."""
    if not gap or gap % _FAR_APART:
        return False
    if gap * iterations >= CACHED_BYTES:  # they push each other out of the second level
        return reuse >= _WORTH_COMPACTING * processor.vector_bytes // CACHE_LINE
    return gap % (2 * _FAR_APART) == 0 and reuse >= _ALWAYS_WORTH_COMPACTING


def _sparse(gap: int, iterations: int) -> bool:
    """Whether a column of loads that are `gap` bytes apart is spread over too many pages."""
    return gap >= PAGE_PART and gap * iterations >= 2 * CACHED_BYTES


def _pack(kernel: Kernel, side: int, axis: Axis, width: int, device: str) -> tuple[Kernel, Kernel]:
    """A copy of one factor in panels of `width` along `axis`, and the kernel that reads it."""
    if 1 < width < axis.size and axis.size % width == 0:
        kernel, _, axis = split_axis(kernel, axis, width)
    factor = kernel.factors[side]
    slow = [other for other in kernel.outer if other in kernel.varies[factor] and other != axis]
    axes = [*slow, *kernel.inner, axis] if width > 1 else [*slow, axis, *kernel.inner]
    shape = tuple(each.size for each in axes)
    panels = Buffer(shape, factor.dtype, device, value=factor.payload.buffer.value)
    at = ravel([Index.of(each) for each in axes], shape)
    new = kernel.replacing({factor: load(panels, at)})
    reader = Kernel.of(kernel.outer, kernel.inner, [new[code] for code in kernel.stores])
    return Kernel.of(axes, (), [store(panels, at, factor)]), reader
