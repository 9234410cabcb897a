"""Converters for the ONNX ops that make a tensor from attributes, a shape or random draws."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow import ops
from nbflow.formats.onnx.importing.static import known, listed, single
from nbflow.formats.onnx.protocol import dtype_of
from nbflow.ir import dims
from nbflow.ir.graph import Rule
from nbflow.ir.types import FLOAT32, INT64, Array, DType
from nbflow.ops.core.sources import iota_op
from nbflow.ops.core.tensor import Tensor


def _constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    if value is not None:
        return ops.constant(value, value.dtype)
    (given,) = (v for v in (value_float, value_floats, value_int, value_ints) if v is not None)
    return ops.constant(given, INT64 if value_float is None and value_floats is None else FLOAT32)


def _constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = np.zeros(1, FLOAT32) if value is None else value
    return ops.full(listed(shape, "shape"), fill.item(), fill.dtype)


def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    part = x.shape[start:end]
    if all(isinstance(dim, int) for dim in part):
        return ops.constant(part, INT64)
    return ops.stack([ops.constant(dim, INT64) for dim in part])


def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    """Range. Only the length has to be known, so floats may be sizes that were cast."""
    if start.dtype.kind == "f":
        steps = ops.cast(ops.ceil((limit - start) / delta), INT64)
    else:
        steps = -((start - limit) // delta)
    size = single(steps, "length")
    never_negative = isinstance(size, dims.Size) and min(size.terms.values()) > 0
    positions = iota_op(size=size if never_negative else dims.larger(size, 0))
    return ops.reshape(start, ()) + ops.cast(positions, start.dtype) * ops.reshape(delta, ())


def _eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = (iota_op(size=dim) for dim in x.shape)
    return ops.cast(ops.equal(rows[:, None] + k, columns), _type(dtype, x.dtype))


def _one_hot(ids: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    """OneHot. Unlike `nf.one_hot`, an id that is out of range is no error: its row is all off."""
    classes = single(ops.cast(depth, INT64), "depth")
    ids = ops.cast(ids, INT64)
    hot = ops.equal(ops.where(ids < 0, ids + classes, ids)[..., None], iota_op(size=classes))
    return ops.moveaxis(ops.where(hot, values[1], values[0]), -1, axis)


def _type(given: int | None, default: DType) -> DType:
    return default if given is None else dtype_of(given)


def _seed(seed: float | None) -> int | None:
    return None if seed is None else int(np.float32(seed).view(np.uint32))


def _uniform(
    like: Any = None,
    *,
    shape: Any = None,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    shape, own = (shape, FLOAT32) if like is None else like.type
    return ops.random_uniform(shape, low, high, dtype=_type(dtype, own), seed=_seed(seed))


def _normal(
    like: Any = None,
    *,
    shape: Any = None,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    shape, own = (shape, FLOAT32) if like is None else like.type
    return ops.random_normal(shape, mean, scale, dtype=_type(dtype, own), seed=_seed(seed))


def _bernoulli(p: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    return ops.cast(_uniform(p, seed=seed) < p, _type(dtype, p.dtype))


def _dropout(
    x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: Any = None
) -> tuple[Tensor, Tensor]:
    """Dropout. As ONNX defines it, the file says whether it drops, not the step's `training`."""
    mode = np.False_ if training is None else known(training)
    if mode is not None and not mode:
        return x, ops.ones_like(x, bool)
    rate = 0.5 if ratio is None else ops.stop_gradient(ops.cast(ratio, x.dtype))
    rate = ops.where(training, rate, ops.zeros((), x.dtype))
    kept = _uniform(x, seed=seed) >= rate
    return ops.where(kept, x / (1 - rate), 0), kept


TABLE: dict[str, Rule] = {
    "Bernoulli": _bernoulli,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "EyeLike": _eye_like,
    "OneHot": _one_hot,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
    "Range": _range,
    "Shape": _shape,
    "Size": lambda x: ops.constant(x.size, INT64),
}
