"""The fully connected layer and the embedding table."""

from __future__ import annotations

from typing import Any, ClassVar

from nbflow import ops
from nbflow.ir import dims
from nbflow.ir.messages import shape_error
from nbflow.nn.initialisers import Initialiser, glorot_uniform, require_sizes, weights, zero_bias
from nbflow.nn.layer import Layer
from nbflow.ops.core.promotion import promote
from nbflow.ops.core.tensor import Tensor


class Dense(Layer):
    """A fully connected layer from (..., inputs) to (..., outputs): `x @ weight + bias`.

    >>> nn.Dense(64, 10)(nf.placeholder(("batch", 64))).shape
    (batch, 10)
    """

    _advice: ClassVar = dict.fromkeys(["", "units"], "Give both sizes, as in nn.Dense(784, 128).")

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = True, init: Initialiser = glorot_uniform
    ) -> None:
        require_sizes(self, inputs=inputs, outputs=outputs)
        self.weight = weights(init, (inputs, outputs), inputs, outputs, "weight")
        self.bias = zero_bias(outputs) if bias else None

    def __call__(self, x: Any) -> Tensor:
        x = promote("Dense", [x, self.weight])[0]
        if x.ndim and dims.agree(x.shape[-1], self.weight.shape[0]) is None:
            raise shape_error("matmul needs equal inner sizes", [x, self.weight], self._remedy(x))
        y = ops.matmul(x, self.weight)
        return y if self.bias is None else y + self.bias

    def _remedy(self, x: Tensor) -> str:
        (inputs, outputs), flat = self.weight.shape, dims.count(x.shape[1:])
        if x.ndim > 2 and flat == inputs:
            return "Flatten each example first, with nn.Flatten() or nf.flatten(x)."
        if x.ndim > 3:
            return f"Flatten each example with nn.Flatten(), and use nn.Dense({flat}, {outputs})."
        return f"Give the layer {x.shape[-1]} inputs: nn.Dense({x.shape[-1]}, {outputs})."


class Embedding(Layer):
    """A lookup from token ids (...) to the rows (..., features) of `weight` (tokens, features).

    >>> nn.Embedding(100, 8)([[3, 1, 4]]).shape
    (1, 3, 8)
    """

    _advice: ClassVar = dict.fromkeys(
        ["padding_idx", "mask_zero"],
        "Keep padding out where it is used: lengths= in a recurrent layer, mask= in attention, "
        "and ignore_index= in the loss.",
    )

    def __init__(self, tokens: int, features: int, *, init: Initialiser = glorot_uniform) -> None:
        require_sizes(self, tokens=tokens, features=features)
        self.weight = weights(init, (tokens, features), tokens, features, "weight")

    def __call__(self, ids: Any) -> Tensor:
        return ops.embedding(self.weight, ids)
