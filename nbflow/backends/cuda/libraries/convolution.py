"""Convolution and its two gradients by cuDNN, with the channels last in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbflow import ops
from nbflow.backends.cuda.libraries.cudnn_graphs import CudnnFunction
from nbflow.backends.cuda.libraries.function import Hardware
from nbflow.compiler.buffers import Strided
from nbflow.ir.graph import Node, Value
from nbflow.ir.types import FLOAT32, Type
from nbflow.ops.neural.convolution import conv_filters_op, conv_op, conv_transpose_op
from nbflow.ops.neural.windows import Slide

_FROM = 10**8
"""Multiply-adds. Smaller convolutions stay with generated kernels, which start sooner."""

_LARGE_IMAGES = 1 << 21
"""Elements from which a convolution with few multiply-adds, such as a depthwise one, counts too."""

_METHODS = {conv_op: "conv_fprop", conv_transpose_op: "conv_dgrad", conv_filters_op: "conv_wgrad"}


def by_cudnn(node: Node, hardware: Hardware) -> Sequence[Value] | None:
    """The result of a convolution or one of its gradients, if it is large enough."""
    (result, *_), method = node.outputs, _METHODS.get(node.op)  # type: ignore[call-overload]
    if method is None or not hardware.has_tensor_cores_for(result.dtype):
        return None  # without them, generated kernels are as fast as cuDNN's repeatable ones
    a, b = node.inputs
    roles = {"conv_fprop": (a, b, result), "conv_dgrad": (result, b, a)}
    images, filters, features = (x.sizes for x in roles.get(method, (a, result, b)))
    work, largest = math.prod(features + filters[1:]), max(map(math.prod, (images, features)))
    if (work < _FROM and largest < _LARGE_IMAGES) or largest >= 2**31:
        return None
    form, depthwise = hardware.form(FLOAT32), filters[1] == 1 < images[1]
    if depthwise and form.narrow and method == "conv_fprop":
        return None  # cuDNN would compile for up to 0.5 s, to save some microseconds
    slides = zip(node.attrs["along"], images[2:], strict=True)
    along = [slide._replace(padding=slide.border(size)) for slide, size in slides]
    along = [Slide(1), *along] if len(along) == 1 else along  # cuDNN has none over one axis
    function = Convolution((form, form), (form,), 2 * work, method, tuple(along))
    if not function.is_offered(hardware):
        return None
    operands = [ops.moveaxis(x, 1, -1) for x in (a, b)]
    shape = (result.shape[0], *result.shape[2:], result.shape[1])
    (y,) = function.of(*operands, results=[Type(shape, FLOAT32)])
    return [ops.moveaxis(y, -1, 1)]


@dataclass(frozen=True)
class Convolution(CudnnFunction):
    """Images, filters and features all have their channels last. cuDNN works out the groups."""

    name = "conv"

    method: str
    along: tuple[Slide, ...]

    def heuristic(self) -> str:
        """Forwards, A can pick a kernel without tensor cores. On gradients, B is no better."""
        return "B" if self.method == "conv_fprop" else "A"

    def described(self, operand: Strided, result: bool) -> tuple[Sequence[int], Sequence[int]]:
        shape, strides = operand.shape, operand.strides
        flat = len(shape) == 3
        dims = shape[0], shape[-1], *[1] * flat, *shape[1:-1]
        return dims, (strides[0], 1, *[strides[0]] * flat, *strides[1:-1])

    def node(self, graph: Any, *inputs: Any) -> Sequence[Any]:
        names = {"conv_fprop": ("image", "weight"), "conv_dgrad": ("loss", "filter")}
        result = getattr(graph, self.method)(
            **dict(zip(names.get(self.method, ("image", "loss")), inputs, strict=True)),
            pre_padding=[slide.padding[0] for slide in self.along],
            post_padding=[slide.padding[1] for slide in self.along],
            stride=[slide.stride for slide in self.along],
            dilation=[slide.dilation for slide in self.along],
        )
        return [result]
