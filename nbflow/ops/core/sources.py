"""Nodes without inputs: placeholders, variables, constants, and values made from a shape."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from nbflow.ir import dims, limits, origin, scalar
from nbflow.ir.errors import DTypeError, GraphError, ShapeError
from nbflow.ir.graph import Kind, Value
from nbflow.ir.habits import misfit
from nbflow.ir.implied import note_shaped_like
from nbflow.ir.messages import warn
from nbflow.ir.traversal import ordered
from nbflow.ir.types import (
    DTYPES,
    INT64,
    Array,
    DType,
    Type,
    as_dtype,
    default_float,
    nearest_dtype,
)
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.tensor import Tensor, Variable


def _type_of(*, value: Array, **attrs: Any) -> Type:
    return Type(value.shape, value.dtype)


placeholder_op = TensorOp(
    "placeholder", Kind.INPUT, infer=lambda shape, dtype, example=None: Type(shape, dtype)
)
variable_op = TensorOp("variable", Kind.INPUT, infer=_type_of, value_class=Variable)
constant_op = TensorOp("constant", Kind.INPUT, infer=_type_of, reference=lambda value: value)

literal_op = TensorOp(
    "literal",
    Kind.FORMULA,
    infer=lambda value, dtype: Type((), dtype),
    reference=lambda value, dtype: value,
    scalar=lambda position, value, dtype: scalar.const(value, dtype),
)

size_op = TensorOp(
    "size",
    Kind.COMPOSITE,
    infer=lambda size, dtype: Type((), dtype),
    reference=lambda size, dtype: size,
    expand=lambda size, dtype: constant(size, dtype),
)

iota_op = TensorOp(
    "iota",
    Kind.FORMULA,
    infer=lambda size: Type((size,), INT64),
    reference=lambda size: np.arange(size),
    scalar=lambda position, size: scalar.index(position[0]),
)


def placeholder(
    shape: Any = ..., dtype: Any = None, name: str | None = None, *, example: Any = None
) -> Tensor:
    """An input. A dim is an int, a name such as "batch", or `None` for any size.

    With an `example`, a notebook shows the value of each tensor that is built on it. The example
    gives the type and the shape where they are left out, with "batch" as the first dim. A run
    still needs a feed.

    >>> nf.placeholder(example=np.ones((5, 3)), name="x")
    <Tensor x (batch, 3) float32>
    """
    if isinstance(shape, type | np.dtype) or (isinstance(shape, str) and shape in map(str, DTYPES)):
        remedy = 'Write nf.placeholder((None, 64), "float32").'
        raise misfit("placeholder takes the shape first, and then the type", remedy)
    if getattr(shape, "ndim", 0) > 1:
        raise misfit("placeholder takes a shape", "For data, write nf.placeholder(example=array).")
    if example is None:
        if shape is ...:
            remedy = 'Write nf.placeholder(("batch", 64)), or nf.placeholder(example=array).'
            raise misfit("placeholder needs a shape or an example", remedy)
        return _named(placeholder_op(shape=checked_shape(shape), dtype=as_dtype(dtype)), name)
    array = _frozen(example, dtype)
    shape = checked_shape(("batch", *array.shape[1:])[: array.ndim] if shape is ... else shape)
    sizes = dict(zip(shape, array.shape, strict=False))  # a name that is repeated has one size
    if len(shape) != array.ndim or array.shape != tuple(
        dim if isinstance(dim, int) else sizes[dim] for dim in shape
    ):
        raise ShapeError(
            f"The example has the shape {array.shape}, but the placeholder has {dims.show(shape)}."
            f"\n  {origin.current()}\nGive a few rows, as in example=data[:4]."
        )
    return _named(placeholder_op(shape=shape, dtype=array.dtype, example=array), name)


def example_of(x: Value) -> Array | None:
    """The example that a placeholder was given, if any."""
    return x.node.attrs.get("example") if x.node.op is placeholder_op else None


def example_feeds(tensors: Iterable[Value]) -> dict[Any, Array]:
    """The examples of the placeholders that `tensors` need, as feeds."""
    inputs = (node.outputs[0] for node in ordered(tensors) if node.op is placeholder_op)
    return {x: example for x in inputs if (example := example_of(x)) is not None}


def variable(
    value: Any, dtype: Any = None, name: str | None = None, trainable: bool = True
) -> Variable:
    """State that persists between runs, starting as a copy of `value`.

    >>> w = nf.variable([1.0, 2.0])
    >>> _ = nf.run(w, updates={w: 2 * w})
    >>> nf.run(w).tolist()
    [2.0, 4.0]
    """
    array = _frozen(value, dtype)
    if trainable and dtype is None and array.dtype.kind in "iu":
        array = _frozen(value, default_float())
    trainable = trainable and array.dtype.kind == "f"
    return cast(Variable, _named(variable_op(value=array, trainable=trainable), name))


def constant(value: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """A copy of `value`, which may also be a dynamic dim such as `x.shape[0]`.

    >>> nf.constant([[1, 2]], name="c")
    <Tensor c (1, 2) int64>
    """
    if isinstance(value, dims.Size):
        return _named(size_op(size=value, dtype=INT64 if dtype is None else as_dtype(dtype)), name)
    array = _frozen(value, dtype)
    if array.ndim:
        return _named(constant_op(value=array), name)
    return _named(literal_op(value=array.item(), dtype=array.dtype), name)


def as_tensor(value: Any, dtype: DType | None = None) -> Tensor:
    """`value` if it is a tensor, and otherwise a constant, of type `dtype` if that is given."""
    return value if isinstance(value, Tensor) else constant(value, dtype)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """A tensor that holds one value everywhere.

    >>> nf.run(nf.full((2,), 7)).tolist()
    [7, 7]
    """
    value = as_tensor(fill_value, dtype)
    return (value if dtype is None else value.astype(dtype)).broadcast_to(shape)


def zeros(shape: Any, dtype: Any = None) -> Tensor:
    """Zeros, of the default float type unless another is given.

    >>> nf.run(nf.zeros(2)).tolist()
    [0.0, 0.0]
    """
    return full(shape, 0, as_dtype(dtype))


def ones(shape: Any, dtype: Any = None) -> Tensor:
    """Ones, of the default float type unless another is given.

    >>> nf.run(nf.ones((1, 2), "int32")).tolist()
    [[1, 1]]
    """
    return full(shape, 1, as_dtype(dtype))


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """One value everywhere, with the shape and by default the type of `x`.

    >>> nf.run(nf.full_like([1.0, 2.0], 7)).tolist()
    [7.0, 7.0]
    """
    like = as_tensor(x)
    result = full(like.shape, fill_value, like.dtype if dtype is None else dtype)
    if not isinstance(fill_value, Tensor):
        note_shaped_like(result, like)
    return result


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    """Zeros with the shape and by default the type of `x`.

    >>> nf.run(nf.zeros_like([1, 2])).tolist()
    [0, 0]
    """
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    """Ones with the shape and by default the type of `x`.

    >>> nf.ones_like(nf.placeholder(("batch", 3))).shape
    (batch, 3)
    """
    return full_like(x, 1, dtype)


def uniform_value(x: Value) -> float | None:
    """The one number that fills `x`, if that is known without running anything."""
    node = x.node
    while node.op.kind is Kind.VIEW:
        node = node.inputs[0].node
    return node.attrs["value"] if node.op is literal_op else None


def checked_shape(shape: Any) -> dims.Shape:
    """A user's shape, refused if it has a negative size."""
    result = dims.as_shape(shape)
    if any(isinstance(dim, int) and dim < 0 for dim in result):
        raise ShapeError(
            f"A size cannot be negative, but the shape is {dims.show(result)}. "
            'For a size that varies, write a name such as "batch", or None.'
        )
    return result


