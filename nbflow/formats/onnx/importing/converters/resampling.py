"""Resize. Each axis in turn is read at computed positions, so its size may be dynamic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from nbflow import ops
from nbflow.formats.onnx.importing.static import listed
from nbflow.formats.onnx.protocol import UnsupportedError, chosen
from nbflow.ir.dims import Dim
from nbflow.ir.graph import Rule
from nbflow.ir.types import FLOAT32, FLOAT64, INT64
from nbflow.ops.core.sources import iota_op
from nbflow.ops.core.tensor import Tensor


class _Axis(NamedTuple):
    """The sizes of one resized axis, as float scalars."""

    old: Tensor
    new: Tensor
    scale: Tensor


def _corners(i: Tensor, axis: _Axis) -> Tensor:
    return ops.where(axis.new > 1, i * (axis.old - 1) / (axis.new - 1), 0)


def _centres(i: Tensor, axis: _Axis) -> Tensor:
    return (i + 0.5) / axis.scale - 0.5


_COORDINATES: dict[str, Callable[[Tensor, _Axis], Tensor]] = {
    "align_corners": _corners,
    "asymmetric": lambda i, axis: i / axis.scale,
    "half_pixel": _centres,
    "half_pixel_symmetric": lambda i, axis: (
        _centres(i, axis) + (axis.old - axis.new / axis.scale) / 2
    ),
    "pytorch_half_pixel": lambda i, axis: ops.where(axis.new > 1, _centres(i, axis), 0),
}
"""Where in the input each element `i` of the output lies."""

OLD_ROUNDING = "as before opset 11"
"""ONNX did not say then. onnxruntime rounds up when it shrinks an axis, and otherwise down."""

_ROUNDINGS: dict[str, Rule] = {
    "ceil": ops.ceil,
    "floor": ops.floor,
    "round_prefer_ceil": lambda at: ops.floor(at + 0.5),
    "round_prefer_floor": lambda at: ops.ceil(at - 0.5),
}


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' kernel, for distances up to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return ops.where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


def _read(x: Tensor, at: Tensor, axis: int) -> Tensor:
    return ops.take(x, ops.clip(ops.cast(at, INT64), 0, x.shape[axis] - 1), axis)


def _interpolate(
    x: Tensor, at: Tensor, axis: int, reach: int, kernel: Rule, inside_only: bool
) -> Tensor:
    taps = ops.floor(at)[:, None] + ops.constant(range(1 - reach, 1 + reach), FLOAT64)
    weights = kernel(abs(taps - at[:, None]))
    if inside_only:
        weights = ops.where((taps >= 0) & (taps < x.shape[axis]), weights, 0)
        weights = weights / ops.sum(weights, 1, keepdims=True)
    if x.dtype.kind != "f":
        raise UnsupportedError("interpolating integers is unsupported")
    weights = ops.expand_dims(ops.cast(weights, x.dtype), range(2, x.ndim - axis + 1))
    return ops.sum(_read(x, taps, axis) * weights, axis + 1)


def _scaled_size(size: Dim, scale: float) -> Dim:
    """The product is rounded as in onnxruntime, so that 10 times a float32 0.7 is 7, and not 6."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    meant = Fraction(scale).limit_denominator(1000)
    exact = meant if np.float32(meant) == np.float32(scale) else Fraction(scale)
    return size * exact.numerator // exact.denominator


def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    """Resize. `roi` and `extrapolation_value` count only in a mode that is unsupported."""
    if antialias or keep_aspect_ratio_policy != "stretch":
        raise UnsupportedError("antialias and keep_aspect_ratio_policy are unsupported")
    locate = chosen("coordinate mode", coordinate_transformation_mode, _COORDINATES)
    kernels: dict[str, Any] = {
        "nearest": None,
        "linear": (1, lambda distance: 1 - distance),
        "cubic": (2, lambda distance: _cubic(distance, cubic_coeff_a)),
    }
    kernel = chosen("mode", mode, kernels)
    by_size = sizes is not None and sizes.size != 0
    wanted = listed(sizes if by_size else scales, "sizes" if by_size else "scales")  # type: ignore[arg-type]
    # Which element is nearest depends on rounding, which exporters and runtimes do in float32.
    real = FLOAT32 if kernel is None else FLOAT64
    for axis, target in zip([a % x.ndim for a in axes] or range(x.ndim), wanted, strict=True):
        size = target if by_size else _scaled_size(x.shape[axis], target)
        if target == (x.shape[axis] if by_size else 1):
            continue
        old, new = ops.constant(x.shape[axis], real), ops.constant(size, real)
        scale = new / old if by_size else ops.constant(target, real)
        at = locate(ops.cast(iota_op(size=size), real), _Axis(old, new, scale))
        if kernel is None:
            rounding = nearest_mode
            if rounding == OLD_ROUNDING:
                rounding = "ceil" if target < 1 else "floor"
            x = _read(x, chosen("rounding", rounding, _ROUNDINGS)(at), axis)
        else:
            x = _interpolate(x, at, axis, kernel[0], kernel[1], bool(exclude_outside))
    return x


TABLE: dict[str, Rule] = {"Resize": _resize}
