"""What every library function on a GPU has, and the handles through which it is called."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from nbflow.compiler.buffers import Buffer
from nbflow.compiler.libraries import Form, LibraryFunction
from nbflow.compiler.tasks import LibraryCall, Task
from nbflow.ir.types import FLOAT32, UINT8, DType

T = TypeVar("T")


class Handles:
    """The libraries of one back end, on the stream on which it records its graphs."""

    def __init__(self, context: Any, stream: Any) -> None:
        self.context, self.stream = context, stream
        self.plans: dict[Hashable, Any] = {}
        """What libraries have planned, the least recently used first."""
        self.declined: set[LibraryFunction] = set()
        self._opened: dict[Callable[[Handles], Any], Any] = {}

    def of(self, open_library: Callable[[Handles], T]) -> T:
        """A library's handle. It is opened when it is first needed, because that takes time."""
        if open_library not in self._opened:
            with self.context:
                self._opened[open_library] = open_library(self)
        return self._opened[open_library]


class Hardware(NamedTuple):
    """What decides whether a library gets an op."""

    multiprocessors: int
    capability: tuple[int, int]
    precision: str
    handles: Handles | None
    """`None` if there is no card, and the code is only generated."""

    def form(self, dtype: DType) -> Form:
        """That of the operands and the result of a product."""
        return Form(narrow=self.precision == "bfloat16" and dtype == FLOAT32)

    def has_tensor_cores_for(self, dtype: DType) -> bool:
        return self.precision != "float32" and dtype == FLOAT32


@dataclass(frozen=True)
class CudaFunction(LibraryFunction):
    """A function that launches its own kernels, which a CUDA graph records."""

    def workspace_bytes(self, call: LibraryCall, handles: Handles | None) -> int:
        return 0

    def tasks(self, call: LibraryCall, handles: Handles | None) -> Sequence[Task]:
        """The call, ready to be launched."""
        workspace = Buffer((self.workspace_bytes(call, handles),), UINT8, call.device)
        return [dataclasses.replace(call, workspace=[workspace])]

    def launch(self, call: LibraryCall, handles: Handles, pointers: list[int]) -> None:
        """Start it on `handles.stream`. `pointers` are to the inputs, outputs and workspace."""
        raise NotImplementedError


def launcher(
    call: LibraryCall, handles: Handles, addresses: Mapping[Buffer, int]
) -> Callable[[], None]:
    """What starts a call whose buffers are at `addresses`."""
    assert isinstance(call.function, CudaFunction)
    operands = call.inputs + call.outputs
    pointers = [addresses[x.buffer] + x.offset * x.buffer.dtype.itemsize for x in operands]
    pointers += [addresses[buffer] for buffer in call.workspace]
    return functools.partial(call.function.launch, call, handles, pointers)
