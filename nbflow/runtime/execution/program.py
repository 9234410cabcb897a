"""`Program`: a plan that has been given memory and code, as a list of pieces to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from nbflow.backends.protocol import Segment
from nbflow.compiler.plan import Plan
from nbflow.compiler.tasks import Repeat, Task
from nbflow.ir.types import Array
from nbflow.runtime.execution.faults import Checks, Faults
from nbflow.runtime.execution.schedule import Piece
from nbflow.runtime.execution.segments import Loader, most_work, perform, stretches
from nbflow.runtime.feeds.padding import Padding
from nbflow.runtime.memory.devices import Device
from nbflow.runtime.memory.variables import VariableStore
from nbflow.runtime.memory.workspace import Scratch, Staged, Workspace
from nbflow.runtime.setup import Setup
from nbflow.support.interrupts import uninterrupted

Tracer = Callable[[Task, Segment], Segment]
"""Wraps the code of one task."""

_QUICK = 1e-4
"""The part of its longest segment that a device does in about the time of waking a thread."""

_TOGETHER = 64, 8
"""How many runs of a small step share a launch. A device idles between two launches. A card has
to record each of the runs, so it takes only the last number."""

_FEW_TASKS = 64
_OFTEN = 256
"""Runs that share a launch have to be loaded anew, which pays only after about so many."""


@dataclass(slots=True)
class Run:
    """What differs between two runs of a program. Each piece is called with it."""

    feeds: Staged
    faults: Faults | None
    """Where checks wait to be read. Without it, as in a job, each piece waits for its own."""
    padding: Padding | None


class Program:
    """Runs one plan, again and again, until it is unloaded. Its last piece returns the fetches."""

    def __init__(
        self,
        plan: Plan,
        setup: Setup,
        state: VariableStore,
        scratch: Scratch,
        tracer: Tracer | None,
    ) -> None:
        self.plan, self.last_used, self._executor = plan, 0, setup.executor
        self.names = list(plan.arenas) or [setup.default]
        self.devices = [setup.devices[name] for name in self.names]
        self._alone = self.devices[0] if len(self.devices) == 1 and not tracer else None
        quick = _quick(setup, [*plan.tasks, *plan.commits])
        self._inline = bool(self._alone and not setup.split) or quick
        self.workspace = Workspace(plan, setup.devices)
        self._loader = Loader(setup, self.workspace.arrays)
        self.pieces: list[Piece] = []
        self._shared: dict[int, list[Piece]] = {}
        """The pieces that do so many runs."""
        try:
            self.workspace.allocate(state, scratch)
            self.pieces = self._load(setup, tracer)
        except BaseException:
            self.unload()
            raise
        one_quick_segment = bool(self._alone) and len(self.pieces) == 3 and quick
        few = len(plan.tasks) <= _FEW_TASKS and not any(task.bodies for task in plan.tasks)
        counts = _TOGETHER[-1:] if self.devices[0].backend.asynchronous else _TOGETHER
        self._counts, self._repeats = counts if one_quick_segment and few else (), 0

    def runs_here(self) -> bool:
        """Whether the caller should `run` it: threads would gain nothing, and no job is ahead."""
        claimed = self._executor.claimed
        return self._inline and (not claimed or claimed.isdisjoint(self.names))

    def run(self, run: Run, pieces: Sequence[Piece] = ()) -> list[Array]:
        """Go through the pieces in this thread, and return the fetches."""
        if (faults := run.faults) and (faults.pending or faults.held):
            faults.before_launch(self._alone)
        for piece in pieces or self.pieces:
            fetches: list[Array] = piece.action(run)
        return fetches

    def repeat(self, run: Run, times: int) -> None:
        """`run` several times, for the updates alone."""
        self._repeats += times
        for count in self._counts if self._repeats >= _OFTEN else ():
            launches, times = divmod(times, count)
            if launches and count not in self._shared:
                self._shared[count] = self._load_runs(count)
            for _ in range(launches):
                self.run(run, self._shared[count])
        for _ in range(times):
            self.run(run)

    def wait(self) -> None:
        """Wait for the jobs on its devices."""
        self._executor.wait(self.names)

    def unload(self) -> None:
        """Give the memory back now, whatever still refers to this program. It is not running."""
        _synchronize(self.devices)
        self.pieces, self._shared = [], {}
        self.workspace.free()

    def _load(self, setup: Setup, tracer: Tracer | None) -> list[Piece]:
        """On one device the commit is the tail of the last segment, and the device aborts it."""
        loader, plan = self._loader, self.plan

        def load(run: list[Task]) -> Segment:
            if tracer is None:
                return loader.load_run(run)
            return partial(perform, [tracer(task, loader.load_run([task])) for task in run])

        tail: list[Task] = list(plan.commits) if self._alone else []
        tasks = [*plan.tasks, *tail]
        first = min(self.devices, key=lambda device: device.priority).name
        awaited = [] if self._alone else self.devices
        pieces, ends = [Piece(first, (), partial(_stage, self.workspace, awaited))], list[int]()
        for stretch in stretches(tasks):
            after = tuple(ends[earlier] for earlier in stretch.after) or (0,)
            for run in loader.runs(stretch.tasks):
                device = setup.devices[run[0].device]
                launch = self._launcher(device, load(run), last=run[-1] is tasks[-1])
                pieces.append(Piece(device.name, after, launch, _quick(setup, run)))
                after = (len(pieces) - 1,)
            ends.append(len(pieces) - 1)
        # A job holds the devices that it has a piece on, so each needs one, if only to hold data.
        idle = set(self.names) - {piece.device for piece in pieces}
        pieces += [Piece(name, (0,), lambda run: None, quick=True) for name in idle]
        commits = [load([commit]) for commit in plan.commits if not tail]
        waits = bool(plan.fetches) or not self.devices[0].backend.asynchronous
        finish: Callable[[Run], list[Array]] = _no_fetches
        if self._alone and plan.fetches:
            finish = partial(_finish_alone, self.workspace, self._alone)
        elif waits or commits:
            finish = partial(_finish, self.workspace, self.devices, commits, waits)
        return [*pieces, Piece(first, tuple(range(len(pieces))), finish)]

    def _load_runs(self, count: int) -> list[Piece]:
        runs = Repeat(self.names[0], (), count, [*self.plan.tasks, *self.plan.commits])
        stage, once, finish = self.pieces
        launch = self._launcher(self.devices[0], self._loader.load_run([runs]), last=True)
        return [stage, once._replace(action=launch), finish]

    def _launcher(self, device: Device, segment: Segment, *, last: bool) -> Callable[[Run], None]:
        return partial(_launch, device, segment, self.plan.checks, not (last and self._alone))


# Pieces do not refer to their program, so that it is freed as soon as its step is dropped.


def _stage(workspace: Workspace, awaited: Sequence[Device], run: Run) -> None:
    workspace.stage(run.feeds)
    if awaited:
        _synchronize(awaited)


def _launch(device: Device, segment: Segment, checks: Checks, waits: bool, run: Run) -> None:
    faults = run.faults or Faults()
    if checks:
        faults.watch(device, checks, run.padding.sizes if run.padding else None)
    try:
        segment()
    except Exception:
        faults.settle()  # a check that failed earlier is the cause
        raise
    if waits or faults is not run.faults:
        device.backend.synchronize()
        faults.settle()


def _finish(
    workspace: Workspace, devices: Sequence[Device], commits: list[Segment], waits: bool, run: Run
) -> list[Array]:
    fetches = workspace.fetch()
    if commits:
        with uninterrupted():
            for commit in commits:
                commit()
        _synchronize(devices)
    if waits and run.faults and run.faults.pending:
        run.faults.settle()
    return fetches


def _no_fetches(run: Run) -> list[Array]:
    return []


def _finish_alone(workspace: Workspace, device: Device, run: Run) -> list[Array]:
    """The commit has been launched, so the outcome of the checks can come with the fetches."""
    if not (run.faults and run.faults.pending):
        return device.backend.download_all(workspace.fetches)
    *fetches, status = device.backend.download_all([*workspace.fetches, device.status])
    run.faults.settle({device: status})
    return fetches


def _synchronize(devices: Sequence[Device]) -> None:
    for device in devices:
        device.backend.synchronize()


def _quick(setup: Setup, tasks: Sequence[Task]) -> bool:
    shares = (
        most_work([task]) / setup.devices[task.device].backend.target.longest_segment
        for task in tasks
    )
    return sum(shares) <= _QUICK
