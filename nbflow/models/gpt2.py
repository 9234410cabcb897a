"""GPT-2, a transformer that predicts each next token from those before it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbflow import nn, ops
from nbflow.ir.errors import GraphError
from nbflow.models.family import LABELS, Family
from nbflow.models.generation import Cache, LanguageModel
from nbflow.models.transformer import (
    MLP,
    SMALL,
    checked_tokens,
    join_heads,
    positions_of,
    split_heads,
)
from nbflow.nn.attention import attend
from nbflow.ops.core.tensor import Tensor


@dataclass(frozen=True)
class GPT2Config:
    """The sizes of a GPT-2. The defaults are those of the smallest, with 124 million weights."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True
    pad_token_id: int | None = None


class Attention(nn.Module):
    """Each position takes a weighted mean of the values at the positions up to its own."""

    def __init__(self, config: GPT2Config) -> None:
        if config.n_embd % config.n_head:
            raise GraphError(f"{config.n_head} heads cannot share {config.n_embd} features.")
        self.qkv = nn.Dense(config.n_embd, 3 * config.n_embd, init=SMALL)
        self.output = nn.Dense(config.n_embd, config.n_embd, init=SMALL)
        self.depth, self.keep_prob = config.n_embd // config.n_head, 1 - config.attn_pdrop

    def __call__(self, x: Tensor, mask: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        q, k, v = (split_heads(part, self.depth) for part in ops.split(self.qkv(x), 3, axis=-1))
        if cache:
            k, v, mask = cache.extend(k, v)
        return self.output(join_heads(attend(q, k, v, mask, not cache, self.keep_prob)))


class Block(nn.Module):
    """Attention and then an MLP, each of which adds its result to the residual stream."""

    def __init__(self, config: GPT2Config) -> None:
        features, eps = config.n_embd, config.layer_norm_epsilon
        self.attention_norm = nn.LayerNorm(features, eps)
        self.attention = Attention(config)
        self.mlp_norm = nn.LayerNorm(features, eps)
        self.mlp = MLP(features, config.n_inner or 4 * features, config.activation_function)
        self.dropout = nn.Dropout(keep_prob=1 - config.resid_pdrop)

    def __call__(self, x: Tensor, mask: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), mask, cache))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT2(LanguageModel):
    """Token ids (batch, time) to the logits of each next token (batch, time, vocabulary).

    With `classes`, it gives logits (batch, classes) instead; with 0, the last hidden states.

    >>> config = nf.models.GPT2Config(vocab_size=50, n_embd=8, n_layer=2, n_head=2)
    >>> nf.models.GPT2(config)([[1, 2, 3]]).shape
    (1, 3, 50)
    """

    def __init__(self, config: GPT2Config, classes: int | None = None) -> None:
        self.config, self.classes, self.context = config, classes, config.n_positions
        self.tokens = nn.Embedding(config.vocab_size, config.n_embd, init=SMALL)
        self.positions = nn.Embedding(config.n_positions, config.n_embd, init=SMALL)
        self.dropout = nn.Dropout(keep_prob=1 - config.embd_pdrop)
        self.blocks = [Block(config) for _ in range(config.n_layer)]
        self.norm = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.add_head(config.n_embd)

    def __call__(self, tokens: Any, mask: Any = None, *, cache: Cache | None = None) -> Tensor:
        tokens, real = checked_tokens(tokens, mask)
        positions = cache.positions if cache else positions_of(tokens, self.positions)
        x = self.dropout(self.tokens(tokens) + self.positions(positions))
        visible = None if real is None else real[:, None, None]
        for block in self.blocks:
            x = block(x, visible, cache)
        return self.apply_head(self.norm(x), tokens, real)


FAMILY = Family(
    GPT2,
    GPT2Config,
    architectures={
        "GPT2LMHeadModel": {},
        "GPT2Model": {"classes": 0},
        "GPT2ForSequenceClassification": {"classes": LABELS},
    },
    only={
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
        "is_causal": [True],
    },
    prefix="transformer.",
    keys={
        "wte": "tokens",
        "wpe": "positions",
        "h.*.ln_1": "blocks.*.attention_norm",
        "h.*.attn.c_attn": "blocks.*.attention.qkv",
        "h.*.attn.c_proj": "blocks.*.attention.output",
        "h.*.ln_2": "blocks.*.mlp_norm",
        "h.*.mlp.c_fc": "blocks.*.mlp.up",
        "h.*.mlp.c_proj": "blocks.*.mlp.down",
        "ln_f": "norm",
        "lm_head": "head",
        "score": "head",
    },
    unused=[".attn.bias", ".attn.masked_bias"],
    untransposed=("blocks.",),
)
