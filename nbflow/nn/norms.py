"""Normalisation layers: they standardise their input, and then scale and shift it."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow import ops
from nbflow.ir import dims
from nbflow.ir.habits import misfit
from nbflow.ir.messages import explain, shape_error, warn
from nbflow.nn.initialisers import require_sizes, unit_scale, zero_bias
from nbflow.nn.layer import Layer
from nbflow.ops.core.modes import if_training, track
from nbflow.ops.core.promotion import promote
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.neural.normalisation import standardize


def _checked_eps(layer: Layer, eps: float) -> float:
    if isinstance(eps, int | float | np.number) and not eps >= 0:
        name = type(layer).__name__
        raise misfit(f"The eps of {name} is added to a variance, and cannot be {eps}")
    return eps


class LayerNorm(Layer):
    """Normalises each example of (..., features) over its features, which may be a shape.

    >>> nf.run(nn.LayerNorm(2, eps=0)([[1.0, 5.0]])).tolist()
    [[-1.0, 1.0]]
    """

    def __init__(self, features: Any, eps: float = 1e-5) -> None:
        for size in features if isinstance(features, tuple | list) else [features]:
            require_sizes(self, features=size)
        self.scale, self.bias = unit_scale(features), zero_bias(features)
        self.eps = _checked_eps(self, eps)

    def __call__(self, x: Any) -> Tensor:
        return ops.layer_norm(x, self.scale, self.bias, self.eps)


class RMSNorm(Layer):
    """Divides each example of (..., features) by its root mean square, and scales it.

    As in PyTorch, `eps` is by default the gap between 1 and the next float.

    >>> nf.run(nn.RMSNorm(2)([[4.0, -4.0]])).tolist()
    [[1.0, -1.0]]
    """

    def __init__(self, features: int, eps: float | None = None) -> None:
        require_sizes(self, features=features)
        self.scale = unit_scale(features)
        self.eps = float(np.finfo(self.scale.dtype).eps) if eps is None else _checked_eps(self, eps)

    def __call__(self, x: Any) -> Tensor:
        x = promote("RMSNorm", [x, self.scale])[0]
        if dims.agree_shapes(x.shape[-1:], self.scale.shape) is None:
            raise shape_error("RMSNorm needs its features on the last axis", [x, self.scale])
        mean_square = ops.mean(ops.square(x), -1, keepdims=True)
        return x * (1 / ops.sqrt(mean_square + self.eps)) * self.scale


def _channels_first(layer: Layer, x: Any, scale: Tensor) -> Tensor:
    name = type(layer).__name__
    tensor = promote(name, [x, scale])[0]
    rule = f"{name} needs its features on axis 1"
    remedy = "If the features are last, move them with nf.moveaxis(x, -1, 1)."
    if tensor.ndim < 2 or dims.agree(tensor.shape[1], scale.shape[0]) is None:
        raise shape_error(rule, [tensor, scale], remedy)
    if tensor.shape[1] != scale.shape[0] == tensor.shape[-1]:  # a dynamic dim, such as time
        warn(explain(rule, [tensor, scale], remedy))
    return tensor


def _aligned(feature: Tensor, x: Tensor) -> Tensor:
    """One value for each feature, shaped to broadcast against (N, features, ...)."""
    return ops.expand_dims(feature, range(1, x.ndim - 1))


class GroupNorm(Layer):
    """Normalises each example of (N, features, ...) over each of `groups` runs of its features.

    >>> nf.run(nn.GroupNorm(2, 4, eps=0)([[1.0, 3.0, 50.0, 10.0]])).round(3).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """

    def __init__(self, groups: int, features: int, eps: float = 1e-5) -> None:
        require_sizes(self, groups=groups, features=features)
        if features % groups:
            raise misfit(f"GroupNorm cannot share {features} features among {groups} groups")
        self.scale, self.bias = unit_scale(features), zero_bias(features)
        self.groups, self.eps = groups, _checked_eps(self, eps)

    def __call__(self, x: Any) -> Tensor:
        x = _channels_first(self, x, self.scale)
        members = self.scale.shape[0] // self.groups
        grouped = ops.reshape(x, (x.shape[0], self.groups, members, *x.shape[2:]))
        y = ops.reshape(standardize(grouped, tuple(range(2, grouped.ndim)), self.eps), x.shape)
        return y * _aligned(self.scale, x) + _aligned(self.bias, x)


class BatchNorm(Layer):
    """Normalises each feature of (N, features, ...) over the batch and the other axes.

    A training step uses the batch's statistics, and moves `running_mean` and `running_var` towards
    them by the share `momentum`. Any other step uses the running ones. So does a batch with one
    value for each feature, which has no variance; it leaves them as they are.

    >>> nf.run(nn.BatchNorm(1, eps=0)([[1.0], [5.0]]), training=True).tolist()
    [[-1.0], [1.0]]
    """

    def __init__(self, features: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        require_sizes(self, features=features)
        if not (isinstance(momentum, int | float | np.number) and 0 <= momentum <= 1):
            raise misfit(f"The momentum of BatchNorm is a share from 0 to 1, not {momentum!r}")
        if 0.9 <= momentum < 1:
            warn(
                f"BatchNorm's momentum is the share of each new batch, as in PyTorch. For Keras's "
                f"momentum={momentum}, write momentum={1 - momentum:.6g}."
            )
        self.scale, self.bias = unit_scale(features), zero_bias(features)
        self.running_mean = ops.variable(np.zeros(features), name="running_mean", trainable=False)
        self.running_var = ops.variable(np.ones(features), name="running_var", trainable=False)
        self.eps, self.momentum = _checked_eps(self, eps), float(momentum)

    def __call__(self, x: Any) -> Tensor:
        x = _channels_first(self, x, self.scale)
        axes = (0, *range(2, x.ndim))
        count = dims.count(x.shape[axis] for axis in axes)
        inverse_deviation = _aligned(1 / ops.sqrt(self.running_var + self.eps), x)
        usual = (x - _aligned(self.running_mean, x)) * inverse_deviation
        fresh = standardize(x, axes, self.eps)
        mean, unbiased = ops.mean(x, axes), ops.var(x, axes) * count / dims.larger(count - 1, 1)
        if not any(isinstance(size := x.shape[axis], int) and size > 1 for axis in axes):
            several = ops.constant(count) > 1
            fresh = ops.where(several, fresh, usual)
            mean = ops.where(several, mean, self.running_mean)
            unbiased = ops.where(several, unbiased, self.running_var)
        fresh = track(fresh, self.running_mean, mean, rate=self.momentum)
        fresh = track(fresh, self.running_var, unbiased, rate=self.momentum)
        return if_training(fresh, usual) * _aligned(self.scale, x) + _aligned(self.bias, x)
