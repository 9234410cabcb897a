"""Converters for ONNX's convolution and pooling, over one to three axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nbflow import ops
from nbflow.formats.onnx.importing.converters.indexing import positions
from nbflow.formats.onnx.importing.converters.layers import per_channel
from nbflow.formats.onnx.protocol import UnsupportedError, chosen
from nbflow.ir.dims import Dim
from nbflow.ir.graph import Rule
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.neural.convolution import conv_op, conv_transpose_op
from nbflow.ops.neural.pooling import avg_pool_op, max_pool_op
from nbflow.ops.neural.windows import Slide, bordered, slides, windows

Ints = Sequence[int]
Slides = tuple[Slide, ...]

_AUTOMATIC = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


def _slides(
    x: Tensor, sizes: Sequence[Dim], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> Slides:
    rank = len(sizes)
    if rank > 3:
        raise UnsupportedError("windows of more than three axes are unsupported")
    padding: Any = list(zip(pads[:rank], pads[rank:], strict=True)) or 0
    padding = "same" if chosen("auto_pad", auto_pad, _AUTOMATIC) else padding
    along: Slides = slides("The window", sizes, strides or 1, dilations or 1, padding)
    if auto_pad != "SAME_LOWER":
        return along
    borders = map(Slide.border, along, x.shape[2:])
    return tuple(
        _with_border(s, after, before) for s, (before, after) in zip(along, borders, strict=True)
    )


def _with_border(slide: Slide, before: Dim, after: Dim) -> Slide:
    if not (isinstance(before, int) and isinstance(after, int)):
        raise UnsupportedError("this padding is unsupported for an axis of dynamic size")
    return slide._replace(padding=(before, after))


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + per_channel(bias, y)


def _conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    along = _slides(x, w.shape[2:], auto_pad, pads, strides, dilations)
    return _biased(conv_op(x, w, along=along, groups=group), bias)


def _conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """ConvTranspose. What is wanted beyond the reach of the last window is zeros."""
    along, sizes, zeros = [], [], [(0, 0), (0, 0)]
    same = chosen("auto_pad", auto_pad, _AUTOMATIC)
    for a, slide in enumerate(_slides(x, w.shape[2:], "NOTSET", pads, strides, dilations)):
        n, extra = x.shape[2 + a], output_padding[a] if output_padding else 0
        full = (n - 1) * slide.stride + slide.reach + extra
        if output_shape or same:
            spare = full - (output_shape[a - x.ndim + 2] if output_shape else n * slide.stride)
            half = max(spare, 0) // 2 if isinstance(spare, int) else spare // 2
            upper = auto_pad == "SAME_UPPER" or (isinstance(spare, int) and spare < 0)
            slide = _with_border(slide, *((half, spare - half) if upper else (spare - half, half)))
        before, after = map(int, slide.border(n))
        beyond = max(extra - after, 0)
        along.append(_with_border(slide, before, max(after - extra, 0)))
        sizes.append(full - before - after - beyond)
        zeros.append((0, beyond))
    y = conv_transpose_op(x, w, sizes=tuple(sizes), along=tuple(along), groups=group)
    return _biased(ops.pad(y, zeros), bias)


def _rounded_up(along: Slides) -> Slides:
    """More padding at the end, so that a last, partial window counts if it starts inside."""
    widened = []
    for slide in along:
        before, after = map(int, slide.padding)
        after = max(after, min(after + slide.stride - 1, int(slide.reach) - 1))
        widened.append(_with_border(slide, before, after))
    return tuple(widened)


def _pooling(pool: Rule) -> Rule:
    """The converter for a pooling op. Each `pool` takes the attributes that concern it."""

    def convert(
        x: Tensor,
        *,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
        count_include_pad: int = 0,
        p: int = 2,
        storage_order: int = 0,
    ) -> Any:
        declared = _slides(x, kernel_shape, auto_pad, pads, strides, dilations)
        along = _rounded_up(declared) if ceil_mode and not _AUTOMATIC[auto_pad] else declared
        counted = declared if count_include_pad else None
        return pool(x, along, counted=counted, p=p, column_major=storage_order)

    return convert


def _max_pool(x: Tensor, along: Slides, *, column_major: int, **others: Any) -> list[Tensor]:
    """MaxPool. The second result is where in the flattened `x` each maximum is."""
    floats = x if x.dtype.kind == "f" else ops.cast(x, "float32")
    y = max_pool_op(floats, along=along)
    axes = [0, 1, *(range(x.ndim - 1, 1, -1) if column_major else range(2, x.ndim))]
    numbers = positions(x.shape, 0)
    for axis in axes[1:]:
        numbers = numbers * x.shape[axis] + positions(x.shape, axis)
    rows = (*y.shape, math.prod(int(slide.size) for slide in along))
    best = ops.argmax(windows(bordered(floats, along, -math.inf), along).reshape(rows), -1, True)
    found = ops.take_along_axis(windows(bordered(numbers, along), along).reshape(rows), best, -1)
    return [ops.cast(y, x.dtype), ops.squeeze(found, -1)]


def _average_pool(x: Tensor, along: Slides, *, counted: Slides | None, **others: Any) -> Tensor:
    """AveragePool. `counted` has the padding that counts towards the mean."""
    y = avg_pool_op(x, along=along)
    if along == counted or all(slide.padding == (0, 0) for slide in along):
        return y
    if counted and any(slide.dilation > 1 for slide in along):
        raise UnsupportedError(
            "ceil_mode with both count_include_pad and dilations is unsupported, because "
            "ONNX's cases divide the last window differently with and without dilations"
        )
    present = ops.ones((1, 1, *x.shape[2:]), x.dtype)
    if counted:
        present = bordered(present, counted, 1)
        ends = zip(along, counted, x.shape[2:], strict=True)
        along = tuple(_with_border(s, 0, s.border(n)[1] - c.border(n)[1]) for s, c, n in ends)
    return y / avg_pool_op(present, along=along)


def _lp_pool(x: Tensor, along: Slides, *, p: int, **others: Any) -> Tensor:
    return _lp(windows(bordered(x, along), along), range(x.ndim, 2 * x.ndim - 2), False, p)


def _lp(x: Tensor, axes: Ints, keepdims: bool, p: int = 2) -> Tensor:
    if p == 2:
        return ops.norm(x, axes, keepdims)
    return ops.sum(abs(x) ** p, axes, keepdims) ** (1 / p)


TABLE: dict[str, Rule] = {
    "AveragePool": _pooling(_average_pool),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda x: ops.mean(x, range(2, x.ndim), True),
    "GlobalLpPool": lambda x, p=2: _lp(x, range(2, x.ndim), True, p),
    "GlobalMaxPool": lambda x: ops.max(x, range(2, x.ndim), True),
    "LpPool": _pooling(_lp_pool),
    "MaxPool": _pooling(_max_pool),
}
