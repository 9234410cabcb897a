"""Sliding windows, from which convolution and pooling are made."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbflow.ir import dims
from nbflow.ir.dims import Dim
from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Kind, Value
from nbflow.ir.index import Position
from nbflow.ir.messages import shape_error
from nbflow.ir.types import Array, Type
from nbflow.ops.core.batching import along_axes
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.families import composite
from nbflow.ops.shapes.slicing import pad_op, replaced, slice_along
from nbflow.ops.shapes.views import moveaxis, reshape


class Slide(NamedTuple):
    """How a window moves along one axis. `padding` is (before, after), or "same"."""

    size: Dim
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] | str = (0, 0)

    @property
    def reach(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    def border(self, length: Dim) -> tuple[Dim, Dim]:
        """The padding for an axis. "same" puts an odd element at the end."""
        if not isinstance(self.padding, str):
            return self.padding
        total = dims.larger((self.places(length) - 1) * self.stride + self.reach - length, 0)
        return total // 2, total - total // 2

    def places(self, length: Dim) -> Dim:
        """How many places the window takes on an axis."""
        if isinstance(self.padding, str):
            return (length + self.stride - 1) // self.stride
        return (length + sum(self.padding) - self.reach) // self.stride + 1


def slides(op: str, sizes: Sequence[Dim], stride: Any, dilation: Any, padding: Any) -> Any:
    """One `Slide` for each axis, from a user's arguments."""
    rank = len(sizes)
    paddings: list[Any]
    if isinstance(padding, str):
        if padding.lower() not in ("same", "valid"):
            raise GraphError(f'{op} takes numbers, "same" or "valid" as padding, not {padding!r}.')
        paddings = ["same" if padding.lower() == "same" else (0, 0)] * rank
    else:
        sides = (
            padding if isinstance(padding, Sequence) and len(padding) == rank else [padding] * rank
        )
        paddings = [per_axis(op, "padding", each, 2, least=0) for each in sides]
    steps, gaps = per_axis(op, "stride", stride, rank), per_axis(op, "dilation", dilation, rank)
    return tuple(map(Slide, sizes, steps, gaps, paddings))


def per_axis(op: str, name: str, given: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """One whole number for each of `rank` axes, from one for all or from one for each."""
    values = tuple(given) if np.iterable(given) else (given,) * rank
    if len(values) != rank or not all(hasattr(n, "__index__") and n >= least for n in values):
        raise GraphError(
            f"{op} needs as {name} a whole number from {least} up, or {rank} of them, but "
            f"{given!r} was given."
        )
    return tuple(map(operator.index, values))


def counts(op: str, x: Value, along: Sequence[Slide]) -> dims.Shape:
    """The number of windows on each of the last axes of `x`."""
    found = tuple(map(Slide.places, along, x.shape[2:]))
    if any(isinstance(n, int) and n < 1 for n in found):
        rule = f"{op} needs room for a window of {dims.show(slide.reach for slide in along)}"
        raise shape_error(rule, [x], "Add padding, or use a smaller window.")
    return found


def bordered(x: Tensor, along: Sequence[Slide], fill: float = 0) -> Tensor:
    """(N, C, ...) with the padding of each slide."""
    borders = [(0, 0), (0, 0), *map(Slide.border, along, x.shape[2:])]
    shape = tuple(n + a + b for n, (a, b) in zip(x.shape, borders, strict=True))
    starts = tuple(before for before, _ in borders)
    if shape == x.shape:
        return x
    return pad_op(x, starts=starts, steps=(1,) * x.ndim, shape=shape, fill=fill)


def windows(x: Tensor, along: Sequence[Slide]) -> Tensor:
    """(N, C, ...), already padded, as (N, C, *places, *window). Compiled, nothing is copied."""
    for axis, slide in enumerate(along, 2):
        x = windows_op(x, axis=axis, slide=slide._replace(padding=(0, 0)))
    return x


def _taps(slide: Slide, count: int) -> Array:
    return np.add.outer(
        np.arange(count) * slide.stride, np.arange(0, int(slide.reach), slide.dilation)
    )


def _locate(position: Position, source: tuple[int, ...], *, axis: int, slide: Slide) -> Position:
    return replaced(
        position[:-1], axis, position[axis] * slide.stride + position[-1] * slide.dilation
    )


windows_op: TensorOp = TensorOp(
    "windows",
    Kind.WINDOW,
    infer=lambda x, axis, slide: Type(
        (*replaced(x.shape, axis, slide.places(x.shape[axis])), slide.size), x.dtype
    ),
    reference=lambda x, axis, slide: np.moveaxis(
        x.take(_taps(slide, slide.places(x.shape[axis])), axis), axis + 1, -1
    ),
    scalar=_locate,
    batch=along_axes,
    vjp=lambda g, y, x, axis, slide: overlap_op(g, axis=axis, slide=slide, length=x.shape[axis]),
)
"""The windows along one axis. What is in each of them is a new last axis."""


def _overlap(x: Array, *, axis: int, slide: Slide, length: int) -> Array:
    result = np.zeros(replaced(x.shape[:-1], axis, length), x.dtype)
    for tap, places in enumerate(_taps(slide, x.shape[axis]).T):
        result[(slice(None),) * axis + (places,)] += x[..., tap]
    return result


def _expand_overlap(x: Tensor, *, axis: int, slide: Slide, length: int) -> Tensor:
    shape, count, size = x.shape[:-1], x.shape[axis], int(x.shape[-1])

    def placed(part: Tensor, start: int, step: int) -> Tensor:
        starts, steps = (
            replaced((0,) * len(shape), axis, start),
            replaced((1,) * len(shape), axis, step),
        )
        return pad_op(part, starts=starts, steps=steps, shape=replaced(shape, axis, length), fill=0)

    if slide.dilation == 1 and (size == slide.stride or count == 1):  # they lie side by side
        return placed(reshape(moveaxis(x, -1, axis + 1), replaced(shape, axis, count * size)), 0, 1)
    taps = (reshape(slice_along(x, len(shape), tap, 1), shape) for tap in range(size))
    parts = (placed(part, tap * slide.dilation, slide.stride) for tap, part in enumerate(taps))
    return functools.reduce(operator.add, parts)


overlap_op: TensorOp = composite(
    "overlap",
    infer=lambda x, axis, slide, length: Type(replaced(x.shape[:-1], axis, length), x.dtype),
    reference=_overlap,
    expand=_expand_overlap,
    vjp=lambda g, y, x, axis, slide, length: windows_op(g, axis=axis, slide=slide),
)
"""The reverse of `windows_op`: each window added back where it came from."""


def overlapped(x: Tensor, along: Sequence[Slide], shape: dims.Shape) -> Tensor:
    """The reverse of `windows(bordered(...))`, for an original of the given `shape`."""
    for axis, slide in reversed(list(enumerate(along, 2))):
        before, after = slide.border(shape[axis])
        bare = slide._replace(padding=(0, 0))
        x = overlap_op(x, axis=axis, slide=bare, length=shape[axis] + before + after)
        x = slice_along(x, axis, before, shape[axis])
    return x
