"""Llama: GPT-2's plan with rotary positions, shared keys and values, RMS norms and a gated MLP."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbflow import nn, ops
from nbflow.models.family import LABELS, Family, activation
from nbflow.models.generation import Cache, LanguageModel
from nbflow.models.transformer import SMALL, checked_tokens, join_heads, split_heads
from nbflow.nn.attention import attend
from nbflow.ops.core.tensor import Tensor


@dataclass(frozen=True)
class LlamaConfig:
    """The sizes of a Llama. The defaults are those of the first, with 7 billion weights."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    rope_theta: float = 10000.0
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    attention_dropout: float = 0.0


class Attention(nn.Module):
    """Causal attention in which each group of query heads shares one head of keys and values."""

    def __init__(self, config: LlamaConfig) -> None:
        features, heads, bias = (
            config.hidden_size,
            config.num_attention_heads,
            config.attention_bias,
        )
        shared = config.num_key_value_heads or heads
        self.depth = depth = config.head_dim or features // heads
        self.query = nn.Dense(features, heads * depth, bias=bias, init=SMALL)
        self.key = nn.Dense(features, shared * depth, bias=bias, init=SMALL)
        self.value = nn.Dense(features, shared * depth, bias=bias, init=SMALL)
        self.output = nn.Dense(heads * depth, features, bias=bias, init=SMALL)
        self.group, self.base = heads // shared, config.rope_theta
        self.keep_prob = 1 - config.attention_dropout

    def __call__(self, x: Tensor, mask: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        q, k, v = (split_heads(f(x), self.depth) for f in (self.query, self.key, self.value))
        positions = cache.positions[:, None] if cache else None
        q, k = ops.rotary(q, positions, self.base), ops.rotary(k, positions, self.base)
        if cache:
            k, v, mask = cache.extend(k, v)
        k, v = self._for_each_query(k), self._for_each_query(v)
        return self.output(join_heads(attend(q, k, v, mask, not cache, self.keep_prob)))

    def _for_each_query(self, x: Tensor) -> Tensor:
        batch, shared, time, depth = x.shape
        repeated = ops.broadcast_to(x[:, :, None], (batch, shared, self.group, time, depth))
        return repeated.reshape(batch, shared * self.group, time, depth)


class GatedMLP(nn.Module):
    """An MLP in which one widening of the features, once bent, multiplies another (SwiGLU)."""

    def __init__(self, config: LlamaConfig) -> None:
        features, hidden, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate = nn.Dense(features, hidden, bias=bias, init=SMALL)
        self.activation = activation(config.hidden_act)
        self.up = nn.Dense(features, hidden, bias=bias, init=SMALL)
        self.down = nn.Dense(hidden, features, bias=bias, init=SMALL)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """Attention and then an MLP, each of which adds its result to the residual stream."""

    def __init__(self, config: LlamaConfig) -> None:
        self.attention_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attention = Attention(config)
        self.mlp_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedMLP(config)

    def __call__(self, x: Tensor, mask: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), mask, cache)
        return x + self.mlp(self.mlp_norm(x))


class Llama(LanguageModel):
    """Token ids (batch, time) to the logits of each next token (batch, time, vocabulary).

    With `classes`, it gives logits (batch, classes) instead; with 0, the last hidden states.

    >>> config = nf.models.LlamaConfig(50, 8, 16, num_hidden_layers=2, num_attention_heads=2)
    >>> nf.models.Llama(config)([[1, 2, 3]]).shape
    (1, 3, 50)
    """

    def __init__(self, config: LlamaConfig, classes: int | None = None) -> None:
        self.config, self.classes, self.context = config, classes, config.max_position_embeddings
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size, init=SMALL)
        self.blocks = [Block(config) for _ in range(config.num_hidden_layers)]
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.add_head(config.hidden_size)

    def __call__(self, tokens: Any, mask: Any = None, *, cache: Cache | None = None) -> Tensor:
        tokens, real = checked_tokens(tokens, mask)
        x = self.tokens(tokens)
        visible = None if real is None else real[:, None, None]
        for block in self.blocks:
            x = block(x, visible, cache)
        return self.apply_head(self.norm(x), tokens, real)


FAMILY = Family(
    Llama,
    LlamaConfig,
    architectures={
        "LlamaForCausalLM": {},
        "LlamaModel": {"classes": 0},
        "LlamaForSequenceClassification": {"classes": LABELS},
    },
    only={
        "is_causal": [True],
        "rope_type": ["default"],
        "rope_interleaved": [False],
        "partial_rotary_factor": [1.0],
        "sliding_window": [None],
    },
    prefix="model.",
    keys={
        "embed_tokens": "tokens",
        "layers.*.input_layernorm": "blocks.*.attention_norm",
        "layers.*.self_attn.q_proj": "blocks.*.attention.query",
        "layers.*.self_attn.k_proj": "blocks.*.attention.key",
        "layers.*.self_attn.v_proj": "blocks.*.attention.value",
        "layers.*.self_attn.o_proj": "blocks.*.attention.output",
        "layers.*.post_attention_layernorm": "blocks.*.mlp_norm",
        "layers.*.mlp.gate_proj": "blocks.*.mlp.gate",
        "layers.*.mlp.up_proj": "blocks.*.mlp.up",
        "layers.*.mlp.down_proj": "blocks.*.mlp.down",
        "norm": "norm",
        "lm_head": "head",
        "score": "head",
    },
    unused=[".rotary_emb.inv_freq"],
)
