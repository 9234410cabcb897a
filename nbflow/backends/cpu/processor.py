"""The processor for which code is generated."""

from __future__ import annotations

import functools
import platform
from typing import NamedTuple

import llvmlite.binding as llvm


class Processor(NamedTuple):
    """LLVM's name and features for a processor, with the size and number of its vectors."""

    name: str
    features: str
    vector_bytes: int
    registers: int


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


@functools.cache
def host_processor() -> Processor:
    """The processor that this process runs on."""
    features = llvm.get_host_cpu_features()
    width = 64 if features.get("avx512f") else 32 if features.get("avx2") else 16
    registers = 16 if is_x86() and width < 64 else 32
    return Processor(llvm.get_host_cpu_name(), features.flatten(), width, registers)
