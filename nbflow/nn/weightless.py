"""Ops without weights as layers, for use in a `Sequential`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from nbflow import ops
from nbflow.nn.module import Module
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.random import checked_keep_prob


class Flatten(Module):
    """Reshapes (N, ...) to (N, features)."""

    def __call__(self, x: Any) -> Tensor:
        return ops.flatten(x)


class Unflatten(Module):
    """Reshapes (N, features) to (N, *shape)."""

    def __init__(self, shape: Any) -> None:
        self.shape = shape

    def __call__(self, x: Any) -> Tensor:
        return ops.unflatten(x, self.shape)


class Dropout(Module):
    """`nf.dropout`: in a training step, keeps each element with the probability `keep_prob`."""

    def __init__(self, *, keep_prob: Any, inverted: bool = True, seed: int | None = None) -> None:
        self.keep_prob, self.inverted, self.seed = checked_keep_prob(keep_prob), inverted, seed

    def __call__(self, x: Any) -> Tensor:
        return ops.dropout(x, keep_prob=self.keep_prob, inverted=self.inverted, seed=self.seed)


class _Pool(Module):
    _pool: ClassVar[Callable[..., Tensor]]

    def __init__(self, size: Any, stride: Any = None, padding: Any = 0) -> None:
        self.size, self.stride, self.padding = size, stride, padding

    def __call__(self, x: Any) -> Tensor:
        return type(self)._pool(x, self.size, self.stride, self.padding)


class MaxPool1D(_Pool):
    """The maximum of each window of (N, C, L). The stride is `size` by default."""

    _pool = ops.max_pool1d


class MaxPool2D(_Pool):
    """The maximum of each window of (N, C, H, W). The stride is `size` by default."""

    _pool = ops.max_pool2d


class AvgPool1D(_Pool):
    """The mean of each window of (N, C, L). The stride is `size` by default."""

    _pool = ops.avg_pool1d


class AvgPool2D(_Pool):
    """The mean of each window of (N, C, H, W). The stride is `size` by default."""

    _pool = ops.avg_pool2d


class Upsample(Module):
    """(N, C, ...) made `scale` times as large, by "nearest" or "linear" interpolation."""

    def __init__(self, scale: Any, mode: str = "nearest") -> None:
        self.scale, self.mode = scale, mode

    def __call__(self, x: Any) -> Tensor:
        return ops.upsample(x, self.scale, self.mode)
