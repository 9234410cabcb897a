"""The machine code of a kernel or a scatter: printed, compiled on several cores, and kept."""

from __future__ import annotations

import contextlib
import hashlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from nbflow.backends.cpu.jit import object_code
from nbflow.backends.cpu.llvm_text import FunctionText
from nbflow.backends.cpu.primitives import calls_library
from nbflow.backends.cpu.printer import print_kernel
from nbflow.backends.cpu.processor import Processor
from nbflow.backends.cpu.scatter import print_scatter
from nbflow.backends.cpu.tiling import choose_tiling, cost
from nbflow.compiler.tasks import Commit, Launch, Scatter, Task, walk
from nbflow.ir.types import DType
from nbflow.support.lru import recall

ROW_SLOTS = 40
"""The fixed cost of a row of the engine's table, or of a row that a scatter writes."""

_LIBRARY_SLOTS = 100
"""What one call of the C library takes, such as `pow` of one element."""

_MOST_KEPT = 1024

_MOST_HELPERS = 3
"""Printing holds the interpreter's lock for about a quarter of the time, so more would wait."""


class Compiled(NamedTuple):
    """An object file with the function `name`, which costs `slots` over all its `tiles`."""

    name: str
    code: bytes
    tiles: int
    slots: float


_kept: dict[Hashable, Compiled] = {}
"""Recent functions, the least recently used first."""


def printed(task: Launch | Scatter, processor: Processor) -> tuple[FunctionText, int, float]:
    """The function of a task, its number of tiles, and its estimated cost."""
    if isinstance(task, Scatter):
        return print_scatter(*_form(task)), 1, task.rows.size * ROW_SLOTS + task.updates.size
    kernel = task.kernel
    tiling = choose_tiling(kernel, processor)
    calls = sum(
        sum(map(calls_library, once)) + kernel.width * sum(map(calls_library, loop))
        for once, loop in kernel.phases
    )
    slots = cost(kernel, tiling) + _LIBRARY_SLOTS * calls * kernel.rows
    return print_kernel(kernel, tiling), tiling.steps(kernel.outer), slots


def compiled(task: Launch | Scatter, processor: Processor) -> Compiled:
    def build() -> Compiled:
        text, tiles, slots = printed(task, processor)
        name = "kernel_" + hashlib.sha256(text.module("").encode()).hexdigest()[:24]
        return Compiled(name, object_code(text.module(name), processor), tiles, slots)

    return recall(_kept, _key(task, processor), build, _MOST_KEPT)


@contextlib.contextmanager
def compiling_ahead(tasks: Sequence[Task], processor: Processor, helpers: int) -> Iterator[None]:
    """While the caller compiles `tasks` from the first on, other threads do from the last back.

    They only fill the cache. If one fails, the caller meets the same error when it gets there.
    """
    parts = (p for t in walk(tasks) for p in (t.launches if isinstance(t, Commit) else [t]))
    by_key = {_key(p, processor): p for p in parts if isinstance(p, Launch | Scatter)}
    waiting = [task for key, task in by_key.items() if key not in _kept]

    def work() -> None:
        with contextlib.suppress(Exception):
            while waiting:
                compiled(waiting.pop(), processor)

    started = []
    try:
        with contextlib.suppress(RuntimeError):  # the process may start no more threads
            for _ in range(min(helpers, _MOST_HELPERS, len(waiting) - 1)):
                thread = threading.Thread(target=work, name="nbflow-compile")
                thread.start()
                started.append(thread)
        yield
    finally:
        waiting.clear()
        for thread in started:
            thread.join()


def _key(task: Launch | Scatter, processor: Processor) -> Hashable:
    return task.kernel.key if isinstance(task, Launch) else _form(task), processor


def _form(task: Scatter) -> tuple[DType, int, int, int, bool]:
    """All that a scatter's code depends on."""
    height = task.table.shape[0]
    return task.table.dtype, height, task.table.size // height, task.rows.size, task.add
