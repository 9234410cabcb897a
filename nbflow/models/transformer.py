"""The parts that several transformers share."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow import nn, ops
from nbflow.ir import dims
from nbflow.ir.errors import DTypeError
from nbflow.ir.messages import shape_error
from nbflow.models.family import activation
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.gather_scatter import in_range

SMALL = nn.normal(0.02)
"""How transformers start their weights."""


class MLP(nn.Module):
    """Widens each position's features, bends them, and narrows them again."""

    def __init__(self, features: int, hidden: int, bend: str) -> None:
        self.up = nn.Dense(features, hidden, init=SMALL)
        self.activation = activation(bend)
        self.down = nn.Dense(hidden, features, init=SMALL)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


def split_heads(x: Tensor, depth: int) -> Tensor:
    """(batch, time, heads * depth) to (batch, heads, time, depth)."""
    batch, time, features = x.shape
    return x.reshape(batch, time, features // depth, depth).transpose(0, 2, 1, 3)


def join_heads(x: Tensor) -> Tensor:
    """(batch, heads, time, depth) to (batch, time, heads * depth)."""
    batch, heads, time, depth = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, time, heads * depth)


def checked_tokens(tokens: Any, mask: Any) -> tuple[Tensor, Tensor | None]:
    """A user's token ids (batch, time), and their padding mask as bools."""
    refuse_text(tokens)
    tokens = as_tensor(tokens)
    if tokens.ndim != 2:
        remedy = "For a single text, write [ids]."
        raise shape_error("The model needs token ids of shape (batch, time)", [tokens], remedy)
    if mask is None:
        return tokens, None
    mask = as_tensor(mask)
    if dims.agree_shapes(mask.shape, tokens.shape) is None:
        rule = "The mask has a 1 for each token and a 0 for padding, so it needs the tokens' shape"
        raise shape_error(rule, [mask, tokens])
    if mask.dtype.kind == "f":  # one of 0 and -inf, to add to scores, would be read in reverse
        mask = in_range(mask, 2, "A mask with 1 for a token and 0 for padding", "value")
    return tokens, ops.cast(mask, bool)


def refuse_text(tokens: Any) -> None:
    """Raise if the user has not tokenised."""
    first = tokens[0] if isinstance(tokens, list | tuple) and tokens else tokens
    if isinstance(first, str) or hasattr(first, "ids") or hasattr(first, "keys"):
        raise DTypeError(
            f"The model takes an array of token ids, not a {type(first).__name__}. Write "
            "[nf.models.tokenizer(name).encode(text).ids]."
        )


def positions_of(tokens: Tensor, table: nn.Embedding) -> Tensor:
    """0, 1, 2, ... for `tokens`, which may not be more than `table` has learned positions for."""
    time, most = tokens.shape[1], table.weight.sizes[0]
    if isinstance(time, int) and time > most:
        raise shape_error(f"This model reads at most {most} tokens at once", [tokens])
    return in_range(ops.arange(time), most, f"A model that reads {most} tokens", "position")


def last_token(x: Tensor, tokens: Tensor, mask: Tensor | None, padding: int | None) -> Tensor:
    """Of (batch, time, features), the features of each text's last token that is not padding."""
    if mask is None and padding is None:
        return x[:, -1]
    real = ops.not_equal(tokens, padding) if mask is None else mask
    last = ops.argmax(ops.where(real, ops.arange(x.shape[1]), np.int64(0)), 1)
    return ops.take_along_axis(x, last[:, None, None], 1)[:, 0]
