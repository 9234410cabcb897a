"""The Python side of `engine.ll`: its functions, its worker threads and its tables."""

from __future__ import annotations

import ctypes
import functools
import os
import string
import sys
import threading
import weakref
from collections.abc import Sequence
from importlib import resources
from queue import SimpleQueue
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from nbflow.backends.cpu.jit import Library, object_code
from nbflow.backends.cpu.processor import Processor, host_processor, is_x86
from nbflow.backends.protocol import Segment
from nbflow.ir.types import Array
from nbflow.support.interrupts import raise_if_stopped, uninterrupted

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
# Most Arm cores do nothing for `yield`, but `isb` takes about as long as x86's `pause`.
_ARM = {"pause": "isb", "flush_on": "", "flush_off": ""}

# Places in a pool, in words and in lines. `engine.ll` has the layout.
_LINE = 8
_WORKERS = 2
_STOP, _BEGUN, _ENDED, _NEVER = range(2 * _LINE, 2 * _LINE + 4)
_FIRST_WORKER = 3

_NAP = 0.02
"""Seconds between two looks at whether a long table should stop."""

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def source(processor: Processor) -> str:
    """`engine.ll`, filled in for a processor."""
    template = resources.files(__package__).joinpath("engine.ll").read_text("utf-8")
    return string.Template(template).substitute(_X86 if is_x86(processor.triple) else _ARM)


@functools.cache
def library() -> Library:
    """The engine's machine code. It stays loaded, because workers may be inside it at any time."""
    if sys.platform == "win32":
        offer_core = ctypes.windll.kernel32.SwitchToThread
    else:
        offer_core = ctypes.CDLL(None).sched_yield
    needs = {
        "nbflow_yield": offer_core,
        "PyThread_acquire_lock": ctypes.pythonapi.PyThread_acquire_lock,
        "PyThread_release_lock": ctypes.pythonapi.PyThread_release_lock,
    }
    for name, function in needs.items():
        llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    loaded = Library([object_code(source(host_processor()), host_processor())])
    llvm.add_symbol("nbflow_report", loaded.address("nbflow_report"))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))  # outlive the interpreter's clean-up
    return loaded


@functools.cache
def _function(name: str, arguments: int) -> Any:
    """An engine function. ctypes releases the GIL while it runs."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(library().address(name))


class Pool:
    """The threads of one CPU device, of which the caller's is the first."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        raw = np.zeros((threads + _FIRST_WORKER) * _LINE, np.int64)
        self._state = raw[-raw.ctypes.data // 8 % _LINE :]
        self.address = self._state.ctypes.data
        self._long: SimpleQueue[Segment | None] | None = None
        """The calls for the thread that takes the caller's place in long tables."""
        _pools.add(self)

    def start(self) -> None:
        """Start the workers, unless they are running. They end with the pool."""
        if self._state[_WORKERS] or self.threads == 1:
            return
        with uninterrupted():
            for worker in range(self.threads - 1):
                line, name = _FIRST_WORKER + worker, f"nbflow-cpu-{worker + 1}"
                self._state[line * _LINE + 1] = _held_lock()
                threading.Thread(None, _serve, name, (self._state, line), daemon=True).start()
            self._state[_WORKERS] = self.threads - 1
            weakref.finalize(self, _quit, self._state).atexit = False

    def run_stoppably(self, run: Segment) -> None:
        """Make a native call on another thread, so that this one can take an interrupt.

        Whatever is raised meanwhile sets the stop flag, and goes on once the call has returned.
        That thread is kept: a new one often lands on a worker's core, and stays for milliseconds.
        """
        self.start()
        ended, halt = threading.Lock(), _function("halt", 1)

        def work() -> None:
            run()
            self._state[_ENDED] += 1
            ended.release()

        try:
            with uninterrupted():
                if self._long is None:
                    calls = SimpleQueue[Segment | None]()
                    threading.Thread(None, _call_each, "nbflow-cpu-0", [calls], daemon=True).start()
                    weakref.finalize(self, calls.put, None).atexit = False
                    self._long = calls
                ended.acquire()
                self._long.put(work)
                self._state[_BEGUN] += 1
            while not ended.acquire(timeout=_NAP):
                raise_if_stopped()
        finally:
            halt(self.address)  # native, so that a second interrupt cannot cut it short

    def forget_threads(self) -> None:
        """A forked child has none of them. It starts its own for the next load or long table."""
        self._state[:], self._long = 0, None


def _after_fork() -> None:
    for pool in _pools:
        pool.forget_threads()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def _held_lock() -> int:
    """CPython's own locks need no GIL, and exist on every platform."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
    lock: int = allocate()
    ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
    return lock


def _serve(state: Array, line: int) -> None:
    _function("serve", 2)(state.ctypes.data, line)


def _call_each(calls: SimpleQueue[Segment | None]) -> None:
    while call := calls.get():
        call()
        del call  # it would keep the pool alive, whose end is this thread's


def _quit(state: Array) -> None:
    _function("quit", 1)(state.ctypes.data)


class Table:
    """A list of native calls with jumps between them, which the engine runs in one go."""

    def __init__(self) -> None:
        self._rows: list[tuple[str, Sequence[int], int, int]] = []
        self._targets: dict[int, int] = {}
        self._unstoppable: set[int] = set()

    def __len__(self) -> int:
        return len(self._rows)

    def call(self, function: str, args: Sequence[int], tiles: int = 1, chunks: int = 1) -> int:
        """Add a row, and return its number."""
        self._rows.append((function, args, tiles, chunks))
        return len(self._rows) - 1

    def jump(self, row: int, target: int) -> None:
        """Continue at `target` whenever the function of `row` returns true."""
        self._targets[row] = target

    def never_stop_after(self, row: int) -> None:
        """Once `row` has begun, the rows that have been added since all run to their end."""
        self._unstoppable.update(range(row + 1, len(self)))

    def finish(self, kernels: Library, pool: Pool, *, long: bool) -> Segment:
        """A callable that runs the table. Its functions are in `kernels` or the engine.

        Only a `long` one can be stopped on its way, which costs a switch of threads.
        """
        args = np.array([word for row in self._rows for word in row[1]], np.int64)
        table = np.zeros((len(self._rows), 6), np.int64)
        at = args.ctypes.data
        for number, (function, words, tiles, chunks) in enumerate(self._rows):
            address = kernels.address(function) or library().address(function)
            stop = pool.address + 8 * (_NEVER if number in self._unstoppable else _STOP)
            table[number] = address, at, tiles, chunks, self._targets.get(number, 0), stop
            at += 8 * len(words)
            if chunks > 1:
                pool.start()
        converted = map(ctypes.c_int64, (table.ctypes.data, len(table), pool.address))
        call = functools.partial(_function("run", 3), *converted)  # ints would double a call's time
        vars(call)["needs"] = args, table, kernels, pool  # it knows only their addresses
        if not long:
            return call
        loops = [row[0].startswith("again") for row in self._rows]
        counters = (table[loops, 1] - args.ctypes.data) // 8

        def stoppable() -> None:
            args[counters] = 0  # an earlier run may have stopped inside a loop
            pool.run_stoppably(call)

        return stoppable
