"""Finding stretches of a sequence that repeat, such as stacked layers or an unrolled loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LONGEST_PERIOD = 600
_LEAST_SAVED = 12
"""Folding fewer items than this away would hide more than it clears up."""


class Repeat(NamedTuple):
    """A stretch of `period` elements that occurs `rounds` times, and could start `slack` later."""

    start: int
    period: int
    rounds: int
    slack: int


def find_repeats(signatures: Sequence[int], sizes: Sequence[int]) -> list[Repeat]:
    """Repeats that do not overlap, in order. `sizes` tells how many items each element holds."""
    if sum(sizes) <= _LEAST_SAVED:
        return []
    codes, before = np.array(signatures), np.cumsum([0, *sizes])

    def worthwhile(start: np.ndarray, stop: np.ndarray, period: int) -> np.ndarray:
        saved = before[stop] - before[np.minimum(start + period, stop)]
        rounds = (stop - start) // period
        return (rounds >= 2) & (saved >= _LEAST_SAVED * np.where(rounds == 2, 2, 1))

    candidates = []
    for period in range(1, min(len(codes) // 2, _LONGEST_PERIOD) + 1):
        starts, stops = _runs(codes[:-period] == codes[period:])
        long = stops - starts >= period
        starts, stops = starts[long], stops[long] + period
        keep = worthwhile(starts, stops, period)
        candidates += [(a, b, period) for a, b in zip(starts[keep], stops[keep], strict=True)]

    # What leaves the least to draw comes first, and keeps its place.
    candidates.sort(key=lambda c: (before[c[0] + c[2]] - before[c[1]], c[2]))
    free = np.ones(len(codes), bool)
    found = []
    for start, stop, period in candidates:
        starts, stops = (edge + start for edge in _runs(free[start:stop]))
        keep = worthwhile(starts, stops, period)
        for first, last in zip(starts[keep].tolist(), stops[keep].tolist(), strict=True):
            found.append(Repeat(first, period, *divmod(last - first, period)))
            free[first:last] = False
    return sorted(found)


def _runs(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of true flags starts and stops."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges[::2], edges[1::2]
