"""Reshaping kernels for a CPU's caches, before their memory is planned."""

from __future__ import annotations

from collections.abc import Sequence

from nbflow.backends.cpu.packing import packed
from nbflow.backends.cpu.processor import Processor
from nbflow.compiler.kernels.kernel import Kernel
from nbflow.compiler.kernels.splitting import split_reduction
from nbflow.compiler.target import Target
from nbflow.compiler.tasks import Launch, Task

_LONGEST_REDUCTION = 2048
"""Operands of a longer one would leave the second-level cache, and its sum would round badly."""


class CpuTarget(Target):
    def __init__(self, processor: Processor) -> None:
        self._processor = processor

    def refine(self, task: Task) -> Sequence[Task]:
        if not isinstance(task, Launch):
            return [task]
        *packs, launch = packed(task, self._processor)
        return [*packs, *split_reduction(launch, _parts(launch.kernel))]


def _parts(kernel: Kernel) -> int:
    """Into how many stretches to split a reduction. It depends on sizes alone, not on threads."""
    if kernel.width <= _LONGEST_REDUCTION:
        return 1
    # The partial results must stay small beside the operands.
    affordable = (
        max(code.payload.buffer.size for code in kernel.loads or kernel.stores) // kernel.rows
    )
    return min(kernel.width // (_LONGEST_REDUCTION // 2), affordable // 4, _LONGEST_REDUCTION)
