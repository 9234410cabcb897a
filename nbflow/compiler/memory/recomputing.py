"""Computing a large value a second time, instead of keeping it from one use to a much later one.

A gelu's gradient keeps its input until the backward pass, and the next layer's keeps its output.
The output can be had again from the input for one element-wise kernel, so only the input stays.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Container, Sequence

from nbflow.compiler.buffers import Buffer
from nbflow.compiler.kernels.kernel import Kernel, in_order, load, store
from nbflow.compiler.kernels.loops import normalise
from nbflow.compiler.tasks import Launch, Task, with_buffers
from nbflow.ir.scalar import Scalar

_LARGE = 1 << 20
"""Bytes from which the memory is worth a kernel."""

_MUCH_LATER = 8
"""In tasks."""


def recompute(tasks: Sequence[Task], results: Container[Buffer]) -> list[Task]:
    """`tasks`, with at most one value of each kernel computed again before its late readers."""
    tasks = list(tasks)
    uses: defaultdict[Buffer, list[int]] = defaultdict(list)
    for time, task in enumerate(tasks):
        for buffer in dict.fromkeys(task.writes + task.reads):
            uses[buffer].append(time)

    def late_uses(buffer: Buffer) -> list[int]:
        """Those after its longest rest, if that is long and they can all read a copy instead."""
        times = uses[buffer]
        if buffer.nbytes < _LARGE or buffer in results or len(times) < 2:
            return []
        gap, resumed = max((b - a, b) for a, b in itertools.pairwise(times))
        late = times[times.index(resumed) :]
        movable = all(
            isinstance(tasks[time], Launch) and tasks[time].device == buffer.device for time in late
        )
        return late if movable and gap >= _MUCH_LATER else []

    added: defaultdict[int, list[Task]] = defaultdict(list)
    for task in tasks:
        if not isinstance(task, Launch):
            continue
        for dropped, kept in itertools.permutations(task.kernel.stores, 2):
            old = dropped.payload.buffer
            late = late_uses(old)
            if late and late[0] <= uses[kept.payload.buffer][-1] and _follows(dropped, kept):
                new = dataclasses.replace(old)
                again = _again(task.kernel, dropped, kept, new)
                added[late[0]].append(Launch(task.device, task.nodes[:1], again))
                for time in late:
                    tasks[time] = with_buffers(tasks[time], {old: new}.get)
                break
    return [each for time, task in enumerate(tasks) for each in (*added[time], task)]


def _follows(dropped: Scalar, kept: Scalar) -> bool:
    """Whether one store's value is plain arithmetic on another's."""
    source = kept.args[0]
    between = in_order(dropped.args, lambda code: () if code is source else code.args)
    impure = ("load", "reduce", "require", "index")
    plain = all(code is source or code.op not in impure for code in between)
    return plain and source in between and dropped.payload.buffer.size == kept.payload.buffer.size


def _again(kernel: Kernel, dropped: Scalar, kept: Scalar, target: Buffer) -> Kernel:
    value = kernel.replacing({kept.args[0]: load(*kept.payload)})[dropped.args[0]]
    axes = [axis for axis in kernel.outer + kernel.inner if axis in kernel.varies[dropped]]
    return normalise(Kernel.of(axes, (), [store(target, dropped.payload.address, value)]))
