"""From LLVM text to machine code in this process."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable

import llvmlite.binding as llvm

from nbflow.backends import code_cache
from nbflow.backends.cpu.processor import Processor, host_processor


def _new_machine(processor: Processor) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, opt=2, jit=True)


_idle_machines: defaultdict[Processor, list[llvm.TargetMachine]] = defaultdict(list)
"""A machine serves one thread at a time."""


def _new_context() -> llvm.ContextRef:
    """Types and constants stay in their context, so each module gets one that dies with it."""
    if llvm.llvm_version_info < (16,):
        # llvmlite 0.44 offers the type `ptr` only by a global switch, which would break numba.
        return llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))
    return llvm.create_context()


def object_code(source: str, processor: Processor) -> bytes:
    """An object file for an LLVM module. Several threads can compile at once."""

    def build() -> bytes:
        idle = _idle_machines[processor]
        try:
            machine = idle.pop()
        except IndexError:
            machine = _new_machine(processor)
        # The layout also says how symbols are spelled: macOS puts "_" before each.
        header = (
            f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
        )
        with llvm.parse_assembly(header + source, _new_context()) as module:
            module.verify()
            code = _emit_object(machine, module)
        idle.append(machine)
        return code

    return code_cache.cached(f"{llvm.llvm_version_info} {processor}\n{source}", build)


def _emit_object(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """`machine.emit_object(module)`, without the one lock that llvmlite holds for every call.

    LLVM needs none where threads share neither a machine nor a context.
    """
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as error:
        buffer = library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    library.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


class Library:
    """Object files, linked and loaded. The code is unloaded when this is no longer referred to."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        # The collector might finalise a context of its own before the engine that is in it.
        empty = llvm.parse_assembly("", llvm.get_global_context())
        self._engine = llvm.create_mcjit_compiler(empty, _new_machine(host_processor()))
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        """Where a function is, or 0 if it is not here."""
        return int(self._engine.get_function_address(function))


def _unlock_llvm() -> None:
    """A thread that was compiling at a fork does not exist in the child, to release the lock."""
    llvm.ffi.lib._lock._lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_unlock_llvm)
