"""Running sums and products along an axis, and `prod`, whose gradient is made of them.

Compiled, each takes log2(n) element-wise passes, in which every entry meets the one that is 1, 2,
4, ... places before it. Nothing divides, so zeros do no harm to a derivative of any order.

That order is not NumPy's, and its partial results can overflow where NumPy's do not. So each op
also computes its result in a way that cannot, and takes that where the plain one has failed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbflow.ir import dims
from nbflow.ir.graph import Rule
from nbflow.ir.types import FLOAT64, INT64, Array
from nbflow.ops.algebra.reductions import Axes, reduce, reduced_type, reduction
from nbflow.ops.core.axes import one_axis
from nbflow.ops.core.batching import along_axes
from nbflow.ops.core.promotion import cast
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.arithmetic import sign
from nbflow.ops.elementwise.elementary import exp, log
from nbflow.ops.elementwise.logic import isfinite, where
from nbflow.ops.families import composite
from nbflow.ops.shapes.slicing import pad_op, slice_along
from nbflow.ops.shapes.views import expand_dims, flip, moveaxis, reshape


def _delayed(x: Tensor, axis: int, by: int, fill: int) -> Tensor:
    """`x` moved `by` places towards the end of `axis`."""
    kept = dims.larger(x.shape[axis] - by, 0)
    starts = tuple(by if a == axis else 0 for a in range(x.ndim))
    head = slice_along(x, axis, 0, kept)
    return pad_op(head, starts=starts, steps=(1,) * x.ndim, shape=x.shape, fill=fill)


def _doublings(x: Tensor, axis: int) -> Iterator[int]:
    return (1 << level for level in range((int(x.shape[axis]) - 1).bit_length()))


def _running(combine: Rule, neutral: int, x: Tensor, axis: int) -> Tensor:
    for by in _doublings(x, axis):
        x = combine(x, _delayed(x, axis, by, neutral))
    return x


def _expand_cumsum(x: Tensor, *, axis: int) -> Tensor:
    """A run in the middle can add up to twice as much as any run from the start."""
    plain = _running(operator.add, 0, x, axis)
    if x.dtype.kind != "f":
        return plain
    return where(isfinite(plain), plain, _running(operator.add, 0, x / 4, axis) * 4)


def _expand_cumprod(x: Tensor, *, axis: int) -> Tensor:
    multiply = functools.partial(_running, operator.mul, 1, axis=axis)
    return _product(x, multiply, functools.partial(_running, operator.add, 0, axis=axis))


def _product(x: Tensor, multiply: Rule, add: Rule) -> Tensor:
    """`multiply(x)`, or the same by logarithms where a partial product left the type's range."""
    plain: Tensor = multiply(x)
    if x.dtype.kind != "f":
        return plain
    safe = multiply(sign(x)) * cast(exp(add(log(abs(cast(x, FLOAT64))))), x.dtype)
    return where(abs(plain - safe) <= abs(safe) / 1000, plain, safe)


def _recurrence(a: Array, b: Array, *, axis: int) -> Array:
    a, y = np.moveaxis(a, axis, 0), np.moveaxis(b, axis, 0).copy()
    for at in range(1, len(y)):
        y[at] += a[at] * y[at - 1]
    return np.moveaxis(y, 0, axis)


def _expand_recurrence(a: Tensor, b: Tensor, *, axis: int) -> Tensor:
    for by in _doublings(a, axis):
        a, b = a * _delayed(a, axis, by, 1), b + a * _delayed(b, axis, by, 0)
    return b


def _carried_back(a: Tensor, g: Tensor, axis: int) -> Tensor:
    """`r[i] = g[i] + a[i + 1] * r[i + 1]`."""
    backwards = recurrence_op(_delayed(flip(a, axis), axis, 1, 0), flip(g, axis), axis=axis)
    return flip(backwards, axis)


def _vjp_recurrence(g: Tensor, y: Tensor, a: Tensor, b: Tensor, *, axis: int) -> Any:
    total = _carried_back(a, g, axis)
    return total * _delayed(y, axis, 1, 0), total


recurrence_op: TensorOp = composite(
    "recurrence",
    reference=_recurrence,
    expand=_expand_recurrence,
    vjp=_vjp_recurrence,
    batch=along_axes,
)
"""`y[i] = a[i] * y[i - 1] + b[i]`."""

cumsum_op: TensorOp = composite(
    "cumsum",
    batch=along_axes,
    reference=lambda x, axis: np.cumsum(x, axis),
    expand=_expand_cumsum,
    vjp=lambda g, y, x, axis: flip(cumsum_op(flip(g, axis), axis=axis), axis),
)

cumprod_op = composite(
    "cumprod",
    batch=along_axes,
    reference=lambda x, axis: np.cumprod(x, axis),
    expand=_expand_cumprod,
    vjp=lambda g, y, x, axis: _delayed(y, axis, 1, 1) * _carried_back(x, g, axis),
)


def _vjp_prod(g: Tensor, y: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """Each element's slope is the product of those before it and of those after it."""
    last = range(y.ndim, x.ndim)
    moved = moveaxis(x, axes, last)
    rows = reshape(moved, (*y.shape, dims.count(moved.shape[y.ndim :])))
    before, after = (_delayed(cumprod(z, -1), y.ndim, 1, 1) for z in (rows, flip(rows, -1)))
    return moveaxis(reshape(expand_dims(g, -1) * before * flip(after, -1), moved.shape), last, axes)


_plain_prod_op = reduction("prod", primitive="mul", reference=np.prod, vjp=_vjp_prod)

prod_op = composite(
    "prod",
    infer=reduced_type,
    reference=lambda x, axes: np.prod(x, axes),
    expand=lambda x, axes: _product(
        x, lambda z: _plain_prod_op(z, axes=axes), lambda z: z.sum(axes)
    ),
    vjp=_vjp_prod,
    batch=along_axes,
)


def _widened(x: Any) -> Tensor:
    tensor = as_tensor(x)
    return tensor if tensor.dtype.kind == "f" else cast(tensor, INT64)


def _along(op: TensorOp, x: Tensor, axis: int | None) -> Tensor:
    return op(reshape(x, -1), axis=0) if axis is None else op(x, axis=one_axis(op.name, x, axis))


def cumsum(x: Any, axis: int | None = None) -> Tensor:
    """The running sum along `axis`; of the flattened `x` by default.

    >>> nf.run(nf.cumsum([1, 2, 3])).tolist()
    [1, 3, 6]
    """
    return _along(cumsum_op, _widened(x), axis)


def cumprod(x: Any, axis: int | None = None) -> Tensor:
    """The running product along `axis`; of the flattened `x` by default.

    >>> nf.run(nf.cumprod([1, 2, 3])).tolist()
    [1, 2, 6]
    """
    return _along(cumprod_op, _widened(x), axis)


def prod(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`; over everything by default.

    >>> nf.run(nf.prod([[1, 2], [3, 4]], axis=1)).tolist()
    [2, 12]
    """
    return reduce(prod_op, _widened(x), axis, keepdims)
