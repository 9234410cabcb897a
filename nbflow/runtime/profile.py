"""Profiling a step: when each kernel ran, on which device, and with how much memory."""

from __future__ import annotations

import itertools
import json
import os
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nbflow.backends.protocol import Segment
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.plan import Plan
from nbflow.compiler.tasks import Commit, HostCall, LibraryCall, Task, Transfer, walk
from nbflow.ir.graph import Kind, Node
from nbflow.ir.messages import name_of
from nbflow.ir.origin import Origin
from nbflow.runtime.step import Feeds, Step
from nbflow.support.units import show_bytes, show_seconds

_MOST_NAMED = 4
_LISTED = 10


@dataclass(frozen=True)
class Event:
    """One kernel, transfer or commit. Times are in seconds from the start of the first."""

    name: str
    device: str
    start: float
    end: float
    nbytes: int
    """What it wrote."""
    live_bytes: int
    """The step's tensors and variables that were on its device at the time."""
    task: Task = field(repr=False)

    @property
    def nodes(self) -> tuple[Node, ...]:
        """All that were fused into it."""
        return self.task.nodes

    @property
    def origin(self) -> Origin:
        """That of its main node: a product, or else a reduction, or else the result."""
        main = min(self.nodes, key=_lightness, default=None)
        return main.origin if main else Origin(role="update")

    @property
    def line(self) -> str:
        return str(self.origin) if self.origin.line else self.name


class Row(NamedTuple):
    """The sum over some events."""

    name: str
    seconds: float
    nbytes: int


class Profile:
    """What `Session.profile` returns. In a notebook it shows as a timeline."""

    def __init__(self, events: list[Event], devices: list[str], results: Any, plan: Plan) -> None:
        self.events, self.devices, self.plan = events, devices, plan
        self.results = results
        """The fetches, as `run` would have returned them."""

    @property
    def seconds(self) -> float:
        return max((event.end for event in self.events), default=0.0)

    def by_node(self) -> list[Row]:
        """Time and bytes written for each node or group of fused nodes, the slowest first."""
        return self._rows(lambda event: (event.name, event.nodes), lambda event: event.name)

    def by_line(self) -> list[Row]:
        """The same for each source line, with the gradients and updates that derive from it."""
        return self._rows(lambda event: event.line, lambda event: event.line)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome trace JSON, which Perfetto and chrome://tracing open."""
        lanes = {name: number for number, name in enumerate(self.devices)}
        records: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": lane, "tid": 0, "args": {"name": name}}
            for name, lane in lanes.items()
        ]
        for event in self.events:
            at = {"pid": lanes[event.device], "tid": 0, "ts": event.start * 1e6}
            span = {"ph": "X", "name": event.name, "dur": (event.end - event.start) * 1e6}
            facts = {"device": event.device, "line": event.line, "bytes": event.nbytes}
            records.append({**span, **at, "cat": event.origin.role, "args": facts})
            records.append({"ph": "C", "name": "memory", **at, "args": {"bytes": event.live_bytes}})
        Path(path).expanduser().write_text(json.dumps({"traceEvents": records}), "utf-8")

    def table(self) -> str:
        """The slowest lines, as text."""
        rows = (
            f"{show_seconds(row.seconds):>9}  {show_bytes(row.nbytes):>9}  {row.name}"
            for row in self.by_line()[:_LISTED]
        )
        return "\n".join([f"{'time':>9}  {'written':>9}  line", *rows])

    __str__ = table

    def __repr__(self) -> str:
        return f"<Profile of a step on {', '.join(self.devices)}>"

    def _rows(self, key: Callable[[Event], Hashable], name: Callable[[Event], str]) -> list[Row]:
        rows: dict[Hashable, Row] = {}
        for event in self.events:
            title, seconds, nbytes = rows.get(key(event), (name(event), 0.0, 0))
            rows[key(event)] = Row(title, seconds + event.end - event.start, nbytes + event.nbytes)
        return sorted(rows.values(), key=lambda row: -row.seconds)


