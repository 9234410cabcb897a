"""The memory plan: an offset for every buffer, in one arena for each device."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nbflow.compiler.buffers import Buffer
from nbflow.compiler.tasks import Task

ALIGNMENT = 256
"""Enough for any vector load, and for cuBLAS."""


class Arena(NamedTuple):
    """The memory of one plan on one device. Buffers whose lives do not overlap share space."""

    nbytes: int
    offsets: dict[Buffer, int]


def plan_memory(tasks: Sequence[Task], device: str, lasting: Iterable[Buffer], slack: int) -> Arena:
    """Place the buffers of `device`. Those in `lasting` are read after its last task.

    Feeds and constants keep their space from run to run. The space of a temporary is used again
    only once `slack` more bytes have been freed, so that nearby tasks can run at the same time.
    """
    own = [task for task in tasks if task.device == device]
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for time, task in enumerate(own):
        for buffer in task.reads + task.writes:
            if buffer.device == device:  # a transfer reads from another
                first.setdefault(buffer, time)
                last[buffer] = time
    for buffer in lasting:
        if buffer.device == device:
            first.setdefault(buffer, 0)
            last[buffer] = len(own)
    kept = [buffer for buffer in first if buffer.role in ("feed", "constant")]
    lives = {b: (first[b], last[b]) for b in first if b.role == "temporary"}
    # Lives that are apart stay apart when time runs backwards, which often leaves fewer holes.
    mirrored = {buffer: (-end, -start) for buffer, (start, end) in lives.items()}
    return min((_place(kept, each, slack) for each in (lives, mirrored)), key=lambda a: a.nbytes)


def _place(kept: list[Buffer], lives: dict[Buffer, tuple[int, int]], slack: int) -> Arena:
    born: defaultdict[int, list[Buffer]] = defaultdict(list)
    dying: defaultdict[int, list[Buffer]] = defaultdict(list)
    for buffer, (start, end) in lives.items():
        born[start].append(buffer)
        dying[end].append(buffer)
    space = _Space()
    offsets = {buffer: space.take(_padded(buffer)) for buffer in kept}
    resting: list[Buffer] = []
    for time in sorted({*born, *dying}):
        for buffer in born[time]:
            offsets[buffer] = space.take(_padded(buffer))
        resting += dying[time]
        if not slack or sum(map(_padded, resting[-256:])) > slack or len(resting) > 256:
            half = len(resting) // 2 if slack else len(resting)
            for buffer in resting[:half]:
                space.give_back(offsets[buffer], _padded(buffer))
            del resting[:half]
    return Arena(space.end, offsets)


def _padded(buffer: Buffer) -> int:
    return -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT


class _Space:
    """A best-fit allocator over offsets."""

    def __init__(self) -> None:
        self.end = 0
        self._holes: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        fitting = [(stop - start, start) for start, stop in self._holes if stop - start >= size]
        if fitting:
            room, start = min(fitting)
            at = bisect.bisect_left(self._holes, (start, 0))
            self._holes[at : at + 1] = [(start + size, start + room)] if room > size else []
            return start
        start = self._holes.pop()[0] if self._holes and self._holes[-1][1] == self.end else self.end
        self.end = start + size
        return start

    def give_back(self, start: int, size: int) -> None:
        if not size:
            return
        stop, at = start + size, bisect.bisect_left(self._holes, (start, 0))
        if at < len(self._holes) and self._holes[at][0] == stop:
            stop = self._holes.pop(at)[1]
        if at and self._holes[at - 1][1] == start:
            at -= 1
            start = self._holes.pop(at)[0]
        self._holes.insert(at, (start, stop))
