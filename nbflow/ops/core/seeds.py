"""The random stream that is used while a graph is built: initial weights and the keys of draws."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from nbflow.ir.errors import GraphError

_seed = 0
_generator: np.random.Generator | None = None


def seed(n: int) -> None:
    """Restart the stream behind initialisers, dropout and random draws. It starts at seed 0."""
    global _seed, _generator
    _seed, _generator = checked(n), None


def checked(n: int) -> int:
    """A user's seed."""
    if not isinstance(n, int | np.integer) or n < 0:
        raise GraphError(f"A seed is a whole number from 0 up, but {n!r} was given.")
    return int(n)


def generator() -> np.random.Generator:
    """The stream."""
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
