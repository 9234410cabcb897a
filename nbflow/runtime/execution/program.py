"""A plan that has been given memory and code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nbflow.backends.protocol import DeviceArray, Segment
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.plan import Plan
from nbflow.compiler.tasks import Repeat, Task
from nbflow.ir.types import Array
from nbflow.runtime.execution.faults import Faults
from nbflow.runtime.execution.pieces import most_work, stretches
from nbflow.runtime.execution.schedule import Piece
from nbflow.runtime.execution.segments import Loader, perform, send
from nbflow.runtime.feeds.conversion import deliver
from nbflow.runtime.memory.devices import Block, Device
from nbflow.runtime.memory.variables import Home, State
from nbflow.runtime.setup import Setup
from nbflow.support.interrupts import uninterrupted

Staged = Sequence[Array | Home]
Tracer = Callable[[Task, Segment], Segment]
"""Wraps the code of one task."""

_QUICK = 1e-4
"""The part of its longest segment that a device does in about the time of waking a thread."""

_TOGETHER = 8
"""How many runs of a small step share a launch. A device idles between two launches."""

_FEW_TASKS = 64
_OFTEN = 256
"""Runs that share a launch have to be loaded anew, which pays only after about so many."""


class Program:
    """Runs one plan, again and again, until it is unloaded."""

    def __init__(
        self, plan: Plan, setup: Setup, state: State, faults: Faults, tracer: Tracer | None = None
    ) -> None:
        self.plan, self.last_used, self._faults = plan, 0, faults
        self.names = list(plan.arenas) or [setup.default]
        self.devices = [setup.devices[name] for name in self.names]
        self._blocks: list[Block] = []
        self.arrays: dict[Buffer, DeviceArray] = {}
        self._segments: list[Piece] = []
        self._commits: list[Segment] = []
        self._loader, self._repeats = Loader(setup, self.arrays), 0
        self._together: list[Piece] = []
        self._inputs = [(setup.devices[buffer.device], buffer) for buffer in plan.feeds]
        self._outputs = [(setup.devices[buffer.device], buffer) for buffer in plan.fetches]
        self._copied: list[Home | None] = [None] * len(plan.feeds)
        self._alone = self.devices[0] if len(self.devices) == 1 and not tracer else None
        self._waits = bool(plan.fetches) or not self.devices[0].backend.asynchronous
        self.claims = setup.executor.claimed
        self.inline = bool(self._alone and not setup.split) or _quick(setup, plan.tasks)
        """Whether the caller should run it, since handing it to the executor would gain nothing."""
        try:
            self._allocate(setup, state)
            self._load(setup, tracer)
        except BaseException:
            self.unload()
            raise
        self._may_share = (
            bool(self._alone) and len(self._segments) == 1 and _small(setup, plan.tasks)
        )

    def runs_here(self) -> bool:
        """Whether the caller is to `run` it now: it is `inline`, and no job holds its devices."""
        return self.inline and (not self.claims or self.claims.isdisjoint(self.names))

    def run(self, feeds: Staged) -> list[Array]:
        """Stage the feeds, run the tasks, commit and read the fetches, all in this thread."""
        return self._run(feeds, self._segments)

    def repeat(self, feeds: Staged, times: int) -> None:
        """`run` several times, for the updates alone."""
        self._repeats += times
        pays = self._repeats >= _OFTEN and times >= _TOGETHER
        if self._may_share and pays and not self._together:
            runs = Repeat(self.names[0], (), _TOGETHER, [*self.plan.tasks, *self.plan.commits])
            self._together = [self._segments[0]._replace(action=self._loader.load_run([runs]))]
        shared, single = divmod(times, _TOGETHER) if self._together else (0, times)
        for segments in [self._together] * shared + [self._segments] * single:
            self._run(feeds, segments)

    def pieces(
        self,
        feeds: Staged,
        wrap: Callable[[list[Array]], Any],
        faults: Faults | None = None,
        commit: bool = True,
    ) -> list[Piece]:
        """One run as a job. Each piece waits for its device; the last returns `wrap(fetches)`."""

        def begin() -> None:
            self._stage(feeds)
            self._synchronize()

        def end() -> Any:
            results = self._fetch()
            with uninterrupted():
                for segment in self._commits if commit else ():
                    segment()
            self._synchronize()
            return wrap(results)

        devices = {device.name: device for device in self.devices}
        first = min(self.devices, key=lambda device: device.priority).name
        pieces = [Piece(first, (), begin)]
        for name, after, segment, quick in self._segments:
            action = partial(self._complete, devices[name], segment, faults or Faults())
            pieces.append(Piece(name, after, action, quick))
        # A job holds the devices that it has a piece on, so each needs one, if only to hold data.
        idle = devices.keys() - {piece.device for piece in pieces}
        pieces += [Piece(name, (0,), list, quick=True) for name in idle]
        return [*pieces, Piece(first, tuple(range(len(pieces))), end)]

    def unload(self) -> None:
        """Give the memory back now, whatever still refers to this program. It is not running."""
        self._synchronize()
        self._segments, self._together, self._commits, self._copied = [], [], [], []
        self.arrays.clear()
        for block in self._blocks:
            block.free()

    def _run(self, feeds: Staged, segments: list[Piece]) -> list[Array]:
        faults, device = self._faults, self._alone
        if faults.pending and (len(faults.pending) > 1 or device not in faults.pending):
            faults.settle()  # a veto on another device would not reach this step's commit
        if device is None:
            return [piece.action() for piece in self.pieces(feeds, list, faults)][-1]
        self._stage(feeds)
        if self.plan.checks:
            faults.watch(device, self.plan.checks)
        try:
            for segment in segments:
                segment.action()
        except Exception:
            faults.settle()  # a check that failed earlier is the cause
            raise
        results = self._fetch()
        if self._waits and faults.pending:
            faults.settle()
        return results

    def _stage(self, feeds: Staged) -> None:
        """Copy the feeds into their buffers. Resident data that is there already is left."""
        for number, data in enumerate(feeds):
            if data is self._copied[number]:
                continue
            device, buffer = self._inputs[number]
            self._copied[number] = None
            if isinstance(data, Home):
                send(device, self.arrays[buffer], data.device, data.array)
                self._copied[number] = data
            else:
                deliver(device.backend, self.arrays[buffer], data)

    def _fetch(self) -> list[Array]:
        return [device.backend.download(self.arrays[buffer]) for device, buffer in self._outputs]

    def _complete(self, device: Device, segment: Segment, faults: Faults) -> None:
        if self.plan.checks:
            faults.watch(device, self.plan.checks)
        try:
            segment()
        except Exception:
            faults.settle()
            raise
        device.backend.synchronize()
        faults.settle()

    def _synchronize(self) -> None:
        for device in self.devices:
            device.backend.synchronize()

    def _allocate(self, setup: Setup, state: State) -> None:
        plan = self.plan
        for name, arena in plan.arenas.items():
            block = Block(setup.devices[name], arena.nbytes, cached=True)
            self._blocks.append(block)
            for buffer, offset in arena.offsets.items():
                self.arrays[buffer] = block.array(offset, buffer.shape, buffer.dtype)
                if buffer.contents is not None:
                    block.device.backend.upload(self.arrays[buffer], buffer.contents)
        for variable, buffer in plan.variables.items():
            self.arrays[buffer] = state.home(variable, setup.devices[buffer.device]).array
        for buffer in plan.statuses:
            self.arrays[buffer] = setup.devices[buffer.device].status

    def _load(self, setup: Setup, tracer: Tracer | None) -> None:
        """On one device the commit is the tail of the last segment, and the device vetoes it."""
        loader, plan = self._loader, self.plan

        def load(run: list[Task]) -> Segment:
            if tracer is None:
                return loader.load_run(run)
            return partial(perform, [tracer(task, loader.load_run([task])) for task in run])

        tail: list[Task] = list(plan.commits) if self._alone else []
        ends: list[int] = []  # among the pieces of a job, where staging is the first
        for stretch in stretches([*plan.tasks, *tail]):
            after = tuple(ends[earlier] for earlier in stretch.after) or (0,)
            for run in loader.runs(stretch.tasks):
                self._segments.append(Piece(run[0].device, after, load(run), _quick(setup, run)))
                after = (len(self._segments),)
            ends.append(len(self._segments))
        self._commits = [load([commit]) for commit in plan.commits if not tail]


def _quick(setup: Setup, tasks: Sequence[Task]) -> bool:
    shares = (
        most_work([task]) / setup.devices[task.device].backend.target.longest_segment
        for task in tasks
    )
    return sum(shares) <= _QUICK


def _small(setup: Setup, tasks: Sequence[Task]) -> bool:
    """Whether launching them takes a good part of their time."""
    flat = not any(task.bodies for task in tasks)
    return flat and len(tasks) <= _FEW_TASKS and _quick(setup, tasks)
