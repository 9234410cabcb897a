"""Multi-head attention."""

from __future__ import annotations

from typing import Any

from nbflow import ops
from nbflow.ir.errors import GraphError
from nbflow.ir.messages import shape_error
from nbflow.nn.dense import Dense
from nbflow.nn.initialisers import Initialiser, glorot_uniform, require_sizes
from nbflow.nn.module import Module
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor


class MultiHeadAttention(Module):
    """Self- or cross-attention on (batch, time, features). The heads share out the features."""

    def __init__(
        self, features: int, heads: int, *, causal: bool = False, init: Initialiser = glorot_uniform
    ) -> None:
        require_sizes(self, features=features, heads=heads)
        if features % heads:
            raise GraphError(f"MultiHeadAttention cannot share {features} among {heads} heads.")
        self.query = Dense(features, features, init=init)
        self.key = Dense(features, features, init=init)
        self.value = Dense(features, features, init=init)
        self.output = Dense(features, features, init=init)
        self.heads, self.causal = heads, causal

    def __call__(
        self, x: Any, context: Any = None, *, mask: Any = None, causal: bool | None = None
    ) -> Tensor:
        """`x` attends to `context` (batch, other time, features), or else to itself.

        `mask` is true where attending is allowed: (time, other time), with a batch axis in front,
        or with a batch and a head axis. For padding, give it as (batch, 1, other time).
        """
        context = x if context is None else context
        q, k, v = map(self._split, (self.query(x), self.key(context), self.value(context)))
        mask = None if mask is None else as_tensor(mask)
        if mask is not None and mask.ndim == 3:
            mask = mask[:, None]
        heads = ops.attention(q, k, v, mask, self.causal if causal is None else causal)
        joined = ops.swapaxes(heads, -2, -3)
        return self.output(ops.reshape(joined, (*joined.shape[:-2], self.output.weight.shape[0])))

    def _split(self, x: Tensor) -> Tensor:
        if x.ndim < 2:
            raise shape_error("MultiHeadAttention needs (batch, time, features)", [x])
        shape = (*x.shape[:-1], self.heads, x.shape[-1] // self.heads)
        return ops.swapaxes(ops.reshape(x, shape), -2, -3)
