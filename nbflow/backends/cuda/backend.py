"""The `gpu` back end. CuPy holds the memory, and a segment is one launch of a CUDA graph."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver as cu

from nbflow.backends.cuda import downloads, uploads
from nbflow.backends.cuda.cards import Card
from nbflow.backends.cuda.codegen import nvrtc
from nbflow.backends.cuda.codegen.launches import Grid
from nbflow.backends.cuda.codegen.routines import WrittenCall, calls_for
from nbflow.backends.cuda.driver import Context, Library, checked, owned_by
from nbflow.backends.cuda.graphs import Recorder
from nbflow.backends.cuda.libraries.function import Handles
from nbflow.backends.cuda.schedule import all_grids, schedule
from nbflow.backends.cuda.target import CudaTarget, Loop
from nbflow.backends.protocol import DeviceArray, Segment
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.target import Target
from nbflow.compiler.tasks import Branch, Commit, Copy, Launch, LibraryCall, Repeat, Scatter, Task
from nbflow.ir.types import Array

_SMALL_UPLOAD = 1 << 20

_NATIVE = (Launch, LibraryCall, WrittenCall, Scatter, Copy, Commit, Repeat, Loop, Branch)

_BRANCHES_FROM = 12080
"""The first driver whose graphs have a conditional node with two bodies: CUDA 12.8."""

_libraries: weakref.WeakValueDictionary[tuple[int, bool, str], Library] = (
    weakref.WeakValueDictionary()
)
"""By architecture, exactness and entry point. Graphs keep theirs loaded, and `_recent` more."""

_recent: deque[Library] = deque(maxlen=64)


class CudaBackend:
    """One stream on one card. `part` is a range of its multiprocessors, such as (0, 0.25).

    It compiles on `cores` of the host's.
    """

    asynchronous = True

    def __init__(
        self,
        card: Card,
        priority: int = 0,
        part: tuple[float, float] | None = None,
        precision: str = "float32",
        cores: int = 2,
    ) -> None:
        self._card, self._exact, self._cores = card, precision != "bfloat16", cores
        self._context = Context(card.number, part)
        self._stream = self._context.stream(priority)
        self._recording = self._context.stream(priority)
        self._small_downloads = downloads.Downloads(self._context, self._stream)
        self._handles = Handles(self._context, self._recording)
        # The whole card sets the tiles, so that a share changes no bit of a result.
        self.target: Target = CudaTarget(
            card.multiprocessors, precision, self._handles, card.capability
        )

    def allocate(self, nbytes: int) -> DeviceArray:
        with cupy.cuda.Device(self._card.number):
            try:
                memory = cupy.cuda.Memory(max(nbytes, 1))  # not CuPy's pool, which would keep it
            except cupy.cuda.runtime.CUDARuntimeError as error:
                raise MemoryError(str(error)) from None
            return cupy.ndarray((nbytes,), np.uint8, cupy.cuda.MemoryPointer(memory, 0))

    def upload(self, target: DeviceArray, source: Array) -> None:
        # The driver reads pinned memory after the call has returned. A copy is never pinned.
        small = target.nbytes <= _SMALL_UPLOAD
        data = np.array(source, target.dtype, order="C", copy=small or None)
        if data.nbytes < uploads.LARGE:
            return self._move(target.data.ptr, data.ctypes.data, data.nbytes, wait=not small)

        def send(offset: int, piece: Array) -> None:
            self._move(target.data.ptr + offset, piece.ctypes.data, piece.nbytes, wait=True)

        with self._context:
            uploads.upload_in_pieces(data, send)

    def download(self, source: DeviceArray) -> Array:
        result = np.empty(source.shape, source.dtype)
        self._move(result.ctypes.data, source.data.ptr, result.nbytes, wait=True)
        return result

    def download_all(self, sources: Sequence[DeviceArray]) -> list[Array]:
        if sum([source.nbytes for source in sources]) <= downloads.SMALL:
            return self._small_downloads(sources)
        return list(map(self.download, sources))

    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        self._move(target.data.ptr, source.data.ptr, target.nbytes, wait=False)

    def synchronize(self) -> None:
        with self._context:
            checked(cu.cuStreamSynchronize(self._stream))

    def runs(self, task: Task) -> bool:
        # A `While` is left to the runtime, so that one that never ends can be interrupted.
        if type(task) is Branch and checked(cu.cuDriverGetVersion()) < _BRANCHES_FROM:
            return False
        native = type(task) in _NATIVE
        return native and all(map(self.runs, task.children))

    def source(self, task: Task) -> str | None:
        if not isinstance(task, Launch | WrittenCall | Scatter):
            return None
        return calls_for(task, self._card.multiprocessors)[0].routine.source

    def load(self, tasks: Sequence[Task], arrays: Mapping[Buffer, DeviceArray]) -> Segment:
        addresses = {
            b: array.data.ptr for b, array in arrays.items() if b.device == tasks[0].device
        }
        stages = schedule(tasks, addresses, self._card.multiprocessors)
        with self._context:
            libraries = self._loaded(list(all_grids(stages)))
            kernels = {name: library.kernels[name] for name, library in libraries.items()}
            recorder = Recorder(self._context, self._recording, kernels, addresses, self._handles)
            return _Graph(recorder.executable(stages), self._context, self._stream, libraries)

    def _loaded(self, grids: list[Grid]) -> dict[str, Library]:
        kind = self._context.architecture, self._exact
        found = {grid.name: _libraries.get((*kind, grid.name)) for grid in grids}
        missing = (grid for grid in grids if not found[grid.name])
        for module in nvrtc.build(missing, *kind, self._cores):
            library = Library(*module)
            _recent.append(library)
            for name in module.names:
                found[name] = _libraries[*kind, name] = library
        return {name: library for name, library in found.items() if library}

    def _move(self, target: int, source: int, nbytes: int, *, wait: bool) -> None:
        with self._context:
            if nbytes:
                checked(cu.cuMemcpyAsync(target, source, nbytes, self._stream))
            if wait:
                checked(cu.cuStreamSynchronize(self._stream))


class _Graph:
    def __init__(self, executable: Any, context: Context, stream: Any, code: object) -> None:
        self._executable = owned_by(self, cu.cuGraphExecDestroy, executable)
        self._context, self._stream, self._code = context, stream, code

    def __call__(self) -> None:
        with self._context:
            checked(cu.cuGraphLaunch(self._executable, self._stream))
