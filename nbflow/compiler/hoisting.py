"""Moving work that is the same at every iteration of a loop in front of that loop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from nbflow.compiler.tasks import Launch, Repeat, Task


def hoist(tasks: Iterable[Task]) -> list[Task]:
    """`tasks`, each `Repeat` after the kernels of its body that read nothing that changes in it."""
    result: list[Task] = []
    for task in tasks:
        if isinstance(task, Repeat):
            writers = Counter(task.writes)
            remaining = []
            for part in task.body:
                fixed = not any(writers[buffer] for buffer in part.reads)
                if task.stop and part.checks:  # the body may not run at all
                    fixed = False
                if isinstance(part, Launch) and fixed and all(writers[b] == 1 for b in part.writes):
                    result.append(part)
                    writers.subtract(part.writes)
                else:
                    remaining.append(part)
            task.body = remaining
        result.append(task)
    return result
