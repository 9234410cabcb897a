"""The routines that perform each kind of task."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NamedTuple

from nbflow.backends.cuda.codegen import c_text
from nbflow.backends.cuda.codegen.c_text import C_TYPES, THREADS, WARP, Routine, Text, ceil_div
from nbflow.backends.cuda.codegen.products import print_product
from nbflow.backends.cuda.codegen.rows import choose_lanes, print_rows
from nbflow.backends.cuda.codegen.tiling import as_matrices, choose_tile
from nbflow.compiler.buffers import Buffer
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


def calls_for(task: Task, multiprocessors: int) -> list[Call]:
    """Calls that perform a task, in any order or at the same time."""
    if isinstance(task, Launch):
        return [Call(_kernel(task.kernel, multiprocessors), [*task.kernel.buffers])]
    if isinstance(task, Scatter):
        return [Call(_scatter(task, multiprocessors), [*task.reads])]
    assert isinstance(task, Copy)
    status = [task.status] if isinstance(task, Commit) else []
    return [
        Call(_copy(source.nbytes, bool(status)), [target, source, *status])
        for source, target in zip(task.sources, task.targets, strict=True)
        if source.nbytes
    ]


def choose_branch(predicate: Buffer) -> Call:
    """Tell a conditional node which of its bodies to run."""
    return _steer("*state", "bool*", predicate)


def start_loop(counter: Buffer, count: int) -> Call:
    return _steer(f"(*state = {count}) > 0", "int64*", counter)


def continue_loop(counter: Buffer) -> Call:
    return _steer("--*state > 0", "int64*", counter)


def _steer(condition: str, kind: str, state: Buffer) -> Call:
    text = Text()
    with text.when(["threadIdx.x == 0"]):
        text.line(c_text.call("cudaGraphSetConditional", "handle", condition) + ";")
    return Call(text.routine("steer", {"handle": "uint64", "state": kind}, 1), [None, state])


def _kernel(kernel: Kernel, multiprocessors: int) -> Routine:
    key = kernel.key, multiprocessors
    return recall(_kept, key, lambda: _print(kernel, multiprocessors), _MOST_KEPT)


def _print(kernel: Kernel, multiprocessors: int) -> Routine:
    if matrices := as_matrices(kernel):
        return print_product(kernel, matrices, choose_tile(matrices, multiprocessors))
    return print_rows(kernel, choose_lanes(kernel, multiprocessors))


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
