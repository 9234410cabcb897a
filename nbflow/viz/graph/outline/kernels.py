"""From a compiled plan to its outline: one item for each task, which lists what was fused."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from nbflow.compiler.buffers import BFLOAT16, Buffer
from nbflow.compiler.plan import Plan
from nbflow.compiler.tasks import (
    Commit,
    Copy,
    HostCall,
    LibraryCall,
    Repeat,
    Scatter,
    Task,
    Transfer,
)
from nbflow.ir import dims
from nbflow.ir.graph import Kind, Node
from nbflow.ir.messages import counted
from nbflow.ir.origin import Origin
from nbflow.runtime.session import Session
from nbflow.support.units import show_bytes
from nbflow.viz.graph.diagram import Diagram
from nbflow.viz.graph.outline.outline import Block, Item, Link, Role

_MOST_LISTED = 6
_MOST_UNGROUPED = 30
"""Kernels reach across scopes, so only a long plan is sorted into blocks."""
_SOURCES: dict[str, Role] = {"feed": "feed", "variable": "variable"}
_UNWRITTEN = (Kind.VIEW, Kind.FORMULA, Kind.CHECK)
"""Kinds of node that a kernel has for nothing."""


class PlanOutline:
    """The outline of a plan. The names come from `written`, the outline of the user's graph."""

    def __init__(self, plan: Plan, written: Block, fetches: Sequence[str]) -> None:
        self.root = Block()
        self.items: dict[Task, Item] = {}
        self._plan = plan
        self._kernels: dict[str, Task] = {}
        self._written = by_stamp(written)
        self._writers: dict[Buffer, Item] = {}
        self._parts: dict[Buffer, list[Task]] = {}
        """The kernels into which one was cut, each of which writes a part of a buffer."""
        self._order = itertools.count()
        self._read(plan.tasks, None)
        for buffer, name in zip(plan.fetches, fetches, strict=False):
            result = self._add("fetch", name, Origin(), self.root, buffer.device)
            result.name, result.links, result.fetched = name, self._links([buffer]), True
        for commit in plan.commits:
            self._read_commit(commit)

    def sources(self, session: Session) -> dict[str, Callable[[], str | None]]:
        """For each generated kernel, a function that gives its code."""
        devices = session.setup.devices
        return {
            name: partial(devices[task.device].backend.source, task)
            for name, task in self._kernels.items()
        }

    def show_totals(self, diagram: Diagram) -> None:
        arenas = self._plan.arenas.items()
        memory = ", ".join(f"{show_bytes(arena.nbytes)} on {name}" for name, arena in arenas)
        diagram.totals.append(f"Working memory: {memory}.")

    def _read(self, tasks: Sequence[Task], loop: Block | None) -> None:
        for task in tasks:
            origin = task.nodes[0].origin if task.nodes else Origin()
            grouped = len(tasks) > _MOST_UNGROUPED
            block = loop or (self.root.enter(origin.role, origin.scope) if grouped else self.root)
            if isinstance(task, Transfer):  # the arrow from the other device stands for it
                for source, target in zip(task.sources, task.targets, strict=True):
                    self._writers[target] = self._link(source).source
            elif task.bodies:
                times = f" x{task.count}" if isinstance(task, Repeat) else ""
                inside = block.add(task.nodes[0].op.name + times)
                self._read(task.children, inside)
                self.items[task] = self.items[task.children[-1]]  # it is timed as a whole
            else:
                self._read_task(task, origin, block)

    def _read_commit(self, commit: Commit) -> None:
        """A box for the copies, and one for each kernel that updates variables in place."""
        for launch in commit.launches:
            variables = [self._link(buffer) for buffer in launch.writes if _is_shown(buffer)]
            self._read_task(launch, Origin(role="update"), self.root)
            kernel = self.items[commit] = self.items[launch]
            kernel.details, kernel.nbytes = ("update in place",), 0
            for variable in variables:
                variable.source.links.append(Link(kernel, variable.shape, flow="write"))
        if commit.targets or not commit.kernels:
            item = self._add("update", "commit", Origin(), self.root, commit.device)
            item.links = self._links(commit.sources)
            item.details = (counted(len(commit.targets), "variable"),)
            self.items[commit] = item

    def _read_task(self, task: Task, origin: Origin, block: Block) -> None:
        links = self._links(filter(_is_shown, dict.fromkeys(task.reads)))
        kind = "NumPy" if isinstance(task, HostCall) else type(task).__name__.lower()
        kind = task.function.library if isinstance(task, LibraryCall) else kind
        item = self.items[task] = self._add("kernel", kind, origin, block, task.device)
        if not isinstance(task, HostCall | LibraryCall | Copy | Scatter):
            item.what = f"kernel {len(self._kernels) + 1}"
            self._kernels[item.what] = task
        ops = Counter(dict(self._ops(sorted(task.nodes, key=_when))).values())
        listed = [name if count == 1 else f"{name} x{count}" for name, count in ops.items()]
        rest = len(listed) - _MOST_LISTED
        item.details = (*listed[:_MOST_LISTED], *[f"and {rest} more"] * (rest > 0))
        item.details += ("stores bfloat16",) * any(b.dtype == BFLOAT16 for b in task.writes)
        item.links, item.nbytes = links, sum(b.nbytes for b in task.writes if _is_shown(b))
        self._writers |= dict.fromkeys(task.writes, item)
        for buffer in dict.fromkeys(task.writes):
            earlier = [] if buffer in task.reads else self._parts.get(buffer, [])
            self._parts[buffer] = [*(part for part in earlier if part.nodes == task.nodes), task]

    def _ops(self, nodes: Sequence[Node]) -> Iterator[tuple[object, str]]:
        """The user's ops that these nodes are parts of. One op may have expanded into many."""
        for node in nodes:
            origin = node.origin
            if node.op.kind not in _UNWRITTEN or len(nodes) == 1:
                name = "grad of " * (origin.role == "gradient") + (origin.call or node.op.name)
                yield (origin.stamp, origin.role), name

    def _links(self, buffers: Iterable[Buffer]) -> list[Link]:
        links = []
        for buffer in buffers:
            others = (self.items[part] for part in self._parts.get(buffer, [])[:-1])
            links += [*(Link(x, buffer.shape, buffer.value) for x in others), self._link(buffer)]
        return links

    def _link(self, buffer: Buffer) -> Link:
        if buffer not in self._writers:
            origin = Origin() if buffer.value is None else buffer.value.node.origin
            role = _SOURCES.get(buffer.role, "constant")
            item = self._writers[buffer] = self._add(role, role, origin, self.root, buffer.device)
            item.details = (dims.show(buffer.shape),) if buffer.shape else ()
            known = self._written.get(origin.stamp)
            item.name, item.nbytes = known.name if known else "", buffer.nbytes
        return Link(self._writers[buffer], buffer.shape, buffer.value)

    def _add(self, role: Role, what: str, origin: Origin, block: Block, device: str) -> Item:
        item = Item(role, what, origin, next(self._order), block, device=device)
        block.children.append(item)
        return item


def by_stamp(outline: Block) -> Mapping[int, Item]:
    """The item of each of the user's nodes. A gradient has the stamp of its forward node."""
    items = sorted(outline.items(), key=lambda item: item.origin.role == "forward")
    return {item.origin.stamp: item for item in items if item.values}


def _when(node: Node) -> tuple[int, int]:
    """The order in which the user would compute it. Gradients run backwards."""
    role, stamp = node.origin.role, node.origin.stamp
    return ("forward", "gradient", "update").index(role), -stamp if role == "gradient" else stamp


def _is_shown(buffer: Buffer) -> bool:
    """Whether a buffer is drawn. The status and the tokens of checks are not."""
    return buffer.role != "status" and (buffer.role != "constant" or buffer.value is not None)
