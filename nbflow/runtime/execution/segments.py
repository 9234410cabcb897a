"""Grouping a plan's tasks into segments, each one native call. Other tasks run from Python."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbflow.backends.protocol import DeviceArray, Segment
from nbflow.compiler.buffers import Buffer, Strided
from nbflow.compiler.tasks import Branch, HostCall, Repeat, Task, Transfer, While, walk
from nbflow.ir.graph import Kind
from nbflow.ir.traversal import evaluate
from nbflow.runtime.execution.blas_threads import blas_threads
from nbflow.runtime.memory.devices import send
from nbflow.runtime.setup import Setup
from nbflow.support.interrupts import raise_if_stopped

_UNBOUNDED = (Kind.HOST, Kind.SCAN, Kind.COND, Kind.WHILE)


class Stretch(NamedTuple):
    """Tasks of one device that wait for nothing once they have begun."""

    tasks: list[Task]
    after: set[int]
    """The positions of earlier stretches."""


def stretches(tasks: Sequence[Task]) -> list[Stretch]:
    """Cut `tasks` wherever a device has made what another needs. They can also run in order."""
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


class Loader:
    """Makes callables of the tasks of one plan."""

    def __init__(self, setup: Setup, arrays: Mapping[Buffer, DeviceArray]) -> None:
        self._devices, self._arrays = setup.devices, arrays
        self._cores, self._threads = setup.host.cores, setup.threads

    def runs(self, tasks: Sequence[Task]) -> Iterator[list[Task]]:
        """The longest runs of `tasks` that are each one segment."""
        run: list[Task] = []
        work = 0
        for task in tasks:
            limit = self._devices[task.device].backend.target.longest_segment
            native = self._native(task)
            if run and not (native and task.device == run[0].device and work + task.work <= limit):
                yield run
                run, work = [], 0
            if native:
                run.append(task)
                work += task.work
            else:
                yield [task]
        if run:
            yield run

    def load_run(self, run: list[Task]) -> Segment:
        """The callable for one of the `runs`."""
        task = run[0]
        if self._native(task):
            return self._devices[task.device].backend.load(run, self._arrays)
        bodies = [list(map(self.load_run, self.runs(body))) for body in task.bodies]
        match task:
            case HostCall():
                return functools.partial(self._call_on_host, task)
            case Transfer():
                return functools.partial(self._transfer, task)
            case Repeat(count=count, stop=None):
                return lambda: perform(bodies[0], count)
            case Repeat(stop=Strided(buffer=sizes, offset=place)):
                return lambda: perform(bodies[0], self._download(sizes)[place])
            case Branch(predicate=predicate):
                return lambda: perform(bodies[0 if self._download(predicate) else 1])
        assert isinstance(task, While)
        return functools.partial(self._loop, task.predicate, *bodies)

    def _native(self, task: Task) -> bool:
        backend = self._devices[task.device].backend
        too_long = bool(task.bodies) and task.work > backend.target.longest_segment
        return backend.runs(task) and not too_long

    def _download(self, buffer: Buffer) -> np.ndarray:
        return self._devices[buffer.device].backend.download(self._arrays[buffer])

    def _call_on_host(self, task: HostCall) -> None:
        threads = self._devices[task.device].spec.threads or self._threads
        with blas_threads(threads) if threads < self._cores else contextlib.nullcontext():
            results = evaluate(task.nodes[0], [self._download(buffer) for buffer in task.inputs])
        for buffer, result in zip(task.outputs, results, strict=True):
            self._devices[task.device].backend.upload(self._arrays[buffer], result)

    def _transfer(self, task: Transfer) -> None:
        for source, target in zip(task.sources, task.targets, strict=True):
            here, there = self._devices[target.device], self._devices[source.device]
            send(here, self._arrays[target], there, self._arrays[source])

    def _loop(self, predicate: Buffer, test: list[Segment], body: list[Segment]) -> None:
        perform(test)
        while self._download(predicate):
            perform(body + test)


def perform(segments: Sequence[Segment], times: int = 1) -> None:
    for _ in range(times):
        for segment in segments:
            raise_if_stopped()
            segment()
