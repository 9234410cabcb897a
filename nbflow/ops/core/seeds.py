"""`nf.seed`, and the generator behind initial weights and the keys of random ops."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from nbflow.ir.errors import GraphError

_seed = 0
_generator: np.random.Generator | None = None


def seed(n: int) -> None:
    """Restart the stream behind initialisers, dropout and random draws. It starts at seed 0.

    >>> nf.seed(1)
    >>> first = nn.Dense(2, 2).weight.initial
    >>> nf.seed(1)
    >>> np.array_equal(first, nn.Dense(2, 2).weight.initial)
    True
    """
    global _seed, _generator
    _seed, _generator = checked(n), None


def checked(n: int) -> int:
    """`n` as a seed, refused unless it is a whole number from 0 up."""
    if not isinstance(n, int | np.integer) or n < 0:
        raise GraphError(f"A seed is a whole number from 0 up, but {n!r} was given.")
    return int(n)


def generator() -> np.random.Generator:
    """The NumPy generator that initialisers and random ops draw from while a graph is built."""
    global _generator
    if _generator is None:
        _generator = np.random.default_rng(_seed)
    return _generator


@contextmanager
def derived(name: str) -> Iterator[None]:
    """Use a stream that depends only on the seed and `name`, as each run of a cell does."""
    global _seed, _generator
    outside = _seed, _generator
    _generator = np.random.default_rng([_seed, zlib.crc32(name.encode())])
    try:
        yield
    finally:
        _seed, _generator = outside
