"""Computing a large value in the kernels that read it, instead of storing and loading it.

Fusion never repeats work, so it stores `x - mean` for the three kernels of a normalisation that
use it. But a subtraction is cheaper than a trip to memory. Here each large buffer's formula is put
in the place of its loads, if that moves fewer bytes.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

from nbflow.compiler.buffers import Buffer
from nbflow.compiler.kernels.kernel import Kernel, as_stored, in_order, index_of, load, store
from nbflow.compiler.kernels.loops import LARGE, normalise, position_at
from nbflow.compiler.tasks import Launch, Task, with_buffers
from nbflow.ir.index import count
from nbflow.ir.scalar import Scalar

_PER_ELEMENT = 20
"""How many simple operations take as long as moving one element."""

_COSTS = {
    "const": 0,
    "load": 0,
    "narrow": 0,
    "div": 6,
    "sqrt": 8,
    "exp": 10,
    "log": 20,
    "tanh": 20,
    "erf": 30,
}
_COSTS |= dict.fromkeys(("expm1", "log1p", "sin", "cos", "pow", "atan2"), 40)

_MOST_INSTRUCTIONS = 256
_MUCH_LATER = 8
"""In tasks."""


def forward_early(tasks: Sequence[Task], results: Container[Buffer], *, partly: bool) -> list[Task]:
    """`tasks`, without the buffers that are cheaper to compute again in all their readers.

    With `partly`, a buffer that stays is still computed again by readers that have its operands
    at hand. That has to wait until its type is final, so that all readers see the same bits.
    """
    plan = _Uses(tasks)
    for time, task in enumerate(tasks):
        for buffer in task.writes if isinstance(task, Launch) else ():
            if buffer.size >= LARGE and buffer not in results and plan.writers[buffer] == 1:
                plan.forward(time, buffer, partly)
    return [task for task in plan.tasks if task is not None]


def forward_late(
    tasks: Sequence[Task], results: Container[Buffer], spare: Mapping[str, int]
) -> list[Task]:
    """`tasks`, with a large value computed a second time instead of kept until much later.

    A gelu's gradient keeps its input until the backward pass, and the next layer's keeps its
    output. One more kernel gives the output from the input, so only the input has to stay.
    That takes time, so each device first keeps as many bytes of such values as it can `spare`.
    """
    plan, left = _Uses(tasks), dict(spare)
    needed: set[Buffer] = set()
    added: defaultdict[int, list[Task]] = defaultdict(list)
    for time, task in enumerate(tasks):
        for buffer in task.writes if isinstance(task, Launch) else ():
            times = [time, *sorted(plan.readers[buffer])]
            if (
                buffer.size < LARGE
                or buffer in results
                or plan.writers[buffer] > 1
                or not times[1:]
            ):
                continue
            if buffer in needed:
                continue
            gap, resumed = max((b - a, b) for a, b in itertools.pairwise(times))
            formula = _Formula(plan.launch(time).kernel, buffer)
            late = times[times.index(resumed) :]
            local = all(tasks[t].device == task.device and not tasks[t].bodies for t in late)
            if gap < _MUCH_LATER or not local or not formula.movable or not formula.sources:
                continue
            unchanged = all(plan.writers[source] <= 1 for source in formula.buffers)
            kept = (
                b.role == "temporary" and plan.last_use(b) > resumed - _MUCH_LATER
                for b in formula.sources
            )
            if not (unchanged and all(kept)):
                continue
            if buffer.nbytes <= left[task.device]:
                left[task.device] -= buffer.nbytes
                continue
            new = dataclasses.replace(buffer)
            added[resumed].append(Launch(task.device, task.nodes[:1], formula.kernel(new)))
            for later in late:
                plan.replace(later, with_buffers(plan.tasks[later], {buffer: new}.get))
            needed |= formula.sources
    pairs = enumerate(plan.tasks)
    return [each for time, task in pairs for each in (*added[time], task) if each is not None]


class _Formula:
    """How a kernel computes one of its buffers, from what is in memory once it has run."""

    def __init__(self, kernel: Kernel, buffer: Buffer) -> None:
        (self.store,) = [code for code in kernel.stores if code.payload.buffer is buffer]
        value = self.store.args[0]
        others = {code.args[0]: code for code in kernel.stores if code.args[0] is not value}
        new = kernel.replacing({x: load(*code.payload) for x, code in others.items()})
        self.axes = [a for a in kernel.outer + kernel.inner if a in kernel.varies[self.store]]
        self.codes = in_order([as_stored(new[value], buffer)])
        loads = [code for code in self.codes if code.op == "load"]
        self.buffers = {code.payload.buffer for code in loads}
        self.sources = {b for b in self.buffers if b.size * 16 > buffer.size}
        """The buffers that it reads and that are not small beside its own."""
        fixed = any(code.op in ("reduce", "require") for code in self.codes)
        self.movable = not fixed and count(self.axes) == buffer.size and not self.store.args[1:]
        self.cost = sum(_COSTS.get(code.op, 1) for code in self.codes)

    def kernel(self, target: Buffer) -> Kernel:
        stores = [store(target, self.store.payload.address, self.codes[-1])]
        return normalise(Kernel.of(self.axes, (), stores))

    def inside(self, reader: Kernel) -> Kernel | None:
        """`reader`, computing the value instead of loading it, if it can."""
        buffer, own = self.store.payload
        factors = reader.factors
        replacements = {}
        for code in (code for code in reader.loads if code.payload.buffer is buffer):
            position = position_at(own, self.axes, code.payload.address)
            if position is None or code.args or code in factors:
                return None
            moved = Kernel((), (), tuple(self.codes)).reindexed(position)
            replacements[code] = moved[self.codes[-1]]
        new = reader.replacing(replacements)
        kernel = normalise(Kernel.of(reader.outer, reader.inner, [new[c] for c in reader.stores]))
        fits = len(kernel.code) <= _MOST_INSTRUCTIONS and _divisions(kernel) <= _divisions(reader)
        return kernel if fits else None


class _Uses:
    """Tasks by their time, and who reads and writes each buffer, while they are being changed."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks: list[Task | None] = list(tasks)
        self.readers: defaultdict[Buffer, set[int]] = defaultdict(set)
        self.writers: defaultdict[Buffer, int] = defaultdict(int)
        for time, task in enumerate(tasks):
            for buffer in task.reads:
                self.readers[buffer].add(time)
            for buffer in task.writes:
                self.writers[buffer] += 1

    def launch(self, time: int) -> Launch:
        task = self.tasks[time]
        assert isinstance(task, Launch)
        return task

    def last_use(self, buffer: Buffer) -> float:
        return max(self.readers[buffer], default=0) if buffer.role == "temporary" else float("inf")

    def replace(self, time: int, new: Task | None) -> None:
        old, self.tasks[time] = self.tasks[time], new
        for buffer in old.reads if old else ():
            self.readers[buffer].discard(time)
        for buffer in new.reads if new else ():
            self.readers[buffer].add(time)

    def forward(self, time: int, buffer: Buffer, partly: bool) -> None:
        writer = self.launch(time)
        formula = _Formula(writer.kernel, buffer)
        if not formula.movable or any(self.writers[source] > 1 for source in formula.buffers):
            return
        savings = {
            later: _saving(formula, reader)
            for later in sorted(self.readers[buffer])
            if isinstance(reader := self.tasks[later], Launch) and reader.device == writer.device
        }
        if len(savings) < len(self.readers[buffer]) and not (
            partly and max(savings.values(), default=0) > 0
        ):
            return
        rest, end = _without(writer, formula.store), max(self.readers[buffer], default=0)
        kept_longer = (b for b in formula.sources if self.last_use(b) < end - _MUCH_LATER)
        whole = (
            len(savings) == len(self.readers[buffer])
            and sum(source.size for source in kept_longer) <= buffer.size
            and _saving(formula, rest, writes=True) + sum(savings.values()) > 0
        )
        chosen = [later for later, saved in savings.items() if whole or (partly and saved > 0)]
        kernels = {later: formula.inside(self.launch(later).kernel) for later in chosen}
        if whole := whole and None not in kernels.values():
            self.replace(time, rest)
        for later, kernel in kernels.items():
            if kernel is not None and (whole or (partly and savings[later] > 0)):
                nodes = self.launch(later).nodes + (writer.nodes if whole and not rest else ())
                self.replace(later, Launch(writer.device, tuple(dict.fromkeys(nodes)), kernel))


