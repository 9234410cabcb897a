"""Putting what one iteration of a scan gives into its row of a stack."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable

from nbflow.compiler.buffers import Buffer
from nbflow.compiler.kernels.kernel import Kernel, load, store
from nbflow.compiler.tasks import Launch, Scatter, Task
from nbflow.ir.index import ZERO


def with_stacking(
    body: list[Task], scatters: Iterable[Scatter], carried: Container[Buffer]
) -> list[Task]:
    """`body`, and then `scatters` of one row each. `carried` are the results that are also read.

    A row that one kernel computes is not copied: that kernel stores it in the stack.
    """
    by_writer: dict[Task, list[Scatter]] = {task: [] for task in body}
    left: list[Task] = []
    for scatter in scatters:
        writers = [task for task in body if scatter.updates in task.writes]
        direct = len(writers) == 1 and isinstance(writers[0], Launch)
        (by_writer[writers[0]] if direct else left).append(scatter)
    read = {buffer for task in body for buffer in task.reads}

    def storing(task: Task, own: list[Scatter]) -> Task:
        if not (own and isinstance(task, Launch)):
            return task
        stores = []
        for code in task.kernel.stores:
            row, address = code.payload
            stacks = [each for each in own if each.updates is row]
            stores += [code] * (not stacks or row in read or row in carried)
            for each in stacks:
                start = load(each.rows, ZERO) * row.size
                stores.append(store(each.table, address, code.args[0], start))
        kernel = Kernel.of(task.kernel.outer, task.kernel.inner, stores)
        return dataclasses.replace(task, kernel=kernel)

    return [*map(storing, body, by_writer.values()), *left]
