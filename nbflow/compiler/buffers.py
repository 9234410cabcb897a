"""Buffers: the values of a plan that exist in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from nbflow.ir.graph import Value
from nbflow.ir.index import Index, combine, row_major
from nbflow.ir.types import Array, DType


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

    def __post_init__(self) -> None:
        self.strides = self.strides or row_major(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def address(self, position: Sequence[Index]) -> Index:
        return combine(zip(position, self.strides, strict=True))
