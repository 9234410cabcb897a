"""Choosing the order of tasks, so that little is in memory at once.

Tasks come in depth-first order, which computes a value shortly before it is needed. On top of that,
a task that frees at least as much as it allocates runs as soon as it can. This is what lets the
gradient of a layer's weights release that layer's activations during the backward pass. The
remaining readers of a large buffer each count as freeing their share of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from nbflow.compiler.buffers import Buffer
from nbflow.compiler.kernels.loops import LARGE
from nbflow.compiler.tasks import Task


def order(tasks: Sequence[Task], results: Iterable[Buffer]) -> list[Task]:
    """`tasks`, which can run as they are, in a better order."""
    reads = {task: list(dict.fromkeys(task.reads)) for task in tasks}
    readers: defaultdict[Buffer, dict[Task, None]] = defaultdict(dict)
    followers: defaultdict[Task, list[Task]] = defaultdict(list)
    blockers: dict[Task, int] = {}
    writer: dict[Buffer, Task] = {}
    for task in tasks:
        earlier = dict.fromkeys(writer[b] for b in reads[task] + task.writes if b in writer)
        blockers[task] = len(earlier)
        for other in earlier:
            followers[other].append(task)
        for buffer in reads[task]:
            readers[buffer][task] = None
        writer.update(dict.fromkeys(task.writes, task))
    freeable = writer.keys() - set(results)

    def pays_off(task: Task) -> bool:
        counted = (b for b in reads[task] if len(readers[b]) == 1 or b.size >= LARGE)
        freed = sum(b.nbytes / len(readers[b]) for b in counted if b in freeable)
        return freed >= sum(buffer.nbytes for buffer in task.writes)

    done: dict[Task, None] = {}
    for next_in_line in tasks:
        candidates = [next_in_line]
        while candidates:
            task = candidates.pop()
            if task in done or blockers[task] or not (task is next_in_line or pays_off(task)):
                continue
            done[task] = None
            for follower in followers[task]:
                blockers[follower] -= 1
            candidates += followers[task]
            for buffer in reads[task]:
                del readers[buffer][task]
                if len(readers[buffer]) == 1 or buffer.size >= LARGE:
                    candidates += readers[buffer]
    return list(done)
