"""Buffers: the values of a plan that exist in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from nbflow.ir.graph import Value
from nbflow.ir.index import Index, combine, row_major
from nbflow.ir.types import FLOAT32, Array, DType

BFLOAT16: DType = np.dtype("uint16")
"""The upper half of a float32. Only buffers have this type: arithmetic on it is in float32."""


@dataclass(eq=False)
class Buffer:
    """Dense memory on one device. Variables and the status live outside any plan."""

    shape: tuple[int, ...]
    dtype: DType
    device: str
    role: Literal["temporary", "feed", "constant", "variable", "status"] = "temporary"
    value: Value | None = None
    """What it holds, or is on the way to."""
    contents: Array | None = None
    """For a constant."""
    strides: tuple[int, ...] = ()
    """Row-major, unless only kernels touch the buffer."""
    pointer: Buffer | None = None
    """For a feed that may be left in the caller's array, the int64 that says where it is."""

    def __post_init__(self) -> None:
        self.strides = self.strides or row_major(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def element_type(self) -> DType:
        """The type in which kernels compute with its elements."""
        return FLOAT32 if self.dtype == BFLOAT16 else self.dtype

    def address(self, position: Sequence[Index]) -> Index:
        return combine(zip(position, self.strides, strict=True))


class Strided(NamedTuple):
    """An array inside a buffer, as a library sees it. Everything is counted in elements."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def whole(buffer: Buffer) -> Strided:
        return Strided(buffer, 0, buffer.shape, buffer.strides)
