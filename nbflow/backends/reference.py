"""The `reference` back end: the graph as it was written, node by node in NumPy.

Nothing is optimised, so it can catch mistakes in the passes as well as in generated code.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence

from nbflow.backends.host_memory import HostMemory
from nbflow.backends.protocol import Segment
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.target import Target
from nbflow.compiler.tasks import Copy, Task, Transfer
from nbflow.ir.types import Array


class _Interpreted(Target):
    compiled = False


class ReferenceBackend(HostMemory):
    """Every node is a `HostCall`, which the runtime performs. That leaves only copies to do."""

    target: Target = _Interpreted()

    def runs(self, task: Task) -> bool:
        return isinstance(task, Copy) and not isinstance(task, Transfer)

    def source(self, task: Task) -> None:
        """No code is generated."""

    def load(self, tasks: Sequence[Task], arrays: Mapping[Buffer, Array]) -> Segment:
        targets = [arrays[buffer] for task in tasks for buffer in task.writes]
        sources = [arrays[buffer] for task in tasks for buffer in task.reads]
        assign: Callable[..., None] = operator.setitem
        # `map` loops in C, where an interrupt cannot land between two variables of a commit.
        return lambda: list(map(assign, targets, itertools.repeat(...), sources))
