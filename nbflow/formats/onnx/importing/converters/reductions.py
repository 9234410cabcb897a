"""Converters for the ONNX ops that reduce an axis, or run along one."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow import ops
from nbflow.formats.onnx.importing.converters.indexing import positions
from nbflow.formats.onnx.importing.static import listed, single
from nbflow.ir.graph import Rule
from nbflow.ir.types import DType
from nbflow.ops.core.axes import one_axis
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.slicing import slice_along


def _reducing(reduce: Rule) -> Rule:
    """The converter for a reduction. Its axes are an attribute up to opset 17, then an input."""

    def convert(
        x: Tensor,
        given: Tensor | None = None,
        *,
        axes: Any = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        axes = tuple(axes if given is None else listed(given, "axes"))
        axis = axes if axes or noop_with_empty_axes else None
        return ops.cast(reduce(x, axis, bool(keepdims)), x.dtype)

    return convert


def _extreme(reduce: Rule, side: int) -> Rule:
    """Max or min. In ONNX the maximum of nothing is the type's lowest value, and vice versa."""

    def reduced(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
        if 0 not in x.shape:
            return reduce(x, axis, keepdims)
        return ops.full(ops.sum(x, axis, keepdims).shape, _limits(x.dtype)[side], x.dtype)

    return reduced


def _limits(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _position_of(find: Rule) -> Rule:
    def convert(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if not select_last_index:
            return find(x, axis, bool(keepdims))
        return x.shape[axis] - 1 - find(ops.flip(x, axis), axis, bool(keepdims))

    return convert


def _running(accumulate: Rule, neutral: int) -> Rule:
    def convert(x: Tensor, along: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = one_axis("A running total", x, single(along, "axis"))
        y = ops.flip(x, axis) if reverse else x
        if exclusive:
            widths = [(int(a == axis), 0) for a in range(x.ndim)]
            y = slice_along(ops.pad(y, widths, constant_values=neutral), axis, 0, x.shape[axis])
        y = ops.cast(accumulate(y, axis), x.dtype)
        return ops.flip(y, axis) if reverse else y

    return convert


def _hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    own = positions(x.shape, one_axis("Hardmax", x, axis))
    return ops.cast(ops.equal(own, ops.argmax(x, axis, keepdims=True)), x.dtype)


def _top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """TopK. Among equal elements the earlier comes first. The result is always sorted."""
    axis = one_axis("TopK", x, axis)
    key = ops.stop_gradient(x if largest else -x if x.dtype.kind == "f" else ~x)
    best = ops.top_k(key, single(k, "k"), axis)[1]
    return ops.take_along_axis(x, best, axis), best


TABLE: dict[str, Rule] = {
    "ArgMax": _position_of(ops.argmax),
    "ArgMin": _position_of(ops.argmin),
    "CumProd": _running(ops.cumprod, 1),
    "CumSum": _running(ops.cumsum, 0),
    "Hardmax": _hardmax,
    "LogSoftmax": lambda x, axis=-1: ops.log_softmax(x, axis),
    "ReduceL1": _reducing(lambda x, *over: ops.sum(abs(x), *over)),
    "ReduceL2": _reducing(ops.norm),
    "ReduceLogSum": _reducing(lambda x, *over: ops.log(ops.sum(x, *over))),
    "ReduceLogSumExp": _reducing(_extreme(ops.logsumexp, 0)),
    "ReduceMax": _reducing(_extreme(ops.max, 0)),
    "ReduceMean": _reducing(ops.mean),
    "ReduceMin": _reducing(_extreme(ops.min, 1)),
    "ReduceProd": _reducing(ops.prod),
    "ReduceSum": _reducing(ops.sum),
    "ReduceSumSquare": _reducing(lambda x, *over: ops.sum(ops.square(x), *over)),
    "Softmax": lambda x, axis=-1: ops.softmax(x, axis),
    "TopK": _top_k,
}
