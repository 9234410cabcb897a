"""Multi-head attention."""

from __future__ import annotations

from typing import Any, ClassVar

from nbflow import ops
from nbflow.ir.errors import GraphError
from nbflow.ir.messages import shape_error
from nbflow.nn.dense import Dense
from nbflow.nn.initialisers import Initialiser, glorot_uniform, require_sizes
from nbflow.nn.layer import Layer
from nbflow.ops.core.modes import if_training
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.neural.attention import attention_weights
from nbflow.ops.neural.masks import attention_mask
from nbflow.ops.random import checked_keep_prob


def _drops(keep_prob: Any) -> bool:
    return isinstance(keep_prob, Tensor) or bool(keep_prob != 1)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, keep_prob: Any
) -> Tensor:
    """`nf.attention`, with dropout on its weights in training steps. Only those store them."""
    if not _drops(keep_prob):
        return ops.attention(q, k, v, mask, causal)
    # The operands are chosen by the mode too, so that a step has no backward pass for the other.
    q0, k0, v0 = (if_training(ops.zeros_like(x), x) for x in (q, k, v))
    usual = ops.attention(q0, k0, v0, mask, causal)
    q, k, v = (if_training(x, ops.zeros_like(x)) for x in (q, k, v))
    weights = attention_weights(q, k, [] if mask is None else [mask], causal)
    return if_training(ops.dropout(weights, keep_prob=keep_prob) @ v, usual)


class MultiHeadAttention(Layer):
    """Self- or cross-attention on (batch, time, features). The heads share out the features.

    `keep_prob` below 1 is dropout on the attention weights.

    >>> x = nf.placeholder(("batch", "time", 8))
    >>> y, weights = nn.MultiHeadAttention(8, heads=2)(x, return_weights=True)
    >>> y.shape, weights.shape
    ((batch, time, 8), (batch, 2, time, time))
    """

    _advice: ClassVar = {
        "": "Keys and values come from one tensor: write layer(x), or layer(x, context).",
        "attn_mask": "Write mask=, which is true where attending is allowed: PyTorch's ~attn_mask.",
        "key_padding_mask": "Write mask=~padding[:, None], which is true at the real tokens.",
        "attention_mask": "Write mask=.",
        "is_causal": "Write causal=True.",
        "use_causal_mask": "Write causal=True.",
        "need_weights": "Write return_weights=True. Without it, the result is one tensor.",
        "batch_first": "Leave it out: the input is always (batch, time, features).",
        "dropout": "Write keep_prob=, the share of the attention weights that is kept.",
    }

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        causal: bool = False,
        keep_prob: Any = 1.0,
        init: Initialiser = glorot_uniform,
    ) -> None:
        require_sizes(self, features=features, heads=heads)
        if features % heads:
            raise GraphError(f"MultiHeadAttention cannot share {features} among {heads} heads.")
        self.query = Dense(features, features, init=init)
        self.key = Dense(features, features, init=init)
        self.value = Dense(features, features, init=init)
        self.output = Dense(features, features, init=init)
        self.heads, self.causal = heads, causal
        self.keep_prob = checked_keep_prob(keep_prob)

    def __call__(
        self,
        x: Any,
        context: Any = None,
        *,
        mask: Any = None,
        causal: bool | None = None,
        return_weights: bool = False,
    ) -> Any:
        """`x` attends to `context` (batch, other time, features), or else to itself.

        `mask` is true where attending is allowed: (time, other time), with a batch axis in front,
        or with a batch and a head axis. For padding, give it as (batch, 1, other time), or as
        (batch, other time) if it has the batch's own dim. With `return_weights`, the result comes
        with the weights (batch, heads, time, other time).
        """
        context = x if context is None else context
        q, k, v = map(self._split, (self.query(x), self.key(context), self.value(context)))
        allowed = None if mask is None else self._for_heads(as_tensor(mask), q, k)
        causal = self.causal if causal is None else causal
        masks = [] if allowed is None else [allowed]
        weights = attention_weights(q, k, masks, causal) if return_weights else None
        if weights is not None and _drops(self.keep_prob):
            weights = ops.dropout(weights, keep_prob=self.keep_prob)
        heads = attend(q, k, v, allowed, causal, self.keep_prob) if weights is None else weights @ v
        joined = ops.swapaxes(heads, -2, -3)
        y = self.output(ops.reshape(joined, (*joined.shape[:-2], self.output.weight.shape[0])))
        return y if weights is None else (y, weights)

    def _for_heads(self, mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
        """`mask` with all the axes of the scores, so that nothing is left to guess."""
        scores = (*q.shape[:-1], k.shape[-2])
        mask = attention_mask(
            "MultiHeadAttention", mask[:, None] if mask.ndim == 3 else mask, scores
        )
        return ops.expand_dims(mask, range(len(scores) - mask.ndim))

    def _split(self, x: Tensor) -> Tensor:
        if x.ndim < 2:
            raise shape_error("MultiHeadAttention needs (batch, time, features)", [x])
        shape = (*x.shape[:-1], self.heads, x.shape[-1] // self.heads)
        return ops.swapaxes(ops.reshape(x, shape), -2, -3)
