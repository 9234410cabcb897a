"""Putting a kernel's loops in their simplest form, in the order in which its memory is laid out."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from nbflow.compiler.kernels.kernel import Kernel, index_of
from nbflow.ir.index import ZERO, Axis, Index, unravel

LARGE = 1 << 18
"""Elements from which a pass over a buffer takes longer than starting a kernel."""


def normalise(kernel: Kernel) -> Kernel:
    """The same kernel with divisions split away, its axes sorted and merged, and renumbered."""
    loops = _Loops(kernel)
    while loops.split_one():
        pass
    widest_store = max(kernel.stores, key=lambda code: len(kernel.varies[code]))
    loops.sort(loops.outer, widest_store.payload.address)
    looped = [code for code in kernel.loads if not kernel.varies[code].isdisjoint(kernel.inner)]
    if looped:
        loops.sort(loops.inner, max(looped, key=lambda code: code.payload.buffer.size).payload[1])
    loops.merge(loops.outer)
    loops.merge(loops.inner)
    axes = [Axis(number, axis.size) for number, axis in enumerate(loops.outer + loops.inner)]
    loops.replace(dict(zip(loops.outer + loops.inner, map(Index.of, axes), strict=True)))
    moved = kernel.with_indices(loops.indices.__getitem__)
    code = tuple(moved.values())
    return Kernel(tuple(axes[: len(loops.outer)]), tuple(axes[len(loops.outer) :]), code)


def split_axis(kernel: Kernel, axis: Axis, size: int) -> tuple[Kernel, Axis, Axis]:
    """The kernel with `axis` as two, of which the faster has the given size; and those two."""
    number = max(other.number for other in kernel.outer + kernel.inner) + 1
    slow, fast = Axis(number, axis.size // size), Axis(number + 1, size)
    moved = kernel.reindexed({axis: Index.of(slow) * size + Index.of(fast)})

    def replaced(axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(new for old in axes for new in ((slow, fast) if old == axis else (old,)))

    return Kernel(replaced(kernel.outer), replaced(kernel.inner), tuple(moved.values())), slow, fast


def position_at(
    stored: Index, axes: Sequence[Axis], address: Index, *, exactly: bool = False
) -> dict[Axis, Index] | None:
    """The position on `axes` at which `stored` equals `address`, if `stored` is dense in them.

    With `exactly`, `address` has to be dense too, so that it reaches each position once.
    """
    if not _is_dense(stored) or {*stored.terms} != {*axes} or (exactly and not _is_dense(address)):
        return None
    slow_first = sorted(axes, key=lambda axis: -stored.terms[axis])
    return dict(zip(slow_first, unravel(address, [a.size for a in slow_first]), strict=True))


def _is_dense(address: Index) -> bool:
    reached = 1
    for term, stride in sorted(address.terms.items(), key=lambda item: item[1]):
        if not isinstance(term, Axis) or stride != reached:
            return False
        reached *= term.size
    return address.offset == 0


def step(index: Index, axis: Axis) -> int:
    """How far a step along `axis` moves. Where steps are uneven, the first one that moves."""
    stride = index.stride(axis)
    if stride is not None:
        return abs(stride)
    start = dict.fromkeys(index.axes(), ZERO)
    ends = (index.substitute(start | {axis: ZERO + n}) for n in range(1, min(axis.size, 16)))
    return next(filter(None, (abs(end.offset - index.substitute(start).offset) for end in ends)), 0)


class _Loops:
    """New axes for a kernel, and each of its old indices expressed in them."""

    def __init__(self, kernel: Kernel) -> None:
        self.outer, self.inner = list(kernel.outer), list(kernel.inner)
        self.indices = {index: index for index in filter(None, map(index_of, kernel.code))}
        numbers = (axis.number for axis in self.outer + self.inner)
        self._numbers = itertools.count(max(numbers, default=0) + 1)

    def replace(self, new: Mapping[Axis, Index]) -> None:
        self.indices = {old: index.substitute(new) for old, index in self.indices.items()}

    def split_one(self) -> bool:
        """Remove a division such as `i // 7` by writing i as `7 * slow + fast`."""
        for dividend, divisor in (q for index in self.indices.values() for q in index.quotients()):
            for axis, times in dividend.terms.items():
                size = divisor // times
                exact = isinstance(axis, Axis) and divisor % times == 0 and axis.size % size == 0
                if isinstance(axis, Axis) and exact and 1 < size < axis.size:
                    slow, fast = self._new(axis.size // size), self._new(size)
                    axes = self.outer if axis in self.outer else self.inner
                    axes[axes.index(axis) : axes.index(axis) + 1] = slow, fast
                    self.replace({axis: Index.of(slow) * size + Index.of(fast)})
                    return True
        return False

    def sort(self, axes: list[Axis], guide: Index) -> None:
        if len(axes) > 1:
            moved = self.indices[guide]
            axes.sort(key=lambda axis: -step(moved, axis))

    def merge(self, axes: list[Axis]) -> None:
        """Join neighbours through which every index runs as through one axis."""
        for at in reversed(range(len(axes) - 1)):
            slow, fast = axes[at : at + 2]
            strides = ((index.stride(slow), index.stride(fast)) for index in self.indices.values())
            if all(near is not None and far == near * fast.size for far, near in strides):
                axes[at : at + 2] = [self._new(slow.size * fast.size)]
                self.replace({slow: ZERO, fast: Index.of(axes[at])})

    def _new(self, size: int) -> Axis:
        return Axis(next(self._numbers), size)
