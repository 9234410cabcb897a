"""What the compiler asks of a GPU: which work goes to a library, and how kernels are split."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from nbflow.backends.cuda.codegen.rows import reduction_parts
from nbflow.backends.cuda.codegen.tiling import Factor, as_matrices, product_parts
from nbflow.backends.cuda.libraries import attention, convolution, flash, segments, solver
from nbflow.backends.cuda.libraries.function import CudaFunction, Handles, Hardware
from nbflow.backends.cuda.libraries.products import by_cublas
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.kernels.kernel import Kernel
from nbflow.compiler.kernels.loops import normalise
from nbflow.compiler.kernels.splitting import packed, split_reduction, split_rows
from nbflow.compiler.target import Target
from nbflow.compiler.tasks import Launch, LibraryCall, Repeat, Task
from nbflow.ir.graph import Node, Value
from nbflow.ir.index import count
from nbflow.ir.types import INT64

CLAIMS = (
    convolution.by_cudnn,
    attention.by_cudnn,
    flash.by_flash,
    segments.by_sorting,
    solver.by_cusolver,
)
"""Each gives the outputs of a node by a library function, or `None`."""

_MOST_UNROLLED = 4096
"""Tasks in all the iterations of a loop. Written out, it runs faster but takes longer to load."""

_LONGEST_KERNEL = 3 * 10**12
"""Work. It is more than half a segment, so an interrupt can come between two such kernels."""

_WORTH_PACKING = 256
"""How often each element of a factor has to be used for a copy in a better order to pay."""


@dataclass(eq=False)
class Loop(Repeat):
    """A `Repeat` that stays a loop in the graph. Any other is unrolled."""

    counter: Buffer

    @property
    def writes(self) -> list[Buffer]:
        return [self.counter, *super().writes]


class CudaTarget(Target):
    slack = 8 << 20
    spare_bytes = 256 << 20
    longest_segment = 5 * 10**12

    def __init__(
        self,
        multiprocessors: int,
        precision: str,
        handles: Handles | None = None,
        capability: tuple[int, int] = (9, 0),
    ) -> None:
        self._hardware = Hardware(multiprocessors, capability, precision, handles)

    def implements(self, node: Node) -> Sequence[Value] | None:
        claimed = (claim(node, self._hardware) for claim in CLAIMS)
        return next(filter(None, claimed), None) or super().implements(node)

    def split_product(self, launch: Launch) -> Sequence[Task]:
        thin = as_matrices(launch.kernel) is None
        return [launch] if thin else by_cublas(launch, self._hardware) or [launch]

    def in_commit(self, launch: Launch) -> Sequence[Launch]:
        return [launch]

    def refine(self, task: Task) -> Sequence[Task]:
        if isinstance(task, Repeat) and not _unrolls(task):
            return [Loop(**vars(task), counter=Buffer((), INT64, task.device))]
        if isinstance(task, LibraryCall) and isinstance(task.function, CudaFunction):
            return task.function.tasks(task, self._hardware.handles)
        if not isinstance(task, Launch):
            return [task]
        return [part for each in self._filling(task) for part in split_rows(each, _LONGEST_KERNEL)]

    def _filling(self, launch: Launch) -> list[Launch]:
        """Launches that have enough threads to fill the card, and read memory in order."""
        matrices, multiprocessors = as_matrices(launch.kernel), self._hardware.multiprocessors
        if matrices is None:
            return split_reduction(launch, reduction_parts(launch.kernel, multiprocessors))
        parts = product_parts(matrices, multiprocessors)
        for factor, other in ((matrices.a, matrices.b), (matrices.b, matrices.a)):
            if factor.stride > 1 and count(other.axes) >= _WORTH_PACKING:
                pack, main = _packed(launch, factor)
                return [pack, *split_reduction(main, parts)]
        return split_reduction(launch, parts)


def _unrolls(loop: Repeat) -> bool:
    nested = any(task.bodies for task in loop.body)
    return not nested and loop.count * len(loop.body) <= _MOST_UNROLLED


def _packed(launch: Launch, factor: Factor) -> list[Launch]:
    """A product, after a copy of one factor into the order in which its tiles read it."""
    kernel, value = launch.kernel, factor.value
    shared = [axis for axis in kernel.outer if axis in kernel.varies[value] - set(factor.axes)]
    copy, loaded = packed(launch, value, [*shared, *factor.axes, *kernel.inner])
    new = kernel.replacing({value: loaded})
    reader = Kernel.of(kernel.outer, kernel.inner, [new[code] for code in kernel.stores])
    return [copy, dataclasses.replace(launch, kernel=normalise(reader))]
