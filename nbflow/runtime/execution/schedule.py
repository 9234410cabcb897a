"""The scheduling policy: which piece of which step runs next. It has no threads and no clock.

A job is a step, cut into pieces that each belong to one device.

- Jobs that share a device run one after the other, in the order in which they came, so each sees
  the updates of those before it. Jobs on different devices run side by side.
- A piece is ready once the pieces that it follows have finished.
- A ready piece for a GPU starts at once; the priority of its stream does the rest.
- CPU devices share a budget of threads. When more of them are ready than it allows, the most
  urgent goes first, and among equals the oldest.

Memory plays no part. A job has all of its memory before it gets here, so the oldest job can always
finish, and running ahead costs nothing.
"""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple


class Piece(NamedTuple):
    """A part of a step that one device does in one go."""

    device: str
    after: tuple[int, ...]
    """The positions of earlier pieces. The last piece of a job follows all others."""
    action: Callable[[Any], Any]
    quick: bool = False
    """Whether it takes less time than waking another thread."""


class Progress:
    """How far one job has come."""

    def __init__(self, job: Any, serial: int, pieces: Sequence[Piece]) -> None:
        self.job, self.serial, self.pieces = job, serial, pieces
        self.devices = {piece.device for piece in pieces}
        self.blockers = [len(piece.after) for piece in pieces]
        self.followers: list[list[int]] = [[] for _ in pieces]
        for position, piece in enumerate(pieces):
            for earlier in piece.after:
                self.followers[earlier].append(position)


class Ready(NamedTuple):
    """A piece that is ready. They sort in the order in which they should start."""

    priority: int
    serial: int
    position: int
    progress: Progress

    @property
    def piece(self) -> Piece:
        return self.progress.pieces[self.position]

    @property
    def last(self) -> bool:
        return self.position == len(self.progress.pieces) - 1


class Schedule:
    """Each method returns the pieces that start because of it."""

    def __init__(self, priorities: Mapping[str, int], threads: int) -> None:
        self._priorities, self._idle_threads = priorities, threads
        self.queues: dict[str, deque[Progress]] = {}
        """The unfinished jobs of each device that has any."""
        self._waiting: list[Ready] = []
        self._serials = itertools.count()

    def add(self, job: Any, pieces: Sequence[Piece]) -> list[Ready]:
        progress = Progress(job, next(self._serials), pieces)
        for device in progress.devices:
            self.queues.setdefault(device, deque()).append(progress)
        return self._start(self._opening(progress))

    def finish(self, entry: Ready) -> list[Ready]:
        progress = entry.progress
        self._idle_threads += _on_cpu(entry)
        ready = []
        for position in progress.followers[entry.position]:
            progress.blockers[position] -= 1
            if not progress.blockers[position]:
                ready.append(self._ready(progress, position))
        if entry.last:
            for device in progress.devices:
                self.queues[device].popleft()
                if not self.queues[device]:
                    del self.queues[device]
            for head in {self.queues[d][0] for d in progress.devices if d in self.queues}:
                ready += self._opening(head)
        return self._start(ready)

    def _opening(self, progress: Progress) -> list[Ready]:
        if any(self.queues[device][0] is not progress for device in progress.devices):
            return []
        return [self._ready(progress, n) for n, left in enumerate(progress.blockers) if not left]

    def _ready(self, progress: Progress, position: int) -> Ready:
        priority = self._priorities[progress.pieces[position].device]
        return Ready(priority, progress.serial, position, progress)

    def _start(self, ready: list[Ready]) -> list[Ready]:
        started = []
        for entry in ready:
            if _on_cpu(entry):
                heapq.heappush(self._waiting, entry)
            else:
                started.append(entry)
        while self._waiting and self._idle_threads:
            self._idle_threads -= 1
            started.append(heapq.heappop(self._waiting))
        return sorted(started)


def _on_cpu(entry: Ready) -> bool:
    return entry.piece.device.startswith("cpu")
