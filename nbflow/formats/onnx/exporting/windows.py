"""ONNX export rules for convolution and pooling.

onnxruntime has these ops only for float32. In float64 they are written with gathers and products.
"""

from __future__ import annotations

from typing import Any

from nbflow import ops
from nbflow.formats.onnx.exporting.natives import native
from nbflow.ir.dims import Dim, Shape
from nbflow.ir.graph import Rule
from nbflow.ir.types import FLOAT32
from nbflow.ops.algebra.products import contract
from nbflow.ops.core.sources import iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.neural.windows import Slide, bordered, overlapped
from nbflow.ops.shapes.gather_scatter import gather_op
from nbflow.ops.shapes.slicing import replaced

Slides = tuple[Slide, ...]


def _attributes(along: Slides, borders: list[tuple[Dim, Dim]]) -> dict[str, Any]:
    return {
        "kernel_shape": [slide.size for slide in along],
        "strides": [slide.stride for slide in along],
        "dilations": [slide.dilation for slide in along],
        "pads": [before for before, _ in borders] + [after for _, after in borders],
    }


def _sliding(op_type: str, fill: float, **fixed: int) -> Rule:
    def rule(y: Tensor, x: Tensor, *w: Tensor, along: Slides, groups: int = 0) -> Tensor | None:
        if x.dtype != FLOAT32:
            return None
        borders = list(map(Slide.border, along, x.shape[2:]))
        widths = ((n, slide.size) for slide, pair in zip(along, borders, strict=True) for n in pair)
        if not all(isinstance(n, int) and (w or n < int(size)) for n, size in widths):
            x, borders = bordered(x, along, fill), [(0, 0)] * len(along)
        group = {"group": groups} if w else {}
        return native(op_type, y.type, x, *w, **_attributes(along, borders), **group, **fixed)

    return rule


def _conv_transpose(
    y: Tensor, x: Tensor, w: Tensor, *, along: Slides, groups: int, sizes: Shape
) -> Tensor:
    borders = list(map(Slide.border, along, sizes))
    extras = [
        size + before + after - (n - 1) * slide.stride - slide.reach
        for slide, n, size, (before, after) in zip(along, x.shape[2:], sizes, borders, strict=True)
    ]
    attributes = _attributes(along, borders) | {"output_padding": extras}
    if x.dtype == FLOAT32 and all(isinstance(n, int) for n in [*extras, *attributes["pads"]]):
        return native("ConvTranspose", y.type, x, w, group=groups, **attributes)
    places, taps = "xyz"[: len(along)], "uvw"[: len(along)]
    images = ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    filters = ops.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:]))
    parts = contract(f"ngo{places},goc{taps}->ngc{places}{taps}", images, filters)
    return overlapped(ops.reshape(parts, (*y.shape[:2], *parts.shape[3:])), along, y.shape)


def _taps(slide: Slide, count: Dim) -> Tensor:
    """(count, size): where each element of each window is."""
    return iota_op(size=count)[:, None] * slide.stride + iota_op(size=slide.size) * slide.dilation


def _windows(y: Tensor, x: Tensor, *, axis: int, slide: Slide) -> Tensor:
    taken = gather_op(ops.moveaxis(x, axis, 0), _taps(slide, y.shape[axis]))
    return ops.moveaxis(taken, (0, 1), (axis, -1))


def _overlap(y: Tensor, x: Tensor, *, axis: int, slide: Slide, length: Dim) -> Tensor:
    parts = ops.moveaxis(x, (axis, -1), (0, 1))
    nothing = ops.zeros(replaced(parts.shape[1:], 0, length), x.dtype)
    return ops.moveaxis(ops.scatter(nothing, _taps(slide, x.shape[axis]), parts, add=True), 0, axis)


RULES: dict[str, Rule] = {
    "avg_pool": _sliding("AveragePool", 0, count_include_pad=1),
    "conv": _sliding("Conv", 0),
    "conv_transpose": _conv_transpose,
    "max_pool": _sliding("MaxPool", -float("inf")),
    "overlap": _overlap,
    "windows": _windows,
}
