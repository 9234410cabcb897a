"""The fully connected layer and the embedding table."""

from __future__ import annotations

from typing import Any

from nbflow import ops
from nbflow.nn.initialisers import Initialiser, glorot_uniform, require_sizes, weights, zero_bias
from nbflow.nn.module import Module
from nbflow.ops.core.tensor import Tensor


class Dense(Module):
    """A fully connected layer from (..., inputs) to (..., outputs): `x @ weight + bias`."""

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = True, init: Initialiser = glorot_uniform
    ) -> None:
        require_sizes(self, inputs=inputs, outputs=outputs)
        self.weight = weights(init, (inputs, outputs), inputs, outputs, "weight")
        self.bias = zero_bias(outputs) if bias else None

    def __call__(self, x: Any) -> Tensor:
        y = ops.matmul(x, self.weight)
        return y if self.bias is None else y + self.bias


class Embedding(Module):
    """A lookup from token ids (...) to the rows (..., features) of `weight` (tokens, features)."""

    def __init__(self, tokens: int, features: int, *, init: Initialiser = glorot_uniform) -> None:
        require_sizes(self, tokens=tokens, features=features)
        self.weight = weights(init, (tokens, features), tokens, features, "weight")

    def __call__(self, ids: Any) -> Tensor:
        return ops.embedding(self.weight, ids)
