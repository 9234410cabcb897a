"""Convolution, its transpose, and its gradient for the filters.

The three are the sums of one product, `images * filters * results`, over all but one factor. So
the gradient of each is the other two, to any order. Compiled, each is one contraction over sliding
windows, with the channels last in memory.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbflow.ir import dims
from nbflow.ir.dims import Shape
from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Value
from nbflow.ir.messages import name_of, shape_error
from nbflow.ir.types import Array, Type
from nbflow.ops.algebra.products import contract
from nbflow.ops.core.promotion import promote
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.sources import zeros
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.families import composite
from nbflow.ops.neural.windows import Slide, bordered, counts, per_axis, slides, windows
from nbflow.ops.shapes.slicing import pad_op, slice_along, slice_op
from nbflow.ops.shapes.views import flip, moveaxis

Slides = tuple[Slide, ...]

_PLACES, _TAPS = "xyz", "uvw"
"""Letters for the spatial axes. The others: n batch, g group, c input and o output channel."""


def require_channels_first(op: str, x: Value, rank: int) -> None:
    """Refuse what is not a batch of signals or images."""
    if x.ndim != rank + 2:
        layout = {1: "length", 2: "height, width"}.get(rank, "depth, height, width")
        remedy = "Add the missing axis, as in x[:, None] for one channel." * (x.ndim < rank + 2)
        if x.ndim <= rank:
            remedy = f"Reshape it, as in x.reshape(-1, 1, {layout}) for one channel."
        raise shape_error(f"{op} needs (batch, channels, {layout})", [x], remedy)


def _grouped(x: Any, axis: int, groups: int) -> Any:
    """An array or a tensor with its channels as (groups, channels of a group)."""
    return x.reshape((*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _merged(x: Any, axis: int) -> Any:
    return x.reshape((*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _padded(x: Array, along: Slides) -> Array:
    return np.pad(x, np.array([(0, 0), (0, 0), *map(Slide.border, along, x.shape[2:])]))


def _taps(along: Slides, shape: tuple[int, ...]) -> Iterator[tuple[Any, Any]]:
    """For each element of a filter: its index, and the part of the padded images that it meets."""
    for tap in np.ndindex(*(int(slide.size) for slide in along)):
        yield (
            (..., *tap),
            (
                ...,
                *(
                    slice(k * s.dilation, k * s.dilation + s.places(n) * s.stride, s.stride)
                    for k, s, n in zip(tap, along, shape[2:], strict=True)
                ),
            ),
        )


def _conv(x: Array, w: Array, *, along: Slides, groups: int) -> Any:
    images, filters = _grouped(_padded(x, along), 1, groups), _grouped(w, 0, groups)
    terms = (
        np.einsum("ngc...,goc->ngo...", images[part], filters[tap], optimize=True)
        for tap, part in _taps(along, x.shape)
    )
    return _merged(sum(terms), 1)


def _conv_transpose(y: Array, w: Array, *, along: Slides, groups: int, sizes: Any) -> Any:
    shape = (len(y), w.shape[1] * groups, *sizes)
    images = _grouped(_padded(np.zeros(shape, y.dtype), along), 1, groups)
    results, filters = _grouped(y, 1, groups), _grouped(w, 0, groups)
    for tap, part in _taps(along, shape):
        images[part] += np.einsum("ngo...,goc->ngc...", results, filters[tap], optimize=True)
    starts = (slide.border(n)[0] for slide, n in zip(along, sizes, strict=True))
    return _merged(images, 1)[..., *(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))]


def _conv_filters(x: Array, y: Array, *, along: Slides, groups: int) -> Any:
    images, results = _grouped(_padded(x, along), 1, groups), _grouped(y, 1, groups)
    filters = np.zeros((groups, results.shape[2], images.shape[2], *(int(s.size) for s in along)))
    at = _PLACES[: len(along)]
    for tap, part in _taps(along, x.shape):
        filters[tap] = np.einsum(f"ngc{at},ngo{at}->goc", images[part], results, optimize=True)
    return _merged(filters, 0)


def _patches(x: Tensor, along: Slides, groups: int) -> tuple[str, Tensor]:
    """Padded images as a view of their windows, and its letters."""
    places, taps = _PLACES[: len(along)], _TAPS[: len(along)]
    return f"ng{places}{taps}c", moveaxis(_grouped(windows(x, along), 1, groups), 2, -1)


def _correlated(x: Tensor, w: Tensor, filter_letters: str, along: Slides, groups: int) -> Tensor:
    letters, patches = _patches(x, along, groups)
    places, taps = _PLACES[: len(along)], _TAPS[: len(along)]
    y = contract(f"{letters},{filter_letters}{taps}->n{places}go", patches, _grouped(w, 0, groups))
    return moveaxis(_merged(y, len(along) + 1), -1, 1)


class _Phase(NamedTuple):
    """The elements `start`, `start + stride`, ... of one axis of a transposed convolution."""

    start: int
    taps: range
    """The elements of the filter that reach them."""
    slide: Slide
    """How those taps, flipped, go over the operand. Negative padding cuts it."""


def _phases(slide: Slide, length: int) -> Iterator[_Phase]:
    stride, dilation, before = slide.stride, slide.dilation, int(slide.border(length)[0])
    shared = math.gcd(stride, dilation)
    for start in range(min(stride, length)):
        meeting = (
            k for k in range(int(slide.size)) if (start + before - k * dilation) % stride == 0
        )
        for first in itertools.islice(meeting, 1):
            taps = range(first, int(slide.size), stride // shared)
            dense = Slide(len(taps), 1, dilation // shared)
            front = (taps[-1] * dilation - start - before) // stride
            needed = len(range(start, length, stride)) + int(dense.reach) - 1
            back = needed - front - int(slide.places(length))
            yield _Phase(start, taps, dense._replace(padding=(front, back)))


def _expand_transpose(y: Tensor, w: Tensor, *, along: Slides, groups: int, sizes: Any) -> Tensor:
    """With a stride of 2, the even and the odd elements of the result meet different taps.

    So each such phase is a convolution of its own, with stride 1, and nothing is multiplied by 0.
    """
    shape, parts = (y.shape[0], w.shape[1] * groups, *sizes), []
    for phases in itertools.product(*map(_phases, along, sizes)):
        starts, taps, dense = zip(*phases, strict=True)
        own = slice_op(
            w,
            starts=(0, 0, *(each.start for each in taps)),
            steps=(1, 1, *(each.step for each in taps)),
            shape=(*w.shape[:2], *map(len, taps)),
        )
        part = _correlated(_refitted(y, dense), flip(own, range(2, w.ndim)), "gco", dense, groups)
        steps = (1, 1, *(slide.stride for slide in along))
        parts.append(pad_op(part, starts=(0, 0, *starts), steps=steps, shape=shape, fill=0))
    return functools.reduce(operator.add, parts) if parts else zeros(shape, y.dtype)


def _refitted(x: Tensor, along: Slides) -> Tensor:
    """`bordered` for padding that may be negative."""
    sides: list[Any] = [slide.padding for slide in along]
    x = bordered(x, [Slide(1, padding=(max(front, 0), max(back, 0))) for front, back in sides])
    for axis, (front, back) in enumerate(sides, 2):
        x = slice_along(x, axis, max(-front, 0), x.shape[axis] + min(front, 0) + min(back, 0))
    return x


def _expand_filters(x: Tensor, y: Tensor, *, along: Slides, groups: int) -> Tensor:
    letters, patches = _patches(bordered(x, along), along, groups)
    places, taps = _PLACES[: len(along)], _TAPS[: len(along)]
    w = contract(f"{letters},ngo{places}->g{taps}co", patches, _grouped(y, 1, groups))
    return _merged(moveaxis(w, (-1, -2), (1, 2)), 0)


def _infer_conv(x: Value, w: Value, *, along: Slides, groups: int) -> Type:
    name = f"conv{len(along)}d"
    if dims.agree(x.shape[1], w.shape[1] * groups) is None or w.shape[0] % groups != 0:
        raise shape_error(
            f"{name} needs filters of shape (outputs, channels / groups, ...) with groups={groups}",
            [x, w],
            f"Give {name_of(w)} {x.shape[1] // groups} input channels, and outputs that the groups "
            "can share. If the channels are last, move them with nf.moveaxis(x, -1, 1).",
        )
    return Type((x.shape[0], w.shape[0], *counts(name, x, along)), x.dtype)


def _infer_transpose(y: Value, w: Value, *, along: Slides, groups: int, sizes: Shape) -> Type:
    name = f"conv_transpose{len(along)}d"
    if dims.agree(y.shape[1], w.shape[0]) is None or w.shape[0] % groups != 0:
        rule = (
            f"{name} needs filters of shape (channels, outputs / groups, ...) with groups={groups}"
        )
        raise shape_error(rule, [y, w], f"Give {name_of(w)} {y.shape[1]} rows.")
    if any(isinstance(n, int) and n < 1 for n in sizes + y.shape[2:]):
        raise shape_error(f"{name} needs a result that is not empty", [y, w], "Use less padding.")
    return Type((y.shape[0], w.shape[1] * groups, *sizes), y.dtype)


conv_op: TensorOp = composite(
    "conv",
    infer=_infer_conv,
    reference=_conv,
    expand=lambda x, w, along, groups: _correlated(bordered(x, along), w, "goc", along, groups),
    vjp=lambda g, y, x, w, **attrs: (
        conv_transpose_op(g, w, sizes=x.shape[2:], **attrs),
        conv_filters_op(x, g, **attrs),
    ),
)

conv_transpose_op: TensorOp = composite(
    "conv_transpose",
    infer=_infer_transpose,
    reference=_conv_transpose,
    expand=_expand_transpose,
    vjp=lambda g, x, y, w, sizes, **attrs: (conv_op(g, w, **attrs), conv_filters_op(g, y, **attrs)),
)

conv_filters_op: TensorOp = composite(
    "conv_filters",
    infer=lambda x, y, along, groups: Type(
        (y.shape[1], x.shape[1] // groups, *(slide.size for slide in along)), x.dtype
    ),
    reference=_conv_filters,
    expand=_expand_filters,
    vjp=lambda g, w, x, y, **attrs: (
        conv_transpose_op(y, g, sizes=x.shape[2:], **attrs),
        conv_op(x, g, **attrs),
    ),
)


def _operands(name: str, rank: int, x: Any, w: Any, groups: int) -> tuple[Tensor, Tensor, int]:
    x, w = promote(name, [x, w], "float")
    require_channels_first(name, x, rank)
    if w.ndim != x.ndim or not all(isinstance(n, int) and n for n in w.shape[2:]):
        rule = f"{name} needs filters with two axes for channels and {rank} of a fixed size"
        raise shape_error(rule, [x, w])
    return x, w, per_axis(name, "groups", groups, 1)[0]


def _convolve(
    rank: int, x: Any, w: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """A convolution over `rank` axes, with a user's arguments."""
    x, w, groups = _operands(name := f"conv{rank}d", rank, x, w, groups)
    return conv_op(x, w, along=slides(name, w.shape[2:], stride, dilation, padding), groups=groups)


