"""Reductions: the sum, mean, maximum and so on over some axes of a tensor."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbflow.ir import dims
from nbflow.ir.graph import Kind, Rule, Value
from nbflow.ir.messages import shape_error
from nbflow.ir.types import BOOL, INT64, Type
from nbflow.ops.core.axes import one_axis, several_axes
from nbflow.ops.core.batching import along_axes
from nbflow.ops.core.promotion import cast, promote
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.sources import as_tensor, constant, iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.logic import equal, not_equal, where
from nbflow.ops.families import composite
from nbflow.ops.shapes.views import broadcast_to, expand_dims, reshape

Axes = int | Sequence[int] | None


def reduced_type(x: Value, *, axes: tuple[int, ...]) -> Type:
    """The `infer` rule of an op that removes `axes`."""
    return Type(tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes), x.dtype)


def spread(reduced: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`reduced`, repeated along the `axes` that it lost to have the shape of `x` again."""
    return broadcast_to(expand_dims(reduced, axes) if reduced.ndim else reduced, x.shape)


def reduction(
    name: str, *, primitive: str, reference: Rule, vjp: Rule, infer: Rule = reduced_type
) -> TensorOp:
    """An op that reduces `axes` with a scalar primitive: "add", "mul", "max" or "min"."""

    def simplify(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
        trivial = builtins.all(x.shape[axis] == 1 for axis in axes)
        return reshape(x, reduced_type(x, axes=axes).shape) if trivial else None

    rules = infer, lambda x, axes: reference(x, axis=axes), vjp, lambda: primitive
    return TensorOp(name, Kind.REDUCTION, *rules, simplify=simplify)


def reduce(op: TensorOp, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """Apply a reduction with NumPy's arguments."""
    axes = tuple(sorted(several_axes(op.name, x, axis)))
    if not axes:
        return x
    y = op(x, axes=axes)
    return expand_dims(y, axes) if keepdims else y


def _infer_extreme(x: Value, *, axes: tuple[int, ...]) -> Type:
    if builtins.any(x.shape[axis] == 0 for axis in axes):
        raise shape_error("A maximum or minimum needs at least one element", [x])
    return reduced_type(x, axes=axes)


def _vjp_extreme(g: Tensor, y: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """Elements that tie share the gradient equally."""
    winners = equal(x, spread(y, x, axes))
    return where(winners, spread(g / sum(cast(winners, g.dtype), axes), x, axes), 0)


def _how_many(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return constant(dims.count(x.shape[axis] for axis in axes), x.dtype)


def _expand_argmax(x: Tensor, *, axes: tuple[int]) -> Tensor:
    (axis,) = axes
    positions = expand_dims(iota_op(size=x.shape[axis]), range(1, x.ndim - axis))
    best = equal(x, spread(max(x, axis), x, axes)) | not_equal(x, x)
    return min(where(best, positions, x.shape[axis]), axis)


sum_op = reduction(
    "sum", primitive="add", reference=np.sum, vjp=lambda g, y, x, axes: spread(g, x, axes)
)
max_op = reduction("max", primitive="max", reference=np.max, vjp=_vjp_extreme, infer=_infer_extreme)
min_op = reduction("min", primitive="min", reference=np.min, vjp=_vjp_extreme, infer=_infer_extreme)

mean_op = composite(
    "mean",
    infer=reduced_type,
    batch=along_axes,
    reference=lambda x, axes: x.sum(axes) / x.dtype.type(dims.count(x.shape[a] for a in axes)),
    expand=lambda x, axes: sum(x, axes) / _how_many(x, axes),
    vjp=lambda g, y, x, axes: spread(g / _how_many(x, axes), x, axes),
)

argmax_op = composite(
    "argmax",
    infer=lambda x, axes: Type(_infer_extreme(x, axes=axes).shape, INT64),
    reference=lambda x, axes: np.argmax(x, *axes),
    expand=_expand_argmax,
    batch=along_axes,
    vjp=None,
)


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`; over everything by default. Integers and bools add up as int64.

    >>> nf.run(nf.sum([[1, 2], [3, 4]], axis=0)).tolist()
    [4, 6]
    """
    x = as_tensor(x)
    return reduce(sum_op, x if x.dtype.kind == "f" else cast(x, INT64), axis, keepdims)


def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis`; over everything by default.

    >>> nf.run(nf.mean([[1, 2], [3, 4]], axis=1)).tolist()
    [1.5, 3.5]
    """
    return reduce(mean_op, promote("mean", [x], "float")[0], axis, keepdims)


def max(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element along `axis`. Elements that tie share the gradient equally.

    >>> nf.run(nf.max([[1, 5], [3, 4]], axis=1, keepdims=True)).tolist()
    [[5], [4]]
    """
    return reduce(max_op, as_tensor(x), axis, keepdims)


def min(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element along `axis`. Elements that tie share the gradient equally.

    >>> nf.run(nf.min([[1, 5], [3, 4]], axis=0)).tolist()
    [1, 4]
    """
    return reduce(min_op, as_tensor(x), axis, keepdims)


def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The first position of the largest element along `axis`; in the flattened `x` by default.

    >>> nf.run(nf.argmax([[1, 5], [4, 4]], axis=1)).tolist()
    [1, 0]
    """
    x = as_tensor(x)
    if axis is not None:
        return reduce(argmax_op, x, one_axis("argmax", x, axis), keepdims)
    position = argmax_op(reshape(x, -1), axes=(0,))
    return reshape(position, (1,) * x.ndim) if keepdims else position


def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The first position of the smallest element along `axis`; in the flattened `x` by default.

    >>> nf.run(nf.argmin([3, 1, 1])).tolist()
    1
    """
    x = as_tensor(x)
    return argmax(-x if x.dtype.kind == "f" else ~x, axis, keepdims)


def any(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether at least one element along `axis` is true.

    >>> nf.run(nf.any([[True, False], [False, False]], axis=1)).tolist()
    [True, False]
    """
    return sum(cast(x, BOOL), axis, keepdims) > 0


def all(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element along `axis` is true.

    >>> nf.run(nf.all([[True, True], [True, False]], axis=1)).tolist()
    [True, False]
    """
    return ~any(~cast(x, BOOL), axis, keepdims)
