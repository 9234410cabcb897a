"""Normalisation layers: they standardise their input, and then scale and shift it."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow import ops
from nbflow.ir import dims
from nbflow.ir.messages import shape_error
from nbflow.nn.initialisers import require_sizes, zero_bias
from nbflow.nn.module import Module
from nbflow.ops.core.modes import if_training, track
from nbflow.ops.core.promotion import promote
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.neural.normalisation import standardize


class LayerNorm(Module):
    """Normalises each example of (..., features) over its features."""

    def __init__(self, features: int, eps: float = 1e-5) -> None:
        require_sizes(self, features=features)
        self.scale = ops.variable(np.ones(features), name="scale")
        self.bias = zero_bias(features)
        self.eps = eps

    def __call__(self, x: Any) -> Tensor:
        return ops.layer_norm(x, self.scale, self.bias, self.eps)


class BatchNorm(Module):
    """Normalises each feature of (N, features, ...) over the batch and the other axes.

    A training step uses the batch's statistics, and moves `running_mean` and `running_var` towards
    them by the share `momentum`. Any other step uses the running ones.
    """

    def __init__(self, features: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        require_sizes(self, features=features)
        self.scale = ops.variable(np.ones(features), name="scale")
        self.bias = zero_bias(features)
        self.running_mean = ops.variable(np.zeros(features), name="running_mean", trainable=False)
        self.running_var = ops.variable(np.ones(features), name="running_var", trainable=False)
        self.eps, self.momentum = eps, float(momentum)

    def __call__(self, x: Any) -> Tensor:
        x = promote("BatchNorm", [x, self.scale])[0]
        if x.ndim < 2 or dims.agree(x.shape[1], self.scale.shape[0]) is None:
            remedy = "If the features are last, move them with nf.moveaxis(x, -1, 1)."
            raise shape_error("BatchNorm needs its features on axis 1", [x, self.scale], remedy)
        axes = (0, *range(2, x.ndim))

        def aligned(feature: Tensor) -> Tensor:
            return ops.expand_dims(feature, range(1, x.ndim - 1))

        count = dims.count(x.shape[axis] for axis in axes)
        unbiased = ops.var(x, axes) * count / dims.larger(count - 1, 1)
        fresh = standardize(x, axes, self.eps)
        fresh = track(fresh, self.running_mean, ops.mean(x, axes), rate=self.momentum)
        fresh = track(fresh, self.running_var, unbiased, rate=self.momentum)
        inverse_deviation = 1 / ops.sqrt(self.running_var + self.eps)
        usual = (x - aligned(self.running_mean)) * aligned(inverse_deviation)
        return if_training(fresh, usual) * aligned(self.scale) + aligned(self.bias)
