"""Max pooling, average pooling and upsampling of images and signals. Channels come first."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Value
from nbflow.ir.types import INT64, Array, Type
from nbflow.ops.algebra import reductions
from nbflow.ops.core.promotion import cast, promote
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.sources import iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.arithmetic import maximum, minimum
from nbflow.ops.families import composite
from nbflow.ops.neural.convolution import require_channels_first
from nbflow.ops.neural.windows import Slide, bordered, counts, overlapped, per_axis, slides, windows
from nbflow.ops.shapes.indexing import take
from nbflow.ops.shapes.joining import repeat
from nbflow.ops.shapes.views import expand_dims

Slides = tuple[Slide, ...]


def _pooling(name: str, reduction: TensorOp, fill: float) -> TensorOp:
    """The op that applies a reduction to every window."""

    def inside(x: Value | Array) -> tuple[int, ...]:
        return tuple(range(x.ndim, 2 * x.ndim - 2))

    def reference(x: Array, *, along: Slides) -> Any:
        assert reduction.reference
        borders = [(0, 0), (0, 0), *map(Slide.border, along, x.shape[2:])]
        padded = np.pad(x, np.array(borders), constant_values=fill)
        reaches, axes = [int(slide.reach) for slide in along], tuple(range(2, x.ndim))
        every: Any = np.lib.stride_tricks.sliding_window_view(padded, reaches, axes)
        steps = [*(slide.stride for slide in along), *(slide.dilation for slide in along)]
        strided = every[..., *(slice(None, None, n) for n in steps)]
        return reduction.reference(strided, axes=inside(x))

    def vjp(g: Tensor, y: Tensor, x: Tensor, *, along: Slides) -> Tensor:
        assert reduction.vjp
        shares = reduction.vjp(g, y, windows(bordered(x, along, fill), along), axes=inside(x))
        return overlapped(shares, along, x.shape)

    return composite(
        name,
        infer=lambda x, along: Type(x.shape[:2] + counts(name, x, along), x.dtype),
        reference=reference,
        expand=lambda x, along: reduction(windows(bordered(x, along, fill), along), axes=inside(x)),
        vjp=vjp,
    )


max_pool_op = _pooling("max_pool", reductions.max_op, -math.inf)
avg_pool_op = _pooling("avg_pool", reductions.mean_op, 0)


def pool(op: TensorOp, rank: int, x: Any, size: Any, stride: Any, padding: Any) -> Tensor:
    """Pooling over `rank` axes, with a user's arguments."""
    name = f"{op.name}{rank}d"
    (x,) = promote(name, [x], "float")
    require_channels_first(name, x, rank)
    sizes = per_axis(name, "size", size, rank)
    along = slides(name, sizes, sizes if stride is None else stride, 1, padding)
    if any(slide.padding != "same" and max(slide.padding) >= slide.size for slide in along):
        raise GraphError(f"{name} needs less padding than its size {size}, but has {padding}.")
    return op(x, along=along)


def max_pool2d(x: Any, size: Any, stride: Any = None, padding: Any = 0) -> Tensor:
    """The maximum of each window of (N, C, H, W). Elements that tie share the gradient equally.

    >>> nf.run(nf.max_pool2d([[[[1, 2], [3, 4]]]], 2)).tolist()
    [[[[4.0]]]]
    """
    return pool(max_pool_op, 2, x, size, stride, padding)


def max_pool1d(x: Any, size: Any, stride: Any = None, padding: Any = 0) -> Tensor:
    """The maximum of each window of (N, C, L). Elements that tie share the gradient equally.

    >>> nf.run(nf.max_pool1d([[[1, 2, 7, 3]]], 2)).tolist()
    [[[2.0, 7.0]]]
    """
    return pool(max_pool_op, 1, x, size, stride, padding)


def avg_pool2d(x: Any, size: Any, stride: Any = None, padding: Any = 0) -> Tensor:
    """The mean of each window of (N, C, H, W). Padding counts as zeros.

    >>> nf.run(nf.avg_pool2d([[[[1, 2], [3, 4]]]], 2)).tolist()
    [[[[2.5]]]]
    """
    return pool(avg_pool_op, 2, x, size, stride, padding)


def avg_pool1d(x: Any, size: Any, stride: Any = None, padding: Any = 0) -> Tensor:
    """The mean of each window of (N, C, L). Padding counts as zeros.

    >>> nf.run(nf.avg_pool1d([[[1, 2, 7, 3]]], 2)).tolist()
    [[[1.5, 5.0]]]
    """
    return pool(avg_pool_op, 1, x, size, stride, padding)


def upsample(x: Any, scale: Any, mode: str = "nearest") -> Tensor:
    """(N, C, ...) made `scale` times as large, by "nearest" or "linear" interpolation.

    >>> nf.run(nf.upsample([[[0, 4]]], 2, "linear")).tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """
    (x,) = promote("upsample", [x], "float")
    require_channels_first("upsample", x, max(x.ndim - 2, 1))
    if mode not in ("nearest", "linear", "bilinear"):
        raise GraphError(f'upsample has the modes "nearest" and "linear", not {mode!r}.')
    for axis, times in enumerate(per_axis("upsample", "scale", scale, x.ndim - 2), 2):
        x = repeat(x, times, axis) if mode == "nearest" else _interpolated(x, times, axis)
    return x


def _interpolated(x: Tensor, times: int, axis: int) -> Tensor:
    """Old and new elements cover the same stretch, and each stands at the middle of its part."""
    source = maximum((cast(iota_op(size=x.shape[axis] * times), x.dtype) + 0.5) / times - 0.5, 0)
    below = cast(source, INT64)
    weight = expand_dims(source - below, range(1, x.ndim - axis))
    above = minimum(below + 1, x.shape[axis] - 1)
    return take(x, below, axis) * (1 - weight) + take(x, above, axis) * weight
