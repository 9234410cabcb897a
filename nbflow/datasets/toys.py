"""Small synthetic data sets to plot. Each has `n` examples, a fifth of them for testing."""

from __future__ import annotations

import numpy as np

from nbflow.datasets.splits import Dataset, train_test_split
from nbflow.ir.errors import GraphError
from nbflow.ir.types import Array


def spirals(n: int = 1000, classes: int = 2, noise: float = 0.02, seed: int = 0) -> Dataset:
    """Points (n, 2) on arms that wind round each other in the unit circle, and their arm (n,).

    >>> nf.datasets.spirals(100).train_x.shape
    (80, 2)
    """
    if classes < 1:
        raise GraphError(f"spirals needs at least one class, but classes is {classes}.")
    rng = _generator(n, noise, seed)
    arm, radius = np.arange(n, dtype=np.int64) % classes, rng.uniform(0.1, 1, n)
    angle = 2 * np.pi * (radius + arm / classes)
    return _split(_noisy(radius[:, None] * _on_circle(angle), noise, rng), arm, seed)


def moons(n: int = 1000, noise: float = 0.1, seed: int = 0) -> Dataset:
    """Points (n, 2) on two half circles that reach into each other, and their half (n,).

    >>> nf.datasets.moons(100).test_y.shape
    (20,)
    """
    rng = _generator(n, noise, seed)
    half, upper = np.arange(n, dtype=np.int64) % 2, _on_circle(rng.uniform(0, np.pi, n))
    points = np.where(half[:, None], (1, 0.5) - upper, upper)
    return _split(_noisy(points, noise, rng), half, seed)


def sine(n: int = 1000, noise: float = 0.1, seed: int = 0) -> Dataset:
    """Inputs (n, 1) from -pi to pi, and their noisy sines (n, 1).

    >>> nf.datasets.sine(100).train_y.shape
    (80, 1)
    """
    rng = _generator(n, noise, seed)
    x = rng.uniform(-np.pi, np.pi, (n, 1)).astype(np.float32)
    return _split(x, _noisy(np.sin(x), noise, rng), seed)


def _generator(n: int, noise: float, seed: int) -> np.random.Generator:
    if not isinstance(n, int | np.integer) or n < 5 or not noise >= 0:
        raise GraphError(f"n is a whole number from 5 up and noise from 0 up, not {n} and {noise}.")
    return np.random.default_rng(seed)


def _on_circle(angle: Array) -> Array:
    return np.stack([np.cos(angle), np.sin(angle)], 1)


def _noisy(values: Array, noise: float, rng: np.random.Generator) -> Array:
    return rng.normal(values, noise).astype(np.float32)


def _split(x: Array, y: Array, seed: int) -> Dataset:
    return train_test_split(x, y, len(x) // 5, seed)