def _named(tensor: Tensor, name: str | None) -> Tensor:
    tensor.label = None if name is None else str(name)
    return tensor


def _frozen(value: Any, dtype: Any) -> Array:
    """A read-only, row-major copy of the user's data."""
    if callable(value):
        name = getattr(value, "__name__", None) or getattr(value, "name", type(value).__name__)
        remedy = "Call it on its input, and pass the result: net(x) in the place of net."
        raise misfit(f"A tensor is needed here, but {name} is a module or a function", remedy)
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise misfit("A tensor cannot hold masked values", "Fill them first, with data.filled(0).")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise GraphError(f"These values do not form an array: {error}") from None
    nearest = nearest_dtype(array.dtype)
    target = nearest if dtype is None else as_dtype(dtype)
    with np.errstate(all="ignore"), limits.allocating("A tensor's value", array.shape):
        copy = np.array(array, target, order="C")
    if target.kind in "iu" and not np.array_equal(copy, array):
        raise DTypeError(f"The value {array[copy != array].flat[0]} does not fit in {target}.")
    if array.ndim and dtype is None and array.itemsize > target.itemsize and np.isinf(copy).any():
        for lost in array[np.isinf(copy) & np.isfinite(array)][:1]:
            warn(f'The value {lost} becomes infinite in {target}. Give the type "float64".')
    copy.flags.writeable = False
    return copy
