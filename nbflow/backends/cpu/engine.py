"""The Python side of `engine.ll`: its functions, its worker threads and its tables."""

from __future__ import annotations

import ctypes
import functools
import string
import threading
import weakref
from collections.abc import Sequence
from importlib import resources
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from nbflow.backends.cpu.jit import Library, object_code
from nbflow.backends.cpu.processor import host_processor, is_x86
from nbflow.backends.protocol import Segment
from nbflow.ir.types import Array

# x86 takes a hundred cycles over a subnormal float, and Adam's averages decay into that range. So
# results that small are flushed to zero while the engine runs.
_X86 = {
    "pause": "pause",
    "flush_on": """%mode_at = alloca i32
  call void asm sideeffect "stmxcsr ($0)", "r,~{memory}"(ptr %mode_at)
  %mode = load i32, ptr %mode_at
  %flushing = or i32 %mode, 32768
  store i32 %flushing, ptr %mode_at
  call void asm sideeffect "ldmxcsr ($0)", "r,~{memory}"(ptr %mode_at)""",
    "flush_off": """store i32 %mode, ptr %mode_at
  call void asm sideeffect "ldmxcsr ($0)", "r,~{memory}"(ptr %mode_at)""",
}
_ARM = {"pause": "yield", "flush_on": "", "flush_off": ""}

_LINE = 8
_WORKERS, _QUIT = 2, 3


@functools.cache
def library() -> Library:
    """The engine's machine code. It stays loaded, because workers may be inside it at any time."""
    for name in ("PyThread_acquire_lock", "PyThread_release_lock"):
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    template = resources.files(__package__).joinpath("engine.ll").read_text("utf-8")
    source = string.Template(template).substitute(_X86 if is_x86() else _ARM)
    loaded = Library([object_code(source, host_processor())])
    llvm.add_symbol("nbflow_report", loaded.address("nbflow_report"))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))  # outlive the interpreter's clean-up
    return loaded


def _function(name: str, arguments: int) -> Any:
    """An engine function. ctypes releases the GIL while it runs."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(library().address(name))


class Pool:
    """The threads of one CPU device, of which the caller's is the first."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        raw = np.zeros((threads + 2) * _LINE, np.int64)
        self._state = raw[-raw.ctypes.data // 8 % _LINE :]
        self.address = self._state.ctypes.data

    def start(self) -> None:
        """Start the workers, unless they are running. They end with the pool."""
        if self._state[_WORKERS] or self.threads == 1:
            return
        for line in range(2, self.threads + 1):
            self._state[line * _LINE + 1] = _held_lock()
            name = f"nbflow-cpu-{line - 1}"
            threading.Thread(None, _serve, name, (self._state, line), daemon=True).start()
        self._state[_WORKERS] = self.threads - 1
        weakref.finalize(self, _quit, self._state).atexit = False


def _held_lock() -> int:
    """CPython's own locks need no GIL, and exist on every platform."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
    lock: int = allocate()
    ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
    return lock


def _serve(state: Array, line: int) -> None:
    _function("serve", 2)(state.ctypes.data, line)


def _quit(state: Array) -> None:
    state[_QUIT] = 1
    _function("wake", 1)(state.ctypes.data)


class Table:
    """A list of native calls with jumps between them, which the engine runs in one go."""

    def __init__(self) -> None:
        self._rows: list[tuple[str, Sequence[int], int, int]] = []
        self._targets: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def call(self, function: str, args: Sequence[int], tiles: int = 1, chunks: int = 1) -> int:
        """Add a row, and return its number."""
        self._rows.append((function, args, tiles, chunks))
        return len(self._rows) - 1

    def jump(self, row: int, target: int) -> None:
        """Continue at `target` whenever the function of `row` returns true."""
        self._targets[row] = target

    def finish(self, kernels: Library, pool: Pool) -> Segment:
        """A callable that runs the table. Its functions are in `kernels` or the engine."""
        args = np.array([word for row in self._rows for word in row[1]], np.int64)
        table = np.zeros((len(self._rows), 5), np.int64)
        at = args.ctypes.data
        for number, (function, words, tiles, chunks) in enumerate(self._rows):
            address = kernels.address(function) or library().address(function)
            table[number] = address, at, tiles, chunks, self._targets.get(number, 0)
            at += 8 * len(words)
            if chunks > 1:
                pool.start()
        run = _function("run", 3)
        run.needs = args, table, kernels, pool  # they are known to it only by their addresses
        return functools.partial(run, table.ctypes.data, len(table), pool.address)
