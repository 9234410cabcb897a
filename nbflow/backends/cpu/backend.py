"""The `cpu` back end: it compiles tasks, and writes them into a table for the native engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nbflow.backends.cpu import engine
from nbflow.backends.cpu.functions import ROW_SLOTS, compiled, compiling_ahead, printed
from nbflow.backends.cpu.jit import Library
from nbflow.backends.cpu.processor import Processor, host_processor
from nbflow.backends.cpu.target import CpuTarget
from nbflow.backends.host_memory import HostMemory
from nbflow.backends.protocol import Segment
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.target import Target
from nbflow.compiler.tasks import Branch, Commit, Copy, Launch, Repeat, Scatter, Task, Transfer
from nbflow.ir.types import Array

_CHUNK_SLOTS = 12_000
"""The least work, about 2 us, that is worth handing to another thread."""

_LONG_SLOTS = 150_000_000
"""About 25 ms. A segment that is estimated to take longer can be stopped on its way."""

_CHUNKS_PER_THREAD = 8
_COPY_PIECE = 32 * 1024


class CpuBackend(HostMemory):
    """Runs tasks as compiled code on `threads` cores. A segment is one call of the engine."""

    def __init__(self, threads: int, processor: Processor | None = None) -> None:
        self._processor = processor or host_processor()
        self._pool = engine.Pool(threads)
        self.target: Target = CpuTarget(self._processor)

    def runs(self, task: Task) -> bool:
        if isinstance(task, Transfer):
            return all(source.device.startswith("cpu") for source in task.sources)
        # A `While` is left to the runtime, so that one that never ends can be interrupted.
        native = type(task) in (Launch, Scatter, Copy, Commit, Repeat, Branch)
        return native and all(map(self.runs, task.children))

    def source(self, task: Task) -> str | None:
        if not isinstance(task, Launch | Scatter):
            return None
        return printed(task, self._processor)[0].module("kernel")

    def load(self, tasks: Sequence[Task], arrays: Mapping[Buffer, Array]) -> Segment:
        writer = _TableWriter(self._processor, self._pool.threads, arrays)
        with compiling_ahead(tasks, self._processor, self._pool.threads - 1):
            engine.library()  # kernels link against it
            long = writer.write(tasks) > _LONG_SLOTS
        return writer.table.finish(Library(writer.objects.values()), self._pool, long=long)


class _TableWriter:
    def __init__(self, processor: Processor, threads: int, arrays: Mapping[Buffer, Array]) -> None:
        self._processor, self._threads, self._arrays = processor, threads, arrays
        self.table = engine.Table()
        self.objects: dict[str, bytes] = {}

    def write(self, tasks: Sequence[Task]) -> float:
        """Add the rows of `tasks`. Returns the time of the stoppable ones, in a core's slots."""
        return sum(map(self._task, tasks))

    def _task(self, task: Task) -> float:
        table = self.table
        match task:
            case Launch():
                return self._call(task, task.kernel.buffers)
            case Scatter():
                return self._call(task, task.reads)
            case Commit(status=status):
                abort = table.call("if_faulted", [self._address(status)])
                self.write(task.launches)
                self._copy(task)
                table.never_stop_after(abort)
                table.jump(abort, len(table))
                return 0  # so that a segment which only commits is never stopped
            case Copy():
                return self._copy(task)
            case Repeat():
                return task.count * (self._loop(task) + ROW_SLOTS)
        assert isinstance(task, Branch)
        skip_first = table.call("if_false", [self._address(task.predicate)])
        slots = self.write(task.if_true)
        skip_second = table.call("always", [])
        table.jump(skip_first, len(table))
        slots = max(slots, self.write(task.if_false))
        table.jump(skip_second, len(table))
        return slots

    def _loop(self, task: Repeat) -> float:
        """Returns the time of one iteration."""
        table, stop = self.table, task.stop
        count = [self._address(stop.buffer) + 8 * stop.offset] if stop else []
        skip = table.call("if_zero", count) if stop else None
        first, slots = len(table), self.write(task.body)
        table.jump(table.call("again_until" if stop else "again", [0, *count], task.count), first)
        if skip is not None:
            table.jump(skip, len(table))
        return slots

    def _call(self, task: Launch | Scatter, buffers: list[Buffer]) -> float:
        name, code, tiles, slots = compiled(task, self._processor)
        self.objects[name] = code
        pointers = {number: b.pointer for number, b in enumerate(buffers) if b.pointer}
        for left, (number, pointer) in enumerate(pointers.items(), -len(pointers)):
            self.table.call("fill_in", [self._address(pointer), -2 * left + number])
        return self._row(name, list(map(self._address, buffers)), tiles, slots)

    def _copy(self, task: Copy) -> float:
        pieces = [
            (self._address(target) + at, self._address(source) + at, min(_COPY_PIECE, size - at))
            for source, target in zip(task.sources, task.targets, strict=True)
            for size in [source.nbytes]
            for at in range(0, size, _COPY_PIECE)
        ]
        if not pieces:
            return 0
        words = [word for piece in pieces for word in piece]
        return self._row("copy", words, len(pieces), sum(piece[2] for piece in pieces) / 8)

    def _row(self, function: str, args: list[int], tiles: int, slots: float) -> float:
        chunks = self._chunks(tiles, slots)
        self.table.call(function, args, tiles, chunks)
        return ROW_SLOTS + slots / min(chunks, self._threads)

    def _chunks(self, tiles: int, slots: float) -> int:
        most = min(tiles, int(slots // _CHUNK_SLOTS), self._threads * _CHUNKS_PER_THREAD)
        if self._threads == 1 or most < 2:
            return 1
        return most if most < self._threads else most - most % self._threads

    def _address(self, buffer: Buffer) -> int:
        return self._arrays[buffer].ctypes.data
