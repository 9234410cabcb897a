"""Reductions over groups of rows, such as the edges that end at each node of a graph.

Each takes `data` (rows, ...), the segment of each row as `ids` (rows,) in any order, and the
number of `segments`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow.ir import dims
from nbflow.ir.errors import DTypeError
from nbflow.ir.graph import Node, Value
from nbflow.ir.messages import explain, shape_error
from nbflow.ir.types import INT64, Array, DType, Type
from nbflow.ops.core.batching import with_axis
from nbflow.ops.core.promotion import cast, promote
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.sources import as_tensor, checked_shape, iota_op, ones, zeros
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.arithmetic import maximum, stop_gradient
from nbflow.ops.elementwise.elementary import exp
from nbflow.ops.elementwise.logic import equal, isfinite, where
from nbflow.ops.families import on_host
from nbflow.ops.shapes.gather_scatter import gather_op, in_range, scatter_op
from nbflow.ops.shapes.views import expand_dims, reshape


def lowest(dtype: DType) -> Any:
    """The maximum of no elements."""
    return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min


def _sums(rows: Tensor, ids: Tensor, segments: dims.Dim) -> Tensor:
    return scatter_op(zeros((segments, rows.shape[1]), rows.dtype), ids, rows, add=True)


def _infer_maxima(rows: Value, ids: Value, *, segments: dims.Dim) -> Type:
    if rows.ndim != 2 or dims.agree_shapes(rows.shape[:1], ids.shape) is None:
        raise shape_error("segment_max needs one id for each row of the data", [rows, ids])
    return Type((segments, rows.shape[1]), rows.dtype)


def _maxima(rows: Array, ids: Array, *, segments: int) -> Array:
    width = rows.shape[1]
    result = np.full(segments * width, lowest(rows.dtype), rows.dtype)
    if segments:  # an id out of range has failed the step already, but the step runs to its end
        at = ids.clip(0, segments - 1)[:, None] * width + np.arange(width)
        np.maximum.at(result, at.ravel(), rows.ravel())
    return result.reshape(segments, width)


def _vjp_maxima(g: Tensor, y: Tensor, rows: Tensor, ids: Tensor, *, segments: dims.Dim) -> Any:
    winners = equal(rows, gather_op(y, ids))
    ties = maximum(_sums(cast(winners, g.dtype), ids, segments), 1)
    return where(winners, gather_op(g / ties, ids), 0), None


def _batch_maxima(node: Node, *values: Tensor, segments: dims.Dim) -> Tensor:
    """Each entry of the new axis gets segments of its own."""
    rows, ids = with_axis(node, values)
    count, width = rows.shape[0], rows.shape[2]
    ids = reshape(ids + expand_dims(iota_op(size=count), 1) * segments, ids.size)
    joined = segment_max_op(reshape(rows, (ids.size, width)), ids, segments=count * segments)
    return reshape(joined, (count, segments, width))


segment_max_op: TensorOp = on_host(
    "segment_max",
    infer=_infer_maxima,
    reference=_maxima,
    vjp=_vjp_maxima,
    batch=_batch_maxima,
)


def _operands(op: str, data: Tensor, ids: Any, segments: Any) -> tuple[Tensor, Tensor, dims.Dim]:
    """`data` as a matrix, the checked `ids`, and the number of segments."""
    ids = as_tensor(ids)
    if ids.dtype.kind not in "iu" and ids.size != 0:
        remedy = 'Give them the type "int64", or use nf.cast.'
        raise DTypeError(explain(f"{op} needs integer ids", [ids], remedy, types=True))
    if ids.ndim != 1 or dims.agree_shapes(data.shape[:1], ids.shape) is None:
        raise shape_error(f"{op} needs one id for each row of the data", [data, ids])
    if segments is None or isinstance(segments, Tensor):
        raise DTypeError(
            f"{op} needs the number of segments before it runs: an int, or a dim such as "
            "nodes.shape[0]."
        )
    (segments,) = checked_shape([segments])
    rows = reshape(data, (data.shape[0], dims.count(data.shape[1:])))
    return rows, in_range(ids, segments, op, "segment id"), segments


def segment_sum(data: Any, ids: Any, segments: Any) -> Tensor:
    """The sum of the rows of each segment: (segments, ...). Integers add up as int64.

    >>> nf.run(nf.segment_sum([1.0, 2.0, 4.0], [2, 0, 2], 3)).tolist()
    [2.0, 0.0, 5.0]
    """
    data = as_tensor(data)
    data = data if data.dtype.kind == "f" else cast(data, INT64)
    sums = _sums(*_operands("segment_sum", data, ids, segments))
    return reshape(sums, sums.shape[:1] + data.shape[1:])


def segment_mean(data: Any, ids: Any, segments: Any) -> Tensor:
    """The mean of the rows of each segment, or 0 if it has none: (segments, ...).

    >>> nf.run(nf.segment_mean([1.0, 2.0, 4.0], [2, 0, 2], 3)).tolist()
    [2.0, 0.0, 2.5]
    """
    (data,) = promote("segment_mean", [data], "float")
    rows, ids, segments = _operands("segment_mean", data, ids, segments)
    counts = _sums(ones((rows.shape[0], 1), INT64), ids, segments)
    return reshape(_sums(rows, ids, segments) / maximum(counts, 1), (segments, *data.shape[1:]))


def segment_max(data: Any, ids: Any, segments: Any) -> Tensor:
    """The maximum of the rows of each segment, or the lowest value if it has none.

    Rows that tie share the gradient equally.

    >>> nf.run(nf.segment_max([1.0, 2.0, 4.0], [2, 0, 2], 3)).tolist()
    [2.0, -inf, 4.0]
    """
    (data,) = promote("segment_max", [data], "number")
    rows, ids, segments = _operands("segment_max", data, ids, segments)
    return reshape(segment_max_op(rows, ids, segments=segments), (segments, *data.shape[1:]))


def segment_softmax(data: Any, ids: Any, segments: Any) -> Tensor:
    """A softmax over the rows of each segment, in the shape of `data`.

    A segment of nothing but -inf gives zeros.

    >>> nf.run(nf.segment_softmax([5.0, 2.0, 5.0], [2, 0, 2], 3)).tolist()
    [0.5, 1.0, 0.5]
    """
    (data,) = promote("segment_softmax", [data], "float")
    rows, ids, segments = _operands("segment_softmax", data, ids, segments)
    largest = segment_max_op(stop_gradient(rows), ids, segments=segments)
    weights = exp(rows - gather_op(where(isfinite(largest), largest, 0), ids))
    totals = _sums(weights, ids, segments)
    return reshape(weights / gather_op(where(equal(totals, 0), 1, totals), ids), data.shape)
