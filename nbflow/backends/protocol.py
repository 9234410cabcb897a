"""What the runtime asks of a back end. There is one instance for each virtual device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from nbflow.compiler.buffers import Buffer
from nbflow.compiler.target import Target
from nbflow.compiler.tasks import Task
from nbflow.ir.types import Array

DeviceArray: TypeAlias = Any
"""A NumPy or a CuPy array. The runtime only slices, views and reshapes it."""

Segment: TypeAlias = Callable[[], object]
"""Runs some tasks in one go, which Python cannot interrupt."""


class Backend(Protocol):
    """Calls on one back end take effect in the order in which they are made.

    They come from any thread, but from one at a time. Other back ends may be at work meanwhile.
    """

    target: Target

    asynchronous: bool
    """Whether a segment may return before it has run."""

    def allocate(self, nbytes: int) -> DeviceArray:
        """Aligned bytes, which go back to the system when unused; or a `MemoryError`."""

    def upload(self, target: DeviceArray, source: Array) -> None:
        """Copy a host array of the same shape and type, which the caller may then change."""

    def download(self, source: DeviceArray) -> Array:
        """A new host array, once everything before it has run."""

    def download_all(self, sources: Sequence[DeviceArray]) -> list[Array]:
        """`download` of each of one or more arrays, which may be quicker together."""

    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        """Copy an array of this kind of back end. If it is another device's, it is finished."""

    def runs(self, task: Task) -> bool:
        """Whether `task` can be part of a segment. If not, the runtime drives it from Python."""

    def load(self, tasks: Sequence[Task], arrays: Mapping[Buffer, DeviceArray]) -> Segment:
        """Generate and bind code for `tasks`. The caller keeps `arrays` alive."""

    def source(self, task: Task) -> str | None:
        """The code that is generated for `task`, for people to read, if there is any."""

    def synchronize(self) -> None:
        """Wait until everything has run."""
