"""Schedules: functions from the number of steps taken to a factor on the learning rate.

They are part of the graph, so a rate that changes at every step compiles once.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from nbflow import ops
from nbflow.ops.core.tensor import Tensor
from nbflow.optim.settings import setting

Schedule = Callable[[Tensor], Tensor]
"""Takes a float64 scalar, which is 0 in the first step."""


def linear(steps: int, end: float = 0.0) -> Schedule:
    """From 1 to `end` in a straight line over `steps` steps, and then `end`.

    >>> steps = nf.constant([0, 1, 2, 3, 4], "float64")
    >>> nf.run(nf.optim.linear(4)(steps)).round(3).tolist()
    [1.0, 0.75, 0.5, 0.25, 0.0]
    """
    return _blend(steps, end, lambda done: 1 - done)


def cosine(steps: int, end: float = 0.0) -> Schedule:
    """From 1 to `end` along half a cosine wave over `steps` steps, and then `end`.

    >>> steps = nf.constant([0, 1, 2, 3, 4], "float64")
    >>> nf.run(nf.optim.cosine(3)(steps)).round(3).tolist()
    [1.0, 0.75, 0.25, 0.0, 0.0]
    """
    return _blend(steps, end, lambda done: (1 + ops.cos(math.pi * done)) / 2)


def exponential(factor: float, steps: int = 1, staircase: bool = False) -> Schedule:
    """Multiplies the rate by `factor` every `steps` steps: smoothly, or else in jumps.

    >>> steps = nf.constant([0, 1, 2, 3, 4], "float64")
    >>> nf.run(nf.optim.exponential(0.5, 2, staircase=True)(steps)).round(3).tolist()
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    base, period = setting("factor", factor, positive=True), setting("steps", steps, positive=True)
    return lambda step: base ** (step // period if staircase else step / period)


def warmup(steps: int, then: Schedule | None = None) -> Schedule:
    """From 1/`steps` up to 1 over the first `steps` steps. The schedule `then` follows.

    >>> steps = nf.constant([0, 1, 2, 3, 4], "float64")
    >>> nf.run(nf.optim.warmup(2, then=nf.optim.linear(2))(steps)).round(3).tolist()
    [0.5, 1.0, 1.0, 0.5, 0.0]
    """
    length = setting("steps", steps)

    def factor(step: Tensor) -> Tensor:
        return ops.where(step < length, (step + 1) / length, then(step - length) if then else 1)

    return factor


def _blend(steps: int, end: float, remaining: Schedule) -> Schedule:
    length, last = setting("steps", steps, positive=True), setting("end", end)
    return lambda step: last + (1 - last) * remaining(ops.minimum(step / length, 1))
