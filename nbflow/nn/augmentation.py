"""Random changes to images (N, C, H, W), made inside a training step. Each image gets its own."""

from __future__ import annotations

from typing import Any

from nbflow import ops
from nbflow.ir import dims
from nbflow.ir.habits import misfit
from nbflow.ir.messages import explain, shape_error, warn
from nbflow.nn.layer import RandomLayer
from nbflow.ops.core.modes import if_training
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.neural.convolution import require_channels_first
from nbflow.ops.neural.windows import per_axis


def _images(layer: str, x: Any) -> Tensor:
    images = as_tensor(x)
    require_channels_first(layer, images, 2)
    if images.shape[3] in (1, 3) and images.shape[1] not in (1, 2, 3, 4):
        remedy = "If the channels are last, move them with nf.moveaxis(x, -1, 1)."
        warn(explain(f"{layer} needs (batch, channels, height, width)", [images], remedy))
    return images


class RandomFlip(RandomLayer):
    """In a training step, mirrors each image from left to right with the probability `p`.

    >>> nf.run(nn.RandomFlip(1)([[[[1, 2, 3]]]]), training=True).tolist()
    [[[[3, 2, 1]]]]
    """

    def __init__(self, p: float = 0.5, *, seed: int | None = None) -> None:
        if isinstance(p, str) or not 0 <= p <= 1:
            remedy = "It always mirrors from left to right."
            raise misfit(f"RandomFlip takes a probability from 0 to 1, not {p!r}", remedy)
        self.p, self.seed = p, seed

    def __call__(self, x: Any) -> Tensor:
        x = _images("RandomFlip", x)
        flipped = ops.random_uniform((x.shape[0], 1, 1, 1), seed=self._next_seed()) < self.p
        return if_training(ops.where(flipped, ops.flip(x, -1), x), x)


class RandomCrop(RandomLayer):
    """Pads each image with `padding` zeros all round, and cuts out a window of `size`.

    A training step puts the window anywhere, and any other step in the middle.

    >>> nn.RandomCrop(32, 4)(nf.placeholder(("batch", 3, 32, 32))).shape
    (batch, 3, 32, 32)
    """

    def __init__(self, size: Any, padding: int = 0, *, seed: int | None = None) -> None:
        if not hasattr(padding, "__index__") or padding < 0:
            raise misfit(f"RandomCrop needs as padding a whole number from 0 up, not {padding!r}")
        self.size, self.padding, self.seed = per_axis("RandomCrop", "size", size, 2), padding, seed

    def __call__(self, x: Any) -> Tensor:
        x = _images("RandomCrop", x)
        padded = ops.pad(x, [(0, 0), (0, 0), *[(self.padding, self.padding)] * 2])
        room = [whole - part for whole, part in zip(padded.shape[2:], self.size, strict=True)]
        if any(isinstance(free, int) and free < 0 for free in room):
            rule = f"RandomCrop needs images of at least {dims.show(self.size)} with their padding"
            raise shape_error(rule, [x], "Channels come first: (batch, channels, height, width).")
        draws = ops.random_uniform((2, x.shape[0], 1, 1, 1), seed=self._next_seed())
        anywhere = middle = padded
        for axis, free, size in zip((2, 3), room, self.size, strict=True):
            window = ops.expand_dims(ops.arange(size), range(1, 4 - axis))
            start = ops.cast(draws[axis - 2] * (free + 1), "int64")
            anywhere = ops.take_along_axis(anywhere, start + window, axis)
            middle = ops.take(middle, free // 2 + ops.arange(size), axis)
        return if_training(anywhere, middle)
