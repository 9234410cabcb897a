"""Convolutional layers. Channels come first: (batch, channels, height, width)."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from nbflow import ops
from nbflow.ir import dims
from nbflow.ir.errors import GraphError
from nbflow.ir.messages import counted, shape_error
from nbflow.nn.initialisers import Initialiser, glorot_uniform, require_sizes, weights, zero_bias
from nbflow.nn.layer import Layer
from nbflow.ops.core.promotion import promote
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.neural.windows import per_axis


class _Conv(Layer):
    _rank: ClassVar[int]
    _transposed: ClassVar[bool] = False
    _advice: ClassVar = {
        **dict.fromkeys(
            ["", "filters"], "Give the channels in and out, as in nn.Conv2D(1, 32, 3)."
        ),
        "data_format": "Channels come first. For (N, H, W, C), write nf.moveaxis(x, -1, 1).",
        "padding_mode": 'Pad first, as in nf.pad(x, widths, "reflect").',
    }

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        bias: bool = True,
        init: Initialiser = glorot_uniform,
    ) -> None:
        name = type(self).__name__
        require_sizes(self, inputs=inputs, outputs=outputs, groups=groups)
        if inputs % groups or outputs % groups:
            raise GraphError(
                f"{name} cannot share {inputs} inputs and {outputs} outputs among {groups} groups."
            )
        window = per_axis(name, "size", size, self._rank)
        whole, shared = (inputs, outputs) if self._transposed else (outputs, inputs)
        fan_in, fan_out = (n // groups * math.prod(window) for n in (inputs, outputs))
        self.weight = weights(init, (whole, shared // groups, *window), fan_in, fan_out, "weight")
        self.bias = zero_bias(outputs) if bias else None
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups

    def __call__(self, x: Any) -> Tensor:
        name, (rows, columns) = type(self).__name__, self.weight.shape[:2]
        x = promote(name, [x, self.weight])[0]
        inputs = int(rows if self._transposed else columns * self.groups)
        if x.ndim == self._rank + 2 and dims.agree(x.shape[1], inputs) is None:
            remedy = f"Give the layer {x.shape[1]} inputs."
            if x.shape[-1] == inputs:
                remedy += " If the channels are last, move them with nf.moveaxis(x, -1, 1)."
            raise shape_error(
                f"This {name} needs {counted(inputs, 'channel')} on axis 1", [x], remedy
            )
        y = self._product(x)
        return y if self.bias is None else y + ops.reshape(self.bias, (-1, *[1] * self._rank))

    def _product(self, x: Any) -> Tensor:
        geometry = self.stride, self.padding, self.dilation, self.groups
        return (ops.conv1d if self._rank == 1 else ops.conv2d)(x, self.weight, *geometry)


class Conv1D(_Conv):
    """A convolution of signals (N, inputs, L). `weight` is (outputs, inputs / groups, size).

    >>> nn.Conv1D(2, 8, 3)(nf.placeholder(("batch", 2, 10))).shape
    (batch, 8, 8)
    """

    _rank = 1


class Conv2D(_Conv):
    """A convolution of images (N, inputs, H, W). `weight` is (outputs, inputs / groups, KH, KW).

    >>> nn.Conv2D(3, 8, 3, padding="same")(nf.placeholder(("batch", 3, 32, 32))).shape
    (batch, 8, 32, 32)
    """

    _rank = 2


class _ConvTranspose(_Conv):
    _transposed = True

    def __init__(self, *arguments: Any, output_padding: Any = 0, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.output_padding = output_padding

    def _product(self, x: Any) -> Tensor:
        geometry = self.stride, self.padding, self.output_padding, self.dilation, self.groups
        transposed = ops.conv_transpose1d if self._rank == 1 else ops.conv_transpose2d
        return transposed(x, self.weight, *geometry)


class ConvTranspose1D(_ConvTranspose):
    """The transpose of `Conv1D`, with its arguments. `weight` is (inputs, outputs / groups, K).

    >>> nn.ConvTranspose1D(2, 8, 2, stride=2)(nf.placeholder(("batch", 2, 10))).shape
    (batch, 8, 20)
    """

    _rank = 1


class ConvTranspose2D(_ConvTranspose):
    """The transpose of `Conv2D`, with its arguments: a stride enlarges the image.

    >>> nn.ConvTranspose2D(8, 3, 2, stride=2)(nf.placeholder(("batch", 8, 7, 7))).shape
    (batch, 3, 14, 14)
    """

    _rank = 2
