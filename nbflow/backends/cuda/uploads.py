"""Sending a large host array to a card.

The driver stages ordinary memory with one thread, at a fraction of what the bus can carry. Here
several threads each fill a piece of pinned memory, from which the card then reads.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cupyx
import numpy as np

from nbflow.ir.types import Array

_PIECE, _THREADS = 4 << 20, 8

LARGE = 4 * _PIECE
"""Bytes from which this pays."""

_in_use = threading.Lock()


@functools.cache
def _pinned() -> Array:
    return cupyx.empty_pinned((_THREADS, _PIECE), np.uint8)


def upload_in_pieces(data: Array, send: Callable[[int, Array], None]) -> None:
    """`send(offset, piece)` has to return only when the card has the piece."""
    flat = data.reshape(-1).view(np.uint8)

    def lane(number: int, own: Array) -> None:
        for offset in range(number * _PIECE, flat.size, _PIECE * _THREADS):
            piece = own[: flat.size - offset]
            piece[:] = flat[offset : offset + _PIECE]
            send(offset, piece)

    with _in_use, ThreadPoolExecutor(_THREADS, "nbflow-upload") as threads:
        list(threads.map(lane, range(_THREADS), _pinned()))
