"""Sending a large host array to a card.

The driver stages ordinary memory with one thread, at a fraction of what the bus can carry. Here
several threads each fill a piece of pinned memory, from which the card then reads.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import cupyx
import numpy as np

from nbflow.ir.types import Array

_PIECE, _THREADS = 4 << 20, 8

LARGE = _PIECE * _THREADS
"""Bytes from which this pays."""

_LEAST_PIECE = 256 << 10
"""A smaller one is not worth waking a thread for."""

Send = Callable[[int, Array], None]
"""`send(offset, piece)` has to return only when the card has the piece."""

_in_use = threading.Lock()


@functools.cache
def _lanes() -> tuple[ThreadPoolExecutor, Array]:
    pinned = cupyx.empty_pinned((_THREADS, _PIECE), np.uint8)
    return ThreadPoolExecutor(_THREADS, "nbflow-upload"), pinned


def upload_in_pieces(data: Array, send: Send) -> None:
    """Send a contiguous array."""
    flat = data.reshape(-1).view(np.uint8)
    _send_all(flat.size, 1, lambda piece, part: np.copyto(piece, flat[part]), send)


def upload_rows(data: Array, rows: Array, send: Send) -> None:
    """Send `data[rows]`. The array is contiguous and not empty, and the rows are in range."""
    table = data.reshape(len(data), -1).view(np.uint8)
    width = table.shape[1]

    def gather(piece: Array, part: slice) -> None:
        table.take(rows[part], 0, piece.reshape(-1, width), "clip")  # "raise" would copy twice

    if width <= _PIECE:
        return _send_all(len(rows), width, gather, send)
    for number, row in enumerate(rows):
        send(number * width, table[row])


def _send_all(count: int, width: int, fill: Callable[[Array, slice], None], send: Send) -> None:
    """Send `count` items of `width` bytes. `fill(piece, part)` writes some of them to a piece."""
    span = min(max(-(-count // _THREADS), _LEAST_PIECE // width), _PIECE // width)

    def lane(first: int, own: Array) -> None:
        for start in range(first, count, span * _THREADS):
            piece = own[: min(span, count - start) * width]
            fill(piece, slice(start, start + span))
            send(start * width, piece)

    with _in_use:
        threads, pinned = _lanes()
        lanes = zip(range(0, count, span), pinned, strict=False)
        others = [functools.partial(lane, *each) for each in lanes]
        running = [threads.submit(other) for other in others[1:]]
        try:
            others[0]()
        finally:
            wait(running)  # after an interrupt too, since they write to memory that may be freed
        for each in running:
            each.result()
