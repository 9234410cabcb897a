"""Joining two kernels that go over the same large buffer, so that one pass serves both.

Fusion follows a value to its consumers. It leaves apart what merely shares an operand, such as the
sums over a batch in a normalisation's gradient.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence

from nbflow.compiler.buffers import Buffer
from nbflow.compiler.kernels.kernel import Kernel, as_stored
from nbflow.compiler.kernels.loops import LARGE, normalise, position_at
from nbflow.compiler.tasks import Launch, LibraryCall, Task, with_buffers
from nbflow.ir.index import Axis, Index
from nbflow.ir.scalar import Scalar

_MOST_INSTRUCTIONS = 192
_MOST_REDUCTIONS = 6
"""Each holds a vector of totals in registers."""

_NEAR = 16
"""In tasks. Moving a large result further would keep it, or its operands, in memory for longer."""


def merge(tasks: Sequence[Task]) -> list[Task]:
    """`tasks`, in an order that can still run, with some pairs of launches as one."""
    merged: list[Task | None] = list(tasks)
    writers = Counter(buffer for task in tasks for buffer in task.writes)
    visitors: defaultdict[Buffer, list[int]] = defaultdict(list)
    for time, task in enumerate(tasks):
        if not isinstance(task, Launch) or any(writers[b] > 1 for b in task.kernel.buffers):
            continue
        sweeps = [buffer for buffer, _ in _sweeps(task.kernel)]
        earlier = sorted({t for buffer in sweeps for t in visitors[buffer]}, reverse=True)
        place = next((p for t in earlier if (p := _join(merged, t, time)) is not None), time)
        launch = merged[place]
        assert isinstance(launch, Launch)
        for buffer, _ in _sweeps(launch.kernel):
            visitors[buffer].append(place)
    return [task for task in merged if task is not None]


def share_copies(tasks: Sequence[Task], results: Container[Buffer]) -> list[Task]:
    """`tasks`, with one copy where several libraries need the same operand in the same order."""
    writers = Counter(buffer for task in tasks for buffer in task.writes)
    others = {b for task in tasks if not isinstance(task, LibraryCall) for b in task.reads}
    made: dict[Hashable, Buffer] = {}
    instead: dict[Buffer, Buffer] = {}
    kept = []
    for task in tasks:
        if isinstance(task, Launch) and [code.op for code in task.kernel.code] == ["load", "store"]:
            source, copy = task.kernel.buffers
            if writers[source] <= 1 and copy not in others and copy not in results:
                instead[copy] = made.setdefault((task.kernel.key, source, task.device), copy)
                if instead[copy] is not copy:
                    continue
        kept.append(with_buffers(task, instead.get) if isinstance(task, LibraryCall) else task)
    return kept


def _sweeps(kernel: Kernel) -> Iterator[tuple[Buffer, Index]]:
    """The plain accesses that have a position of the loops for each element of a large buffer."""
    size = kernel.rows * kernel.width
    if size >= LARGE and kernel.product is None:
        axes = {*kernel.outer, *kernel.inner}
        for code in kernel.loads + kernel.stores:
            plain = not code.args[code.op == "store" :]
            if plain and code.payload.buffer.size == size and kernel.varies[code] == axes:
                yield code.payload


def _join(tasks: list[Task | None], early: int, late: int) -> int | None:
    """Put two launches in the place of one of them, if they can be joined. Gives that place."""
    first, second = tasks[early], tasks[late]
    if not (isinstance(first, Launch) and isinstance(second, Launch)):
        return None
    if first.device != second.device:
        return None
    between = [task for task in tasks[early + 1 : late] if task is not None]
    near = len(between) <= _NEAR
    needed, made = set(second.reads), set(first.writes)
    if (near or all(b.size < LARGE for b in second.writes)) and not any(
        needed.intersection(task.writes) for task in between
    ):
        place = early
    elif near and not any(made.intersection(task.reads) for task in between):
        place = late
    else:
        return None
    kernel = _joined(first.kernel, second.kernel)
    if kernel is None:
        return None
    tasks[early] = tasks[late] = None
    tasks[place] = dataclasses.replace(first, nodes=second.nodes + first.nodes, kernel=kernel)
    return place


def _joined(first: Kernel, second: Kernel) -> Kernel | None:
    host, guest = (first, second) if first.inner else (second, first)
    theirs = dict(_sweeps(guest))
    buffer, address = next(((b, at) for b, at in _sweeps(host) if b in theirs), (None, None))
    if buffer is None or address is None:
        return None
    position: dict[Axis, Index] | None
    if guest.inner:
        alike = (guest.outer, guest.inner, theirs[buffer]) == (host.outer, host.inner, address)
        position = {} if alike else None
    else:
        position = position_at(theirs[buffer], guest.outer, address, exactly=True)
    if position is None:
        return None
    moved = Kernel(host.outer, host.inner, tuple(guest.reindexed(position).values()))
    first, second = (host, moved) if host is first else (moved, host)

    stored = {code.payload: code.args[0] for code in first.stores}
    written = {access.buffer for access in stored}
    handed: dict[Scalar, Scalar] = {}
    for code in (code for code in second.loads if code.payload.buffer in written):
        if code.args or code.payload not in stored:
            return None
        handed[code] = as_stored(stored[code.payload], code.payload.buffer)
    new = second.replacing(handed)
    kernel = Kernel.of(host.outer, host.inner, first.stores + [new[c] for c in second.stores])
    small = len(kernel.code) <= _MOST_INSTRUCTIONS and len(kernel.reductions) <= _MOST_REDUCTIONS
    longest = max(len(each.phases) for each in (first, second))
    return normalise(kernel) if small and len(kernel.phases) <= longest else None
