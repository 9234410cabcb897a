"""The softmax and its relatives. All subtract the maximum first, so that nothing overflows."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow.ir.types import Array
from nbflow.ops.algebra import reductions
from nbflow.ops.core.axes import one_axis
from nbflow.ops.core.promotion import promote
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.elementary import exp, log
from nbflow.ops.elementwise.logic import equal, isfinite, where
from nbflow.ops.families import composite
from nbflow.ops.shapes.views import squeeze


def log_softmax_of_array(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    return result


def _total(x: Tensor, axis: reductions.Axes) -> Tensor:
    return reductions.sum(x, axis, keepdims=True)


def _expand_softmax(x: Tensor, *, axis: int) -> Tensor:
    weights = exp(x - reductions.max(x, axis, keepdims=True))
    return weights * (1 / _total(weights, axis))


def _expand_log_softmax(x: Tensor, *, axis: int) -> Tensor:
    shifted = x - reductions.max(x, axis, keepdims=True)
    return shifted - log(_total(exp(shifted), axis))


softmax_op = composite(
    "softmax",
    reference=lambda x, axis: np.exp(log_softmax_of_array(x, axis)),
    expand=_expand_softmax,
    vjp=lambda g, y, x, axis: y * (g - _total(g * y, axis)),
)

log_softmax_op = composite(
    "log_softmax",
    reference=log_softmax_of_array,
    expand=_expand_log_softmax,
    vjp=lambda g, y, x, axis: g - exp(y) * _total(g, axis),
)


def _shift_of_array(x: Array, axes: tuple[int, ...]) -> Array:
    largest = x.max(axes, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(largest), largest, 0)


def _shift(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The maximum, or 0 where subtracting that would give NaN."""
    if 0 in x.shape:
        return reductions.sum(x, axes, keepdims=True)
    largest = reductions.max(x, axes, keepdims=True)
    return where(isfinite(largest), largest, 0)


def _masked_softmax(x: Array, *, axes: tuple[int, ...]) -> Any:
    weights = np.exp(x - _shift_of_array(x, axes))
    total = weights.sum(axes, keepdims=True)
    return weights / np.where(total == 0, 1, total)


def _expand_masked_softmax(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    weights = exp(x - _shift(x, axes))
    total = _total(weights, axes)
    return weights * (1 / where(equal(total, 0), 1, total))


masked_softmax_op = composite(
    "masked_softmax",
    reference=_masked_softmax,
    expand=_expand_masked_softmax,
    vjp=lambda g, y, x, axes: y * (g - _total(g * y, axes)),
)
"""A softmax that gives zeros for a row of nothing but -inf."""


def _expand_logsumexp(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    shift = _shift(x, axes)
    return squeeze(log(_total(exp(x - shift), axes)) + shift, axes)


logsumexp_op = composite(
    "logsumexp",
    infer=reductions.reduced_type,
    reference=lambda x, axes: np.logaddexp.reduce(x.astype(float), axes),
    expand=_expand_logsumexp,
    vjp=lambda g, y, x, axes: reductions.spread(g, x, axes) * masked_softmax_op(x, axes=axes),
)


def logsumexp(x: Any, axis: reductions.Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over `axis`, without overflow; over everything by default.

    >>> round(float(nf.run(nf.logsumexp([1000, 1000]))), 3)
    1000.693
    """
    return reductions.reduce(logsumexp_op, promote("logsumexp", [x], "float")[0], axis, keepdims)


def softmax(x: Any, axis: int = -1) -> Tensor:
    """Positive numbers that sum to 1 along `axis`, in proportion to `exp(x)`.

    >>> nf.run(nf.softmax([1000, 1000])).tolist()
    [0.5, 0.5]
    """
    (x,) = promote("softmax", [x], "float")
    return softmax_op(x, axis=one_axis("softmax", x, axis))


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """`log(softmax(x))`, without overflow or underflow.

    >>> nf.run(nf.log_softmax([0, 1000])).tolist()
    [-1000.0, 0.0]
    """
    (x,) = promote("log_softmax", [x], "float")
    return log_softmax_op(x, axis=one_axis("log_softmax", x, axis))
