"""Variances and norms, and the normalisations that divide by them."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow.ir import dims
from nbflow.ir.messages import shape_error
from nbflow.ir.types import Array
from nbflow.ops.algebra import reductions
from nbflow.ops.algebra.reductions import Axes, mean, reduce, reduced_type, spread
from nbflow.ops.core.axes import one_axis, several_axes
from nbflow.ops.core.promotion import promote
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.arithmetic import square
from nbflow.ops.elementwise.elementary import sqrt
from nbflow.ops.elementwise.logic import equal, isfinite, where
from nbflow.ops.families import composite
from nbflow.ops.shapes.views import expand_dims

Ints = tuple[int, ...]


def _centred(x: Tensor, axis: Axes) -> Tensor:
    return x - mean(x, axis, keepdims=True)


def _count(x: Tensor, axes: Ints) -> dims.Dim:
    return dims.count(x.shape[axis] for axis in axes)


squared_deviations_op = composite(
    "squared_deviations",
    infer=reduced_type,
    reference=lambda x, axes: np.square(_centred_array(x, axes)).sum(axes),
    expand=lambda x, axes: reductions.sum(square(_centred(x, axes)), axes),
    # Deviations add up to 0, so no gradient goes through the mean. That saves a pass over `x`.
    vjp=lambda g, y, x, axes: spread(2 * g, x, axes) * _centred(x, axes),
)


def var(x: Any, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The variance over `axis`: the sum of squared deviations, over their number less `ddof`.

    >>> nf.run(nf.var([1.0, 3.0], ddof=1)).tolist()
    2.0
    """
    (x,) = promote("var", [x], "float")
    axes = tuple(sorted(several_axes("var", x, axis)))
    total = squared_deviations_op(x, axes=axes)
    degrees = dims.larger(_count(x, axes) - ddof, 0)
    return (expand_dims(total, axes) if keepdims else total) / degrees


def std(x: Any, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation over `axis`. Its gradient is 0 where all elements are equal.

    >>> nf.run(nf.std([1.0, 5.0])).round(3).tolist()
    2.0
    """
    (x,) = promote("std", [x], "float")
    degrees = dims.larger(_count(x, several_axes("std", x, axis)) - ddof, 0)
    return norm(_centred(x, axis), axis, keepdims) / sqrt(promote("std", [x, degrees])[1])


def _expand_norm(x: Tensor, *, axes: Ints) -> Tensor:
    """Scaled by the largest element, so that the squares neither overflow nor vanish."""
    if 0 in x.shape:
        return reductions.sum(x, axes)
    largest = reductions.max(abs(x), axes)
    scale = where((largest > 0) & isfinite(largest), largest, 1)
    return scale * sqrt(reductions.sum(square(x / spread(scale, x, axes)), axes))


def _vjp_norm(g: Tensor, y: Tensor, x: Tensor, *, axes: Ints) -> Tensor:
    length = spread(y, x, axes)
    return spread(g, x, axes) * where(equal(length, 0), 0, x / where(equal(length, 0), 1, length))


norm_op = composite(
    "norm",
    infer=reduced_type,
    reference=lambda x, axes: np.hypot.reduce(x, axes, initial=0),
    expand=_expand_norm,
    vjp=_vjp_norm,
)


def norm(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The Euclidean length over `axis`; over everything by default. Its gradient at 0 is 0.

    >>> nf.run(nf.norm([3.0, 4.0])).tolist()
    5.0
    """
    (x,) = promote("norm", [x], "float")
    axes = several_axes("norm", x, axis)
    return reduce(norm_op, x, axis, keepdims) if axes else abs(x)


def _centred_array(x: Array, axes: Ints) -> Any:
    return x - x.sum(axes, keepdims=True) / np.prod([x.shape[a] for a in axes], dtype=x.dtype)


def _inverse_deviation(x: Array, *, axes: Ints, eps: float) -> Any:
    count = np.prod([x.shape[axis] for axis in axes], dtype=x.dtype)
    return (np.square(_centred_array(x, axes)).sum(axes) / count + eps) ** -0.5


inverse_deviation_op = composite(
    "inverse_deviation",
    infer=lambda x, axes, eps: reduced_type(x, axes=axes),
    reference=_inverse_deviation,
    expand=lambda x, axes, eps: 1 / sqrt(mean(square(_centred(x, axes)), axes) + eps),
    vjp=lambda g, y, x, axes, eps: spread(-g * y**3 / _count(x, axes), x, axes) * _centred(x, axes),
)


def _vjp_standardize(g: Tensor, y: Tensor, x: Tensor, scale: Tensor, *, axes: Ints) -> Any:
    """The whole gradient at once, with the part that goes through `scale`: two sums, not four."""
    slope = _centred(g, axes) - y * mean(g * y, axes, keepdims=True)
    return slope * spread(scale, x, axes), None


standardize_op = composite(
    "standardize",
    reference=lambda x, scale, axes: _centred_array(x, axes) * np.expand_dims(scale, axes),
    expand=lambda x, scale, axes: _centred(x, axes) * spread(scale, x, axes),
    vjp=_vjp_standardize,
)


def standardize(x: Tensor, axes: Ints, eps: float) -> Tensor:
    """`(x - mean) / sqrt(var + eps)` over `axes`, which are sorted and not negative."""
    return standardize_op(x, inverse_deviation_op(x, axes=axes, eps=float(eps)), axes=axes)


def layer_norm(x: Any, scale: Any, bias: Any, eps: float = 1e-5) -> Tensor:
    """`x` with mean 0 and variance 1 over its last axes, times `scale` plus `bias`.

    Those axes are as many as `scale` has: usually one, of shape (features,). Either may be `None`.

    >>> nf.run(nf.layer_norm([1.0, 5.0], None, [10.0, 10.0], eps=0)).tolist()
    [9.0, 11.0]
    """
    x, *given = promote("layer_norm", [x, *(p for p in (scale, bias) if p is not None)], "float")
    one_axis("layer_norm", x, -1)
    rank = max([1, *(parameter.ndim for parameter in given)])
    for parameter in given:
        if parameter.ndim and dims.agree_shapes(parameter.shape, x.shape[-rank:]) is None:
            rule = "layer_norm needs a scale and a bias with one entry for each feature"
            raise shape_error(rule, [x, parameter], "Features are on the last axis.")
    y = standardize(x, tuple(range(x.ndim - rank, x.ndim)), eps)
    y = y if scale is None else y * given[0]
    return y if bias is None else y + given[-1]
