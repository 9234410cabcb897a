"""The processor for which code is generated."""

from __future__ import annotations

import functools
from typing import NamedTuple

import llvmlite.binding as llvm


class Processor(NamedTuple):
    """LLVM's name and features for a processor, with the size and number of its vectors."""

    name: str
    features: str
    vector_bytes: int
    registers: int
    triple: str = llvm.get_process_triple()
    """The architecture and the operating system, which sets the calling convention."""


def is_x86(triple: str = llvm.get_process_triple()) -> bool:
    """Whether code for `triple` is x86-64, as in a Python that an Arm machine emulates."""
    return triple.startswith("x86_64")


@functools.cache
def host_processor() -> Processor:
    """The processor that this process runs on."""
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on Apple silicon, where the name implies them
        features = llvm.FeatureMap()
    width = 64 if features.get("avx512f") else 32 if features.get("avx2") else 16
    registers = 16 if is_x86() and width < 64 else 32
    return Processor(llvm.get_host_cpu_name(), features.flatten(), width, registers)
