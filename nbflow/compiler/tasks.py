"""The tasks that a plan is made of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from nbflow.compiler.buffers import Buffer, Strided
from nbflow.compiler.kernels.kernel import Access, Kernel
from nbflow.compiler.libraries import LibraryFunction
from nbflow.ir.graph import Node
from nbflow.ir.scalar import Scalar


@dataclass(eq=False)
class Task:
    """Work on one device. It writes into buffers that it is given, and allocates nothing."""

    device: str
    nodes: tuple[Node, ...]
    """What it computes, the last result first. Their origins name the user's lines."""

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for task in self.children for buffer in task.reads]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for task in self.children for buffer in task.writes]

    @property
    def bodies(self) -> list[list[Task]]:
        """The lists of tasks inside a loop or a branch."""
        return []

    @property
    def children(self) -> list[Task]:
        return [task for body in self.bodies for task in body]

    @property
    def checks(self) -> bool:
        """Whether it may report a failed check."""
        return any(task.checks for task in self.children)

    @property
    def work(self) -> int:
        """Roughly, how many scalar operations it performs."""
        if self.bodies:
            return sum(task.work for task in self.children)
        return sum(buffer.size for buffer in self.reads)


@dataclass(eq=False)
class Launch(Task):
    """A generated kernel."""

    kernel: Kernel

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(code.payload.buffer for code in self.kernel.loads))

    @property
    def writes(self) -> list[Buffer]:
        return [code.payload.buffer for code in self.kernel.stores]

    @property
    def checks(self) -> bool:
        return any(buffer.role == "status" for buffer in self.kernel.buffers)

    @property
    def work(self) -> int:
        return self.kernel.work


@dataclass(eq=False)
class LibraryCall(Task):
    """A function that is not generated from the graph, such as one of cuBLAS's or cuDNN's."""

    function: LibraryFunction
    inputs: list[Strided]
    outputs: list[Strided]
    workspace: list[Buffer] = field(default_factory=list)
    """Scratch memory, which the target adds. It is planned and charged like any other buffer."""

    @property
    def reads(self) -> list[Buffer]:
        return [operand.buffer for operand in self.inputs]

    @property
    def writes(self) -> list[Buffer]:
        return [*(operand.buffer for operand in self.outputs), *self.workspace]

    @property
    def work(self) -> int:
        return self.function.work


@dataclass(eq=False)
class Scatter(Task):
    """`table[rows[i]] += updates[i]` in place, or `=`, for each i in order. Rows are clamped.

    The buffers are row-major, and none is empty. `rows` is int64.
    """

    table: Buffer
    rows: Buffer
    updates: Buffer
    add: bool

    @property
    def reads(self) -> list[Buffer]:
        return [self.table, self.rows, self.updates]

    @property
    def writes(self) -> list[Buffer]:
        return [self.table]


@dataclass(eq=False)
class Copy(Task):
    """Copy the bytes of each source to its target. No target is also a source."""

    sources: list[Buffer]
    targets: list[Buffer]

    @property
    def reads(self) -> list[Buffer]:
        return self.sources

    @property
    def writes(self) -> list[Buffer]:
        return self.targets


@dataclass(eq=False)
class Commit(Copy):
    """The copy of new values into their variables: all of it, or none if `status` holds a fault."""

    status: Buffer
    kernels: list[Kernel] = field(default_factory=list)
    """Updates that are written in place. None reads what another part of the commit writes."""

    @property
    def launches(self) -> list[Launch]:
        return [Launch(self.device, self.nodes, kernel) for kernel in self.kernels]

    @property
    def reads(self) -> list[Buffer]:
        return [*self.sources, *(buffer for launch in self.launches for buffer in launch.reads)]

    @property
    def writes(self) -> list[Buffer]:
        return [*self.targets, *(buffer for launch in self.launches for buffer in launch.writes)]


@dataclass(eq=False)
class Transfer(Copy):
    """A copy from other devices to this one."""


@dataclass(eq=False)
class HostCall(Task):
    """The NumPy `reference` rule of `nodes[0]`, run in Python."""

    inputs: list[Buffer]
    outputs: list[Buffer]

    @property
    def reads(self) -> list[Buffer]:
        return self.inputs

    @property
    def writes(self) -> list[Buffer]:
        return self.outputs


@dataclass(eq=False)
class Repeat(Task):
    """Run `body` `count` times."""

    count: int
    body: list[Task]
    stop: Strided | None = field(default=None, kw_only=True)
    """The true count, if `count` is only its bound. It is an int64 that no kernel writes."""

    @property
    def reads(self) -> list[Buffer]:
        return [self.stop.buffer, *super().reads] if self.stop else super().reads

    @property
    def bodies(self) -> list[list[Task]]:
        return [self.body]

    @property
    def work(self) -> int:
        return self.count * super().work


@dataclass(eq=False)
class Conditional(Task):
    """Control flow that depends on the bool in `predicate`."""

    predicate: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return [self.predicate, *super().reads]


@dataclass(eq=False)
class Branch(Conditional):
    """Run one of two bodies."""

    if_true: list[Task]
    if_false: list[Task]

    @property
    def bodies(self) -> list[list[Task]]:
        return [self.if_true, self.if_false]


@dataclass(eq=False)
class While(Conditional):
    """Run `test`, which writes the predicate, and then `body`, for as long as it holds."""

    test: list[Task]
    body: list[Task]

    @property
    def bodies(self) -> list[list[Task]]:
        return [self.test, self.body]


def walk(tasks: Iterable[Task]) -> Iterator[Task]:
    """The tasks, and all those inside them."""
    for task in tasks:
        yield task
        yield from walk(task.children)


def with_buffers(part: Any, replacement: Callable[[Buffer, Buffer], Buffer]) -> Any:
    """A task, or a part of one, on other buffers."""

    def move(code: Scalar) -> Scalar:
        if isinstance(code.payload, Access):
            code.payload = code.payload._replace(buffer=with_buffers(code.payload[0], replacement))
        return code

    if isinstance(part, Buffer):
        return replacement(part, part)
    if isinstance(part, Strided):
        return part._replace(buffer=with_buffers(part.buffer, replacement))
    if isinstance(part, Kernel):
        return Kernel(part.outer, part.inner, tuple(part.rewritten(move).values()))
    if isinstance(part, list):
        return [with_buffers(item, replacement) for item in part]
    if isinstance(part, Task):
        fields = {name: with_buffers(item, replacement) for name, item in vars(part).items()}
        return replace(part, **fields)
    return part
