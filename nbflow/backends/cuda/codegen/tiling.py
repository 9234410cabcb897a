"""Seeing a product kernel as matrices, and choosing its tile. `product.cuh` uses the result.

Any group of axes can stand for the rows, the columns or k. So a convolution is a product whose
rows are positions in the image, and whose k runs over the window and the channels.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from nbflow.backends.cuda.codegen.c_text import THREADS, ceil_div, power_of_two
from nbflow.compiler.kernels.kernel import Kernel
from nbflow.compiler.kernels.loops import step
from nbflow.compiler.kernels.splitting import product_axes
from nbflow.ir.index import Axis, count
from nbflow.ir.scalar import Scalar

_SIZES = (16, 32, 64, 128)
_STAGE_BYTES = 16 * 1024

PACK = 4
"""Neighbouring elements that move as one."""

_MOST_RESULTS = 64 * 64
"""Of a tile. With more, blocks would be too few to fill the card evenly, and skip less padding."""

_ALONE = 1.1
"""A block that has a multiprocessor to itself takes so much longer: none works while it waits."""

_SHALLOW = 32
"""The smallest tile is twice as deep, so at such a k half of its threads would multiply zeros."""

# In cycles.
_LOAD_LATENCY = 700
_EXTRA_LAUNCH = 4000


class Factor(NamedTuple):
    """One side of a product, with the outer axes along which only it varies."""

    value: Scalar
    axes: list[Axis]
    along_k: bool
    """Whether neighbours in memory are neighbours in k."""
    stride: int
    """How far apart in memory those neighbours are."""
    width: int
    """How many of them can be loaded at once."""


class Matrices(NamedTuple):
    """For each position on `batch`, `a` gives the rows of the result and `b` its columns."""

    batch: list[Axis]
    a: Factor
    b: Factor
    k: int

    @property
    def itemsize(self) -> int:
        return self.a.value.dtype.itemsize


class Tile(NamedTuple):
    """A block computes `rows` by `columns` results, and takes k in steps of `depth`."""

    rows: int
    columns: int
    own: tuple[int, int]
    """The rows and columns of one thread."""
    depth: int = 0

    @property
    def slices(self) -> int:
        return THREADS * self.own[0] * self.own[1] // (self.rows * self.columns)

    @property
    def unrolled(self) -> int:
        """The multiply-adds in the loop of `product.cuh`, as it is unrolled."""
        return self.own[0] * self.own[1] * min(2 * self.own[0], self.depth // self.slices)

    def grid(self, matrices: Matrices) -> tuple[int, int, int]:
        """How many tiles there are along the batch, the rows and the columns."""
        batch, a, b, _ = matrices
        down, across = ceil_div(count(a.axes), self.rows), ceil_div(count(b.axes), self.columns)
        return count(batch), down, across

    def shared_bytes(self, itemsize: int) -> int:
        panels = (self.rows + self.columns + 12) * self.depth  # with their gaps
        sums = self.slices * self.rows * (self.columns + 4)
        return max(2 * panels, sums) * itemsize


def as_matrices(kernel: Kernel) -> Matrices | None:
    """The kernel's product, unless it has none, or one that is too thin to gain from tiles."""
    product = kernel.product
    if product is None or product.dtype.kind != "f" or kernel.width < 8:
        return None
    _, rows, columns = product_axes(kernel, *kernel.factors)
    if min(count(rows), count(columns)) < 8:
        return None
    batch = [axis for axis in kernel.outer if axis not in rows + columns]
    a, b = _factor(kernel, kernel.factors[0], rows), _factor(kernel, kernel.factors[1], columns)
    if kernel.outer[-1] in rows:  # neighbouring threads store neighbouring columns
        a, b = b, a
    return Matrices(batch, a, b, kernel.width)


def choose_tile(matrices: Matrices, multiprocessors: int) -> Tile:
    """The candidate with the lowest estimated cost, but for those that are far deeper than k."""
    needed = max(_SHALLOW, power_of_two(matrices.k))
    return min(
        _candidates(matrices.itemsize, power_of_two(matrices.k)),
        key=lambda tile: (tile.depth > needed, _cycles(matrices, tile, multiprocessors)),
    )


def product_parts(matrices: Matrices, multiprocessors: int) -> int:
    """Into how many stretches to split k, when there are too few results to fill the card."""

    def cycles(parts: int) -> float:
        split = matrices._replace(batch=[Axis(-1, parts), *matrices.batch], k=matrices.k // parts)
        results = count(split.batch + split.a.axes + split.b.axes)
        joining = _EXTRA_LAUNCH + results / multiprocessors / 4 if parts > 1 else 0
        return _cycles(split, choose_tile(split, multiprocessors), multiprocessors) + joining

    return min((2**n for n in range(10) if n == 0 or matrices.k >> n >= 128), key=cycles)


def _factor(kernel: Kernel, value: Scalar, axes: list[Axis]) -> Factor:
    if value.op != "load":
        return Factor(value, axes, False, 0, 1)
    address = value.payload.address
    nearest = min(axes, key=lambda axis: step(address, axis))
    along_k = step(address, kernel.inner[-1]) <= step(address, nearest)
    if not along_k:
        axes = [*(axis for axis in axes if axis != nearest), nearest]
    axis = kernel.inner[-1] if along_k else nearest
    jumps = [address.offset, axis.size, *(n for term, n in address.terms.items() if term != axis)]
    packed = address.stride(axis) == 1 and not value.args and not any(n % PACK for n in jumps)
    return Factor(value, axes, along_k, step(address, axis), PACK if packed else 1)


@functools.cache
def _candidates(itemsize: int, k: int) -> list[Tile]:
    tiles = []
    for rows, columns in itertools.product(_SIZES, _SIZES):
        if rows * columns <= _MOST_RESULTS and max(rows, columns) <= 4 * min(rows, columns):
            own_rows = 8 if rows * columns == _MOST_RESULTS and itemsize == 4 else 4
            tile = Tile(rows, columns, (own_rows, 4))
            deepest = power_of_two(_STAGE_BYTES // itemsize // (rows + columns) + 1) // 2
            tiles.append(tile._replace(depth=max(4 * tile.slices, min(deepest, k))))
    return [tile for tile in tiles if tile.shared_bytes(itemsize) <= 48 * 1024]


def _cycles(matrices: Matrices, tile: Tile, multiprocessors: int) -> float:
    """Roughly, how long the busiest multiprocessor takes."""
    batch, down, across = tile.grid(matrices)
    blocks = ceil_div(batch * down * across, multiprocessors)
    multiply_adds_a_cycle = 90 if tile.own[0] == 8 else 75
    arithmetic = tile.rows * tile.columns * tile.depth / multiply_adds_a_cycle
    loads = sum(
        size * tile.depth / (24 if factor.width > 1 else 12)
        for size, factor in ((tile.rows, matrices.a), (tile.columns, matrices.b))
    )
    one_step = max(_LOAD_LATENCY + loads, max(blocks, _ALONE) * (arithmetic + loads))
    finishing = 200 + tile.rows * tile.columns / 4
    return ceil_div(matrices.k, tile.depth) * one_step + blocks * finishing
