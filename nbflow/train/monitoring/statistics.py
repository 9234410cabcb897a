"""Layer statistics, and the warnings drawn from them: vanishing, exploding and dead units."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbflow.ir.types import Array

_VANISHED = 1e-4
"""A layer's gradient norm, as a share of the largest, below which it hardly learns."""

_EXPLODED = 1e3
"""A gradient norm over its weights' norm, or over its own earlier value, that is too large."""

_MOSTLY_DEAD = 0.6
"""Healthy ReLU layers are sparse too, but most of their units fire for some example."""


class Histogram(NamedTuple):
    """Counts in equal bins from `low` to `high`, over a few thousand evenly spread elements."""

    low: float
    high: float
    counts: tuple[int, ...]

    @property
    def edges(self) -> Array:
        """One more than there are bins. They are all equal if the elements are."""
        return np.linspace(self.low, self.high, len(self.counts) + 1)


class Statistics(NamedTuple):
    """The model as `step` saw it. Each dict is by layer or activation, from input to output."""

    step: int
    gradient_norms: dict[str, float]
    weight_norms: dict[str, float]
    update_ratios: dict[str, float]
    """The norm of the step's change over that of the weights. NaN where those are all zero."""
    dead: dict[str, float]
    """The share of an activation's units that are zero for the whole batch."""
    weights: dict[str, Histogram]
    gradients: dict[str, Histogram]
    activations: dict[str, Histogram]

    @classmethod
    def from_lists(cls, *fields: Any) -> Statistics:
        """The statistics that were written as JSON."""
        histograms = [
            {name: Histogram(low, high, tuple(counts)) for name, (low, high, counts) in f.items()}
            for f in fields[-3:]
        ]
        return cls._make([*fields[:-3], *histograms])


def next_due(statistics: Sequence[Statistics]) -> int:
    """The step to measure next. It depends on counts alone, so a resumed fit agrees."""
    if not statistics:
        return 0
    last = statistics[-1].step
    return last + min(max(last // 4, 10), 1000)


def flags_for(statistics: Sequence[Statistics]) -> list[str]:
    """A sentence or two for each thing that is wrong in the latest of `statistics`."""
    if not statistics:
        return []
    first, now = statistics[0], statistics[-1]
    return [*(list(_exploding(first, now)) or _vanishing(now)), *_dead(now)]


def _vanishing(now: Statistics) -> Iterator[str]:
    norms = now.gradient_norms
    largest = max(norms, key=norms.__getitem__)
    faint = [layer for layer, norm in norms.items() if norm < _VANISHED * norms[largest]]
    if faint:
        yield (
            f"Vanishing gradients in {_listed(faint)}: the norm is {norms[faint[0]]:.1g}, against "
            f"{norms[largest]:.1g} in {largest}. Try ReLU, normalisation or residual connections."
        )
    elif not norms[largest] and not now.step:
        yield "Vanishing gradients: all are zero, so nothing can learn. Start from random weights."


def _exploding(first: Statistics, now: Statistics) -> Iterator[str]:
    at_first = max(1.0, *first.gradient_norms.values())
    large = [
        layer
        for layer, norm in now.gradient_norms.items()
        if not math.isfinite(norm)
        or norm > _EXPLODED * at_first
        or (norm > _EXPLODED * max(now.weight_norms[layer], 1.0) and norm > at_first / 10)
    ]
    if large:
        yield (
            f"Exploding gradients in {_listed(large)}: the norm is "
            f"{now.gradient_norms[large[0]]:.1g}. Lower the learning rate, scale the data or the "
            "initial weights down, or clip the gradients."
        )


def _dead(now: Statistics) -> Iterator[str]:
    if dead := [name for name, share in now.dead.items() if share >= _MOSTLY_DEAD]:
        yield (
            f"Dead units in {_listed(dead)}: {now.dead[dead[0]]:.0%} are zero for the whole "
            "batch. Lower the learning rate, or try leaky_relu."
        )


def _listed(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
