"""Cutting a plan where one device has to wait for another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nbflow.compiler.buffers import Buffer
from nbflow.compiler.tasks import HostCall, Task, Transfer, While, walk
from nbflow.ir.graph import Kind

_UNBOUNDED = (Kind.HOST, Kind.SCAN, Kind.COND, Kind.WHILE)


class Stretch(NamedTuple):
    """Tasks of one device that wait for nothing once they have begun."""

    tasks: list[Task]
    after: set[int]
    """The positions of earlier stretches."""


def stretches(tasks: Sequence[Task]) -> list[Stretch]:
    """One ends as soon as it has made what another device needs. They can also run in order."""
    writer = {buffer: task for task in tasks for buffer in task.writes}
    sent = [buffer for task in tasks if isinstance(task, Transfer) for buffer in task.sources]
    senders = {writer[buffer] for buffer in sent if buffer in writer}
    found: list[Stretch] = []
    latest: dict[str, int] = {}
    made_in: dict[Buffer, int] = {}
    for task in tasks:
        sources = task.sources if isinstance(task, Transfer) else []
        needs = {made_in[buffer] for buffer in sources if buffer in made_in}
        at = latest.get(task.device)
        if at is None or found[at].tasks[-1] in senders or needs - found[at].after:
            found.append(Stretch([], needs if at is None else {at, *needs}))
            at = latest[task.device] = len(found) - 1
        found[at].tasks.append(task)
        made_in.update(dict.fromkeys(task.writes, at))
    return found


def most_work(tasks: Sequence[Task]) -> float:
    """Their work, or infinity if nobody can tell how long they take."""
    for task in walk(tasks):
        unknown = isinstance(task, HostCall) and task.nodes[0].op.kind in _UNBOUNDED
        if unknown or isinstance(task, While):
            return float("inf")
    return sum(task.work for task in tasks)