def _convolve_transposed(
    rank: int, x: Any, w: Any, stride: Any, padding: Any, extra: Any, dilation: Any, groups: int
) -> Tensor:
    """A transposed convolution over `rank` axes, with a user's arguments."""
    x, w, groups = _operands(name := f"conv_transpose{rank}d", rank, x, w, groups)
    along, sizes = slides(name, w.shape[2:], stride, dilation, padding), []
    extras = per_axis(name, "output_padding", extra, rank, least=0)
    for slide, n, more in zip(along, x.shape[2:], extras, strict=True):
        if more >= slide.stride or (more and slide.padding == "same"):
            raise GraphError(f'{name} needs an output_padding below its stride; 0 with "same".')
        full = (n - 1) * slide.stride + slide.reach + more
        sizes.append(n * slide.stride if slide.padding == "same" else full - sum(slide.padding))
    return conv_transpose_op(x, w, sizes=tuple(sizes), along=along, groups=groups)


def conv2d(
    x: Any, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor:
    """The cross-correlation of images (N, C, H, W) with filters (O, C / groups, KH, KW).

    `padding` is a number, one for each axis, a (before, after) for each, "same" or "valid".

    >>> nf.conv2d(nf.ones((1, 3, 8, 8)), nf.ones((16, 3, 3, 3)), stride=2, padding=1).shape
    (1, 16, 4, 4)
    """
    return _convolve(2, x, w, stride, padding, dilation, groups)


def conv1d(
    x: Any, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor:
    """The cross-correlation of signals (N, C, L) with filters (O, C / groups, K).

    >>> nf.run(nf.conv1d([[[1.0, 2.0, 4.0]]], [[[-1.0, 1.0]]])).tolist()
    [[[1.0, 2.0]]]
    """
    return _convolve(1, x, w, stride, padding, dilation, groups)


def conv_transpose2d(
    x: Any,
    w: Any,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv2d`: it enlarges (N, C, H, W), by filters (C, O / groups, KH, KW).

    >>> nf.conv_transpose2d(nf.ones((1, 16, 4, 4)), nf.ones((16, 3, 2, 2)), stride=2).shape
    (1, 3, 8, 8)
    """
    return _convolve_transposed(2, x, w, stride, padding, output_padding, dilation, groups)


def conv_transpose1d(
    x: Any,
    w: Any,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv1d`, which enlarges (N, C, L). Filters are (C, O / groups, K).

    >>> nf.run(nf.conv_transpose1d([[[1.0, 2.0]]], [[[1.0, 1.0]]], stride=2)).tolist()
    [[[1.0, 1.0, 2.0, 2.0]]]
    """
    return _convolve_transposed(1, x, w, stride, padding, output_padding, dilation, groups)
