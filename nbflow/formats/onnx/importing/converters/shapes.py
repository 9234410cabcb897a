"""Converters for the ONNX ops that rearrange, cut, join and pad."""

from __future__ import annotations

from typing import Any

from nbflow import ops
from nbflow.formats.onnx.importing.static import listed
from nbflow.formats.onnx.protocol import chosen
from nbflow.ir import dims
from nbflow.ir.dims import Dim
from nbflow.ir.errors import FormatError
from nbflow.ir.graph import Rule
from nbflow.ops.core.axes import one_axis
from nbflow.ops.core.promotion import broadcast_together
from nbflow.ops.core.sources import iota_op, uniform_value
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.slicing import slice_along

_NO_LIMIT = 2**31 - 1
"""Exporters write "to the end" as the largest int32 or int64."""


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = enumerate(listed(shape, "shape"))
    return ops.reshape(x, [x.shape[a] if dim == 0 and not allowzero else dim for a, dim in wanted])


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return ops.reshape(x, (dims.count(x.shape[:axis]), dims.count(x.shape[axis:])))


def _squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return ops.squeeze(x, None if axes is None else listed(axes, "axes"))


def _expand(x: Tensor, shape: Tensor) -> Tensor:
    return broadcast_together("Expand", [x, ops.zeros(listed(shape, "shape"))])[0]


def _tile(x: Tensor, repeats: Tensor) -> Tensor:
    pairs = list(zip(listed(repeats, "repeats"), x.shape, strict=True))
    spaced = ops.reshape(x, [n for _, dim in pairs for n in (1, dim)])
    tiled = ops.broadcast_to(spaced, [n for pair in pairs for n in pair])
    return ops.reshape(tiled, [times * dim for times, dim in pairs])


def _slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    firsts, lasts = listed(starts, "starts"), listed(ends, "ends")
    places = range(len(firsts)) if axes is None else listed(axes, "axes")
    strides = [1] * len(firsts) if steps is None else listed(steps, "steps")
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(places, firsts, lasts, strides, strict=True):
        key[axis] = slice(_bound(start, step, x.shape[axis]), _bound(end, -step, None), step)
    return x[tuple(key)]


def _bound(at: Dim, inwards: int, size: Dim | None) -> Dim | None:
    """A start or an end as Python writes it. `size` is given for a start."""
    if not isinstance(at, int):
        return at
    if abs(at) >= _NO_LIMIT and (at < 0) == (inwards > 0):
        return None
    # Going backwards from before the first element, ONNX still takes that one.
    return max(at, -size) if isinstance(size, int) and size else at


def _split(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Tensor]:
    axis, parts = one_axis("Split", x, axis), num_outputs or outputs
    whole = x.shape[axis]
    if split is None:
        most = (whole + parts - 1) // parts
        sizes = [*[most] * (parts - 1), whole - most * (parts - 1)]
    else:
        sizes = listed(split, "sizes")
    if dims.agree(sum(sizes), whole) is None:
        raise FormatError(f"the sizes {sizes} do not add up to {whole}")
    return [slice_along(x, axis, sum(sizes[:n]), size) for n, size in enumerate(sizes)]


def _pad(
    x: Tensor,
    pads: Tensor,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    """Pad. A negative width cuts the edge off."""
    widths = listed(pads, "pads")
    places = range(x.ndim) if axes is None else listed(axes, "axes")
    added: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for axis, *pair in zip(places, widths[: len(places)], widths[len(places) :], strict=True):
        before, after = (max(-n, 0) if isinstance(n, int) else 0 for n in pair)
        if before or after:
            x = slice_along(x, axis % x.ndim, before, x.shape[axis] - before - after)
        added[axis] = pair[0] + before, pair[1] + after
    if mode != "constant":
        return ops.pad(x, added, chosen("mode", mode, {m: m for m in ("edge", "reflect", "wrap")}))
    value = 0 if fill is None else uniform_value(fill)
    if value is not None:
        return ops.pad(x, added, constant_values=value)
    inside = ops.pad(ops.ones_like(x, bool), added)
    return ops.where(inside, ops.pad(x, added), ops.reshape(fill, ()))


def _triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    above = iota_op(size=x.shape[-1]) - iota_op(size=x.shape[-2])[:, None]
    diagonal: Any = 0 if k is None else ops.reshape(k, ())
    return ops.where(above >= diagonal if upper else above <= diagonal, x, ops.zeros((), x.dtype))


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n, c, h, w = x.shape
    b, depth = blocksize, c // blocksize**2
    layouts = {
        "DCR": ((n, b, b, depth, h, w), (0, 3, 4, 1, 5, 2)),
        "CRD": ((n, depth, b, b, h, w), (0, 1, 4, 2, 5, 3)),
    }
    blocks, order = chosen("mode", mode, layouts)
    return x.reshape(blocks).transpose(order).reshape(n, depth, h * b, w * b)


def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    order = chosen("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = x.reshape(n, c, h // b, b, w // b, b)
    return blocks.transpose(order).reshape(n, c * b * b, h // b, w // b)


TABLE: dict[str, Rule] = {
    "Concat": lambda *xs, axis: ops.concatenate(xs, axis),
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda x, perm=None: ops.transpose(x, perm),
    "Trilu": _triangle,
    "Unsqueeze": lambda x, axes: ops.expand_dims(x, listed(axes, "axes")),
}
