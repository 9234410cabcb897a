"""The routines that perform each kind of task."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbflow.backends.cuda.codegen import c_text
from nbflow.backends.cuda.codegen.c_text import (
    C_TYPES,
    THREADS,
    WARP,
    Routine,
    Template,
    Text,
    ceil_div,
)
from nbflow.backends.cuda.codegen.products import print_product
from nbflow.backends.cuda.codegen.rows import print_rows
from nbflow.backends.cuda.codegen.tiling import as_matrices
from nbflow.compiler.buffers import Buffer, Strided
from nbflow.compiler.kernels.kernel import Kernel
from nbflow.compiler.tasks import Commit, Copy, Launch, Scatter, Task
from nbflow.support.lru import recall

_SCATTERING_WARPS = 32
"""For each multiprocessor. More would spend their time looking through the same rows."""

_MOST_KEPT = 1024

_kept: dict[Hashable, Routine] = {}
"""Recent kernels, the least recently used first."""


class Call(NamedTuple):
    """A routine with its arguments. `None` stands for the handle of a conditional node."""

    routine: Routine
    arguments: list[Buffer | None]


@dataclass(eq=False)
class WrittenCall(Task):
    """A call of a function in one of the `.cuh` files."""

    routine: Routine
    inputs: list[Buffer]
    outputs: list[Buffer]
    operations: int = 0
    """Its work, if that is more than a pass over its inputs."""

    @property
    def work(self) -> int:
        return max(self.operations, super().work)

    @property
    def reads(self) -> list[Buffer]:
        return self.inputs

    @property
    def writes(self) -> list[Buffer]:
        return self.outputs


def written_call(
    template: Template,
    part_of: Task,
    function: str,
    sizes: Sequence[int | str],
    inputs: Sequence[Buffer | Strided],
    outputs: Sequence[Buffer | Strided],
    blocks: int,
    shared_bytes: int = 0,
    numbers: Sequence[int] = (),
    any_bound: bool = False,
) -> WrittenCall:
    """`function<sizes>(block, {numbers}?, inputs..., outputs...)` from a `.cuh` file, as a task.

    See `Text` for `any_bound`.
    """
    operands = [Strided.whole(x) if isinstance(x, Buffer) else x for x in (*inputs, *outputs)]
    parameters = {f"b{n}": f"{C_TYPES[x.buffer.dtype]}*" for n, x in enumerate(operands)}
    pointers = (f"b{n} + {x.offset}" for n, x in enumerate(operands))
    text, buffers = Text(any_bound), [x.buffer for x in operands]
    listed = ["{" + ", ".join(map(text.number, numbers)) + "}"] if numbers else []
    text.line(c_text.call(c_text.instance(function, *sizes), "block", *listed, *pointers) + ";")
    routine = text.routine(function, parameters, blocks, shared_bytes)._replace(template=template)
    return WrittenCall(
        part_of.device, part_of.nodes, routine, buffers[: len(inputs)], buffers[len(inputs) :]
    )


def calls_for(task: Task, multiprocessors: int) -> list[Call]:
    """Calls that perform a task, in any order or at the same time."""
    if isinstance(task, Launch):
        return [Call(_kernel(task.kernel, multiprocessors), [*task.kernel.buffers])]
    if isinstance(task, WrittenCall):
        return [Call(task.routine, [*task.inputs, *task.outputs])]
    if isinstance(task, Scatter):
        return [Call(_scatter(task, multiprocessors), [*task.reads])]
    assert isinstance(task, Copy)
    status = [task.status] if isinstance(task, Commit) else []
    kernels = task.kernels if isinstance(task, Commit) else []
    updates = [Call(_kernel(k, multiprocessors, True), [*k.buffers, *status]) for k in kernels]
    return updates + [
        Call(_copy(source.nbytes, bool(status)), [target, source, *status])
        for source, target in zip(task.sources, task.targets, strict=True)
        if source.nbytes
    ]


def choose_branch(predicate: Buffer) -> Call:
    """Tell a conditional node which of its bodies to run."""
    return _steer("*state", state=predicate)


def start_loop(counter: Buffer, count: int, stop: Strided | None) -> Call:
    if stop:
        return _steer(f"(*state = sizes[{stop.offset}]) > 0", state=counter, sizes=stop.buffer)
    return _steer(f"(*state = {count}) > 0", state=counter)


def continue_loop(counter: Buffer) -> Call:
    return _steer("--*state > 0", state=counter)


def _steer(condition: str, **buffers: Buffer) -> Call:
    text = Text()
    with text.when(["threadIdx.x == 0"]):
        text.line(c_text.call("cudaGraphSetConditional", "handle", condition) + ";")
    pointers = {name: f"{C_TYPES[buffer.dtype]}*" for name, buffer in buffers.items()}
    routine = text.routine("steer", {"handle": "uint64", **pointers}, 1)
    return Call(routine, [None, *buffers.values()])


def _kernel(kernel: Kernel, multiprocessors: int, abortable: bool = False) -> Routine:
    def printed() -> Routine:
        if matrices := as_matrices(kernel):
            return print_product(kernel, matrices, multiprocessors)
        return print_rows(kernel, multiprocessors, abortable)

    return recall(_kept, (kernel.key, multiprocessors, abortable), printed, _MOST_KEPT)


@functools.lru_cache(_MOST_KEPT)
def _copy(nbytes: int, abortable: bool) -> Routine:
    text = Text()
    with text.when(["*status == 0"] * abortable):
        text.line(c_text.call("copy_bytes", "block", "target", "source", nbytes) + ";")
    parameters = {"target": "uint8*", "source": "uint8*"} | (
        {"status": "int64*"} if abortable else {}
    )
    return text.routine("copy", parameters, ceil_div(nbytes, 16 * THREADS))


def _scatter(task: Scatter, multiprocessors: int) -> Routine:
    height, count = task.table.shape[0], task.rows.size
    width = task.table.size // height
    warps_across = ceil_div(width, WARP)
    affordable = _SCATTERING_WARPS * multiprocessors // warps_across
    owners = c_text.power_of_two(min(height, count, affordable))
    function = c_text.instance("scatter", height, width, count, owners, task.add)
    text, elements = Text(), f"{C_TYPES[task.table.dtype]}*"
    text.line(c_text.call(function, "block", "table", "rows", "updates") + ";")
    parameters = {"table": elements, "rows": "int64*", "updates": elements}
    return text.routine("scatter", parameters, ceil_div(owners * warps_across * WARP, THREADS))