def trace(step: Step, feeds: Feeds | None) -> Profile:
    """Run `step` once, timing each task. The caller holds the session's lock."""
    setup = step.context.setup
    spans: dict[Task, tuple[float, float]] = {}

    def timed(task: Task, segment: Segment) -> Segment:
        def run() -> None:
            if not commit and isinstance(task, Commit):
                return
            start = time.perf_counter()
            segment()
            setup.devices[task.device].backend.synchronize()
            spans[task] = start, time.perf_counter()

        return run

    program, staged, _ = step.prepare(feeds, timed)
    plan = program.plan
    calls = [task for task in walk(plan.tasks) if isinstance(task, HostCall)]
    try:
        # A first run pays for touching memory and loading code. It is left out, and commits
        # nothing; but Python code may have effects, and is not run twice.
        for commit in [True] if calls else [False, True]:  # noqa: B007
            job = step.job(staged, None, feeds)
            setup.executor.submit(job, program.pieces)
            results = job.result()
    finally:
        program.wait()
        program.unload()
    zero = min((start for start, _ in spans.values()), default=0.0)
    live = {t: n for name in plan.arenas for t, n in _live_bytes(plan, name).items()}
    events = [
        Event(_name(t), t.device, start - zero, end - zero, _bytes(t.writes), live[t], t)
        for t, (start, end) in sorted(spans.items(), key=lambda item: item[1])
    ]
    return Profile(events, program.names, results, plan)


def _lightness(node: Node) -> int:
    return {Kind.CONTRACTION: 0, Kind.REDUCTION: 1}.get(node.op.kind, 2)


def _bytes(buffers: Sequence[Buffer]) -> int:
    return sum(buffer.nbytes for buffer in set(buffers) if buffer.role != "status")


def _live_bytes(plan: Plan, device: str) -> Mapping[Task, int]:
    tasks = [task for task in [*plan.tasks, *plan.commits] if task.device == device]
    uses = [(buffer, at) for at, task in enumerate(tasks) for buffer in task.reads + task.writes]
    first, last = dict(reversed(uses)), dict(uses)
    sent = [buffer for task in plan.tasks if isinstance(task, Transfer) for buffer in task.sources]
    lasting = {*plan.fetches, *sent}
    changes = [0] * (len(tasks) + 1)
    for buffer in {*first, *plan.feeds, *plan.variables.values()}:
        if buffer.device == device and buffer.role != "status":
            temporary = buffer.role == "temporary"
            changes[first[buffer] if temporary else 0] += buffer.nbytes
            changes[last[buffer] + 1 if temporary and buffer not in lasting else -1] -= (
                buffer.nbytes
            )
    return dict(zip(tasks, itertools.accumulate(changes), strict=False))


def _name(task: Task) -> str:
    """For example "h: matmul, add, relu"."""
    if isinstance(task, Commit):
        return "commit"
    if isinstance(task, Transfer):
        source = task.sources[0]
        what = "a tensor" if source.value is None else name_of(source.value)
        return f"transfer of {what} from {source.device}"
    nodes = task.nodes[::-1]
    work = [node for node in nodes if node.op.kind not in (Kind.VIEW, Kind.FORMULA)] or nodes
    ops = list(dict.fromkeys(map(_op_name, sorted(work, key=_lightness))))
    listed = ", ".join([*ops[:_MOST_NAMED], *["…"] * (len(ops) > _MOST_NAMED)])
    listed += f" ({task.function.library})" if isinstance(task, LibraryCall) else ""
    labels = dict.fromkeys(y.label for node in nodes for y in node.outputs if y.label)
    return f"{', '.join(labels)}: {listed}" if labels else listed


def _op_name(node: Node) -> str:
    """Every product is compiled as a contraction, so it goes by the function that was called."""
    return (node.op.kind is Kind.CONTRACTION and node.origin.call) or node.op.name
