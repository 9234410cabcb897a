"""Ops without weights as layers, for use in a `Sequential`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from nbflow import ops
from nbflow.ir.messages import warn
from nbflow.nn.layer import Layer, RandomLayer
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.random import checked_keep_prob


class Flatten(Layer):
    """Reshapes (N, ...) to (N, features).

    >>> nn.Flatten()(nf.placeholder(("batch", 3, 4))).shape
    (batch, 12)
    """

    def __init__(self) -> None:
        """It has no settings; this is here to say so when it is given some."""

    def __call__(self, x: Any) -> Tensor:
        return ops.flatten(x)


class Unflatten(Layer):
    """Reshapes (N, features) to (N, *shape).

    >>> nn.Unflatten((3, 4))(nf.placeholder(("batch", 12))).shape
    (batch, 3, 4)
    """

    def __init__(self, shape: Any) -> None:
        self.shape = shape

    def __call__(self, x: Any) -> Tensor:
        return ops.unflatten(x, self.shape)


class Dropout(RandomLayer):
    """`nf.dropout`: in a training step, keeps each element with the probability `keep_prob`.

    >>> nf.run(nn.Dropout(keep_prob=0.5)([1.0, 2.0])).tolist()
    [1.0, 2.0]
    """

    _advice: ClassVar = dict.fromkeys(
        ["", "p", "rate"],
        "Name the share that is kept: PyTorch's and Keras's Dropout(p) is "
        "nn.Dropout(keep_prob=1 - p).",
    )

    def __init__(self, *, keep_prob: Any, inverted: bool = True, seed: int | None = None) -> None:
        self.keep_prob, self.inverted, self.seed = checked_keep_prob(keep_prob), inverted, seed

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._advice and type(self) is Dropout:  # a subclass may have its own
            warn(
                f"Setting {name} on a Dropout changes nothing. Set keep_prob = 1 - {name}, before "
                "the layer is called."
            )
        super().__setattr__(name, value)

    def __call__(self, x: Any) -> Tensor:
        seed = self._next_seed()
        return ops.dropout(x, keep_prob=self.keep_prob, inverted=self.inverted, seed=seed)


class _Pool(Layer):
    _pool: ClassVar[Callable[..., Tensor]]

    def __init__(self, size: Any, stride: Any = None, padding: Any = 0) -> None:
        self.size, self.stride, self.padding = size, stride, padding

    def __call__(self, x: Any) -> Tensor:
        return type(self)._pool(x, self.size, self.stride, self.padding)


class MaxPool1D(_Pool):
    """The maximum of each window of (N, C, L). The stride is `size` by default.

    >>> nf.run(nn.MaxPool1D(2)([[[1, 2, 7, 3]]])).tolist()
    [[[2.0, 7.0]]]
    """

    _pool = ops.max_pool1d


class MaxPool2D(_Pool):
    """The maximum of each window of (N, C, H, W). The stride is `size` by default.

    >>> nn.MaxPool2D(2)(nf.placeholder(("batch", 3, 8, 8))).shape
    (batch, 3, 4, 4)
    """

    _pool = ops.max_pool2d


class AvgPool1D(_Pool):
    """The mean of each window of (N, C, L). The stride is `size` by default.

    >>> nf.run(nn.AvgPool1D(2)([[[1, 2, 7, 3]]])).tolist()
    [[[1.5, 5.0]]]
    """

    _pool = ops.avg_pool1d


class AvgPool2D(_Pool):
    """The mean of each window of (N, C, H, W). The stride is `size` by default.

    >>> nn.AvgPool2D(2)(nf.placeholder(("batch", 3, 8, 8))).shape
    (batch, 3, 4, 4)
    """

    _pool = ops.avg_pool2d


class Upsample(Layer):
    """(N, C, ...) made `scale` times as large, by "nearest" or "linear" interpolation.

    >>> nf.run(nn.Upsample(2)([[[1, 2]]])).tolist()
    [[[1.0, 1.0, 2.0, 2.0]]]
    """

    def __init__(self, scale: Any, mode: str = "nearest") -> None:
        self.scale, self.mode = scale, mode

    def __call__(self, x: Any) -> Tensor:
        return ops.upsample(x, self.scale, self.mode)
