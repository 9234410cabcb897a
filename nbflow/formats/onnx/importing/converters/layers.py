"""Converters for ONNX's products and normalisations."""

from __future__ import annotations

from typing import Any

from nbflow import ops
from nbflow.ir.graph import Rule
from nbflow.ops.core.axes import one_axis
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.ops.shapes.slicing import slice_along


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """`values` (C,), shaped to broadcast against `x` (N, C, ...)."""
    return ops.expand_dims(values, range(1, x.ndim - 1))


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    left = ops.swapaxes(a, -1, -2) if trans_a and a.ndim > 1 else a
    y = _scaled(left @ (b.T if trans_b else b), alpha)
    return ops.cast(y if c is None or not beta else y + _scaled(c, beta), a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    """A product with a factor. Integers times a whole factor stay exact."""
    if factor == 1:
        return x
    if x.dtype.kind == "f":
        return x * factor
    return x * int(factor) if factor.is_integer() else ops.cast(x, "float64") * factor


def _moments(x: Tensor, axes: Any) -> tuple[Tensor, Tensor]:
    return ops.mean(x, axes, keepdims=True), ops.var(x, axes, keepdims=True)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    axes = tuple(range(one_axis("LayerNormalization", x, axis), x.ndim))
    bias = ops.zeros_like(scale) if bias is None else bias
    mean, variance = _moments(x, axes)
    inverse = 1 / ops.sqrt(variance + epsilon)
    if len(axes) == 1 and scale.shape == bias.shape == x.shape[-1:]:
        y = ops.layer_norm(x, scale, bias, epsilon)
    else:
        y = (x - mean) * inverse * scale + bias
    return y, ops.cast(mean, "float32"), ops.cast(inverse, "float32")


def _statistic(x: Tensor) -> Tensor:
    """A running statistic, kept from training: an exporter may merge it with an equal scale."""
    if isinstance(x, Variable) and x.node.attrs["trainable"]:
        return ops.constant(x.initial, x.dtype)
    return x


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    stored = used = [_statistic(mean), _statistic(variance)]
    if training_mode:
        axes = (0, *range(2, x.ndim))
        used = [ops.cast(ops.squeeze(moment, axes), mean.dtype) for moment in _moments(x, axes)]
    centre, spread, gain, shift = (
        per_channel(ops.cast(values, x.dtype), x) for values in (*used, scale, bias)
    )
    y = (x - centre) * (gain / ops.sqrt(spread + epsilon)) + shift
    moved = [old * momentum + new * (1 - momentum) for old, new in zip(stored, used, strict=True)]
    return (y, *moved) if training_mode else (y,)


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    mean, variance = _moments(x, tuple(range(2, x.ndim)))
    return (x - mean) / ops.sqrt(variance + epsilon) * per_channel(scale, x) + per_channel(bias, x)


def _lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    length = ops.norm(x, axis, True) if p == 2 else ops.sum(abs(x), axis, True)
    return ops.where(ops.equal(length, 0), 0, x / length)


def _local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ndim)]
    squares = ops.pad(ops.square(x), widths)
    nearby = ops.sum(ops.stack([slice_along(squares, 1, n, x.shape[1]) for n in range(size)]), 0)
    return x / (bias + alpha / size * nearby) ** beta


TABLE: dict[str, Rule] = {
    "BatchNormalization": _batch_norm,
    "Einsum": lambda *xs, equation: ops.cast(ops.einsum(equation, *xs), xs[0].dtype),
    "Gemm": _gemm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
    "LRN": _local_response_norm,
    "MatMul": lambda a, b: a @ b,
}
