"""Reshaping kernels for a CPU's caches, before their memory is planned."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nbflow.backends.cpu.packing import packed
from nbflow.backends.cpu.processor import Processor
from nbflow.backends.cpu.tiling import CACHED_BYTES, lanes_for
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.kernels.kernel import Kernel
from nbflow.compiler.kernels.splitting import restricted, split_epilogue, split_reduction
from nbflow.compiler.target import Target
from nbflow.compiler.tasks import Launch, Repeat, Task
from nbflow.ir.scalar import Scalar

_LONGEST_REDUCTION = 2048
"""Operands of a longer one would leave the second-level cache, and its sum would round badly."""

_MOST_PARTS = 2048

_FEW_CORES, _FEW_ROWS = 4, 256
"""A batch is summed in up to so many stretches of so many rows, even if it fits one cache."""

_SHORT = 16
"""A shorter axis, such as a filter's taps, would leave vectors half empty."""

_LONGEST_SUM, _MOST_PARTIALS = 1 << 13, 1 << 22
"""A longer stretch loses digits. It is split whatever its operands, into up to so many results."""


class CpuTarget(Target):
    in_place_from = 40_000
    borrows_from = 64 << 10

    def __init__(self, processor: Processor) -> None:
        self._processor = processor

    def split_product(self, launch: Launch) -> Sequence[Task]:
        """A large variable is better updated in one sweep, and in place, than tile by tile."""
        kernel = launch.kernel
        if kernel.product is None or kernel.rows < self.in_place_from:
            return [launch]
        factors = {code.payload.buffer for code in kernel.factors if code.op == "load"}
        if not any(
            b.role == "variable" and b.size == kernel.rows for b in set(launch.reads) - factors
        ):
            return [launch]
        short_first = sorted(kernel.outer, key=lambda axis: axis.size >= _SHORT)
        return split_epilogue(launch, short_first)

    def in_commit(self, launch: Launch) -> Sequence[Launch]:
        """Tiles overlap at a ragged end, and would update it twice. So it goes by itself."""
        axis, lanes = launch.kernel.outer[-1], lanes_for(launch.kernel, self._processor)
        whole = axis.size - axis.size % lanes
        if whole == axis.size or not launch.kernel.in_place:
            return [launch]
        parts = (range(whole), range(whole, axis.size)) if whole >= lanes * lanes else ()
        return [restricted(launch, axis, part) for part in parts]

    def refine(self, task: Task) -> Sequence[Task]:
        if isinstance(task, Repeat):
            changing = set(task.writes)
            task.body = [
                new for old in task.body for new in self._in_loop(old, task.count, changing)
            ]
        if not isinstance(task, Launch):
            return [task]
        parts = _parts_in_cache(task.kernel)
        if parts and self._processor.vector_bytes >= 64:  # its wider tiles need no copy then
            return _split(task, parts)
        launches = packed(task, self._processor)
        if len(launches) > 1 and min(map(_nbytes, task.kernel.factors)) <= CACHED_BYTES:
            parts = 0  # the panels of the other factor stream past it
        return [_along_lines(part) for launch in launches for part in _split(launch, parts)]

    def _in_loop(self, task: Task, times: int, changing: set[Buffer]) -> Sequence[Task]:
        """With a copy of its weights, which is hoisted out of the loop."""
        if not isinstance(task, Launch) or task.kernel.product is None:
            return [task]
        parts = packed(task, self._processor, times)
        copies = (part for part in parts if part.kernel.product is None)
        return parts if all(changing.isdisjoint(copy.reads) for copy in copies) else [task]


def _nbytes(factor: Scalar) -> int:
    return factor.payload.buffer.nbytes


def _along_lines(launch: Launch) -> Launch:
    """A product whose innermost loop follows the one factor that is contiguous along a summed axis.

    The other gives whole vectors in any order, as the weights after a convolution's `flatten` do.
    """
    kernel = launch.kernel
    addresses = [code.payload.address for code in kernel.factors if code.op == "load"]
    along = [axis for axis in kernel.inner for at in addresses if at.stride(axis) == 1]
    across = any(at.stride(axis) == 1 for axis in kernel.outer for at in addresses)
    if len(along) != 1 or along[0].size < _SHORT or not across or kernel.padding:
        return launch
    inner = sorted(kernel.inner, key=lambda axis: axis in along)
    return replace(launch, kernel=Kernel(kernel.outer, tuple(inner), kernel.code))


def _split(launch: Launch, least: int = 1) -> list[Launch]:
    *stretches, last = split_reduction(launch, max(least, _parts(launch.kernel)))
    return stretches + (
        _split(last) if stretches and last.kernel.width > _LONGEST_REDUCTION else [last]
    )


def _parts_in_cache(kernel: Kernel) -> int:
    """For a dense layer's weight gradient, so many stretches that each stays in the cache.

    Both of its factors are read a row at a time, and a core then sums the rows that it has just
    computed. It is 0 for any other kernel, or if the partial results would not be small beside the
    factors.
    """
    product = kernel.product
    if product is None or any(x.op != "load" for x in kernel.factors):
        return 0
    factors = [factor.payload for factor in kernel.factors]
    by_row = all(any(x.address.stride(axis) == 1 for axis in kernel.outer) for x in factors)
    largest = max((x.buffer for x in factors), key=lambda buffer: buffer.size)
    parts = max(-(-largest.nbytes // CACHED_BYTES), min(_FEW_CORES, kernel.width // _FEW_ROWS))
    small = max(parts, 3) <= largest.size // kernel.rows // 2
    return parts if by_row and small and len(kernel.outer) == 2 else 0


def _parts(kernel: Kernel) -> int:
    """Into how many stretches to split a reduction. It depends on sizes alone, not on threads."""
    if kernel.width <= _LONGEST_REDUCTION:
        return 1
    # The partial results must stay small beside the operands, unless a sum is very long.
    largest = max(code.payload.buffer.size for code in kernel.loads or kernel.stores)
    usual = min(kernel.width // (_LONGEST_REDUCTION // 2), largest // kernel.rows // 4, _MOST_PARTS)
    if kernel.product is not None:  # it reads each operand many times, so the cache counts for more
        usual = max(usual, min(-(-kernel.width // _LONGEST_REDUCTION), largest // kernel.rows // 2))
    return max(usual, min(kernel.width // _LONGEST_SUM, _MOST_PARTIALS // kernel.rows))
