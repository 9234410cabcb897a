"""Which tasks have to wait for which.

The memory plan lets buffers share space, so this goes by addresses and not by buffers.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping, Sequence

from nbflow.compiler.buffers import Buffer
from nbflow.compiler.tasks import Commit, Task


def dependencies(tasks: Sequence[Task], addresses: Mapping[Buffer, int]) -> list[set[int]]:
    """For each task, the earlier ones that write what it touches, or read what it writes."""
    edges = sorted(
        {
            addresses[buffer] + end
            for task in tasks
            for buffer in task.reads + task.writes
            for end in (0, buffer.nbytes)
        }
    )

    def stretches(buffers: Iterable[Buffer]) -> set[int]:
        bounds = ((addresses[b], addresses[b] + b.nbytes) for b in buffers)
        return {n for both in bounds for n in range(*(bisect.bisect_left(edges, x) for x in both))}

    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = {}
    checkers: list[int] = []
    found = []
    for number, task in enumerate(tasks):
        read, written = stretches(task.reads), stretches(task.writes)
        before = {writer[stretch] for stretch in read | written if stretch in writer}
        before.update(*(readers.pop(stretch, ()) for stretch in written))
        # Checks may report in any order, but all of them before the commit looks at the status.
        found.append(before.union(checkers) if isinstance(task, Commit) else before)
        if task.checks:
            checkers.append(number)
        for stretch in read - written:
            readers.setdefault(stretch, []).append(number)
        writer.update(dict.fromkeys(written, number))
    return found


def direct(before: Sequence[set[int]]) -> list[list[int]]:
    """The dependencies without those that follow from others. All point to lower numbers."""
    ancestors: list[int] = []  # as sets of bits
    kept = []
    for earlier in before:
        reached, needed = 0, []
        for number in sorted(earlier, reverse=True):
            if not reached >> number & 1:
                needed.append(number)
                reached |= ancestors[number] | 1 << number
        ancestors.append(reached)
        kept.append(needed)
    return kept
