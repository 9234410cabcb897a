"""Fetching several small arrays from a card with one wait.

A copy into ordinary memory waits for the card, which takes longer than the copy. Copies into pinned
memory are only queued.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from nbflow.backends.cuda.driver import Context, checked
from nbflow.backends.protocol import DeviceArray
from nbflow.ir.types import Array

SMALL = 16 << 10
"""The most bytes that are fetched in this way."""

_spare: list[int] = []
"""Pinned blocks whose owners have gone. Freeing one would wait for all work on its card."""


class Downloads:
    """A block of pinned memory, through which the arrays of one stream pass."""

    def __init__(self, context: Context, stream: Any) -> None:
        self._context, self._stream = context, stream
        try:
            self._address = _spare.pop()
        except IndexError:
            with context:
                self._address = int(checked(cu.cuMemHostAlloc(SMALL, cu.CU_MEMHOSTALLOC_PORTABLE)))
        weakref.finalize(self, _spare.append, self._address)
        self._bytes = np.ctypeslib.as_array((ctypes.c_uint8 * SMALL).from_address(self._address))

    def __call__(self, sources: Sequence[DeviceArray]) -> list[Array]:
        """New host arrays, once everything before has run. Together they are at most `SMALL`."""
        at, landed = 0, []
        with self._context:
            for source in sources:
                landed.append(np.ndarray(source.shape, source.dtype, self._bytes, at))
                if size := source.nbytes:
                    target = self._address + at
                    checked(cu.cuMemcpyAsync(target, source.data.ptr, size, self._stream))
                    at += size
            checked(cu.cuStreamSynchronize(self._stream))
        return [array.copy() for array in landed]
