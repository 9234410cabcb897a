"""Reading the `axis` arguments of ops."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from nbflow.ir.graph import Value
from nbflow.ir.habits import misfit
from nbflow.ir.messages import shape_error


def one_axis(op: str, x: Value, axis: Any, rank: int | None = None) -> int:
    """`axis` counted from the front. `rank` is that of the result, where the op adds axes."""
    rank = x.ndim if rank is None else rank
    if not hasattr(axis, "__index__") or not -rank <= operator.index(axis) < rank:
        remedy = f"Use an axis from {-rank} to {rank - 1}." if rank else "A scalar has no axes."
        raise shape_error(f"{op} needs an axis {axis!r}", [x], remedy)
    return operator.index(axis) % rank


def several_axes(op: str, x: Value, axis: Any, rank: int | None = None) -> tuple[int, ...]:
    """An axis, a sequence of axes, or `None` for all, counted from the front and in their order."""
    if axis is None:
        return tuple(range(x.ndim))
    if isinstance(axis, Value):
        remedy = "An axis is a Python int. To compare two tensors, use nf.maximum or nf.minimum."
        raise misfit(f"{op} was given a tensor as its axis", remedy)
    given = axis if isinstance(axis, Iterable) else [axis]
    axes = tuple(one_axis(op, x, each, rank) for each in given)
    if len(set(axes)) != len(axes):
        raise shape_error(f"{op} needs different axes, not {axis}", [x], "Name each axis once.")
    return axes
