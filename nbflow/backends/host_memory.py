"""Allocating and copying arrays, for the back ends that compute in the host's memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbflow.ir.types import Array

CACHE_LINE = 64


class HostMemory:
    """The memory methods of `Backend` on NumPy arrays. Each has finished when it returns."""

    asynchronous = False

    def allocate(self, nbytes: int) -> Array:
        raw = np.empty(nbytes + CACHE_LINE, np.uint8)
        start = -raw.ctypes.data % CACHE_LINE
        return raw[start : start + nbytes]

    def upload(self, target: Array, source: Array) -> None:
        target[...] = source

    copy = upload

    def download(self, source: Array) -> Array:
        return source.copy()

    def download_all(self, sources: Sequence[Array]) -> list[Array]:
        return [source.copy() for source in sources]

    def synchronize(self) -> None:
        """There is never anything to wait for."""