def _without(launch: Launch, dropped: Scalar) -> Launch | None:
    kernel = launch.kernel
    stores = [code for code in kernel.stores if code is not dropped]
    if not stores:
        return None
    codes = in_order(stores)
    used = frozenset().union(*(kernel.varies[code] for code in codes))
    inner = kernel.inner if any(c.op == "reduce" for c in codes) or used & {*kernel.inner} else ()
    return dataclasses.replace(launch, kernel=normalise(Kernel.of(kernel.outer, inner, stores)))


def _saving(formula: _Formula, launch: Launch | None, writes: bool = False) -> float:
    """What a reader gains by computing the value, or the rest of its writer by not storing it.

    It is in passes over the buffer. Arithmetic counts as the traffic that takes as long.
    """
    buffer, arithmetic = formula.store.payload.buffer, formula.cost / _PER_ELEMENT
    others = formula.sources.difference(launch.reads if launch else ())
    passes = sum(min(source.size / buffer.size, 1) for source in others)
    if writes or launch is None:
        return 1 + arithmetic + passes
    kernel = launch.kernel
    loads = [code for code in kernel.loads if code.payload.buffer is buffer]
    loops = [sum(code in loop for _, loop in kernel.phases) * kernel.width for code in loads]
    visits = kernel.rows * sum(max(times, 1) for times in loops) / buffer.size
    return min(visits, 1) * (1 - passes) - visits * arithmetic


def _divisions(kernel: Kernel) -> int:
    indices = filter(None, map(index_of, kernel.code))
    return len({quotient for index in indices for quotient in index.quotients()})
