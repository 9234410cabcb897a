"""BERT, a transformer in which every token sees every other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from nbflow import nn, ops
from nbflow.models.family import LABELS, Family, activation
from nbflow.models.transformer import MLP, SMALL, checked_tokens, positions_of
from nbflow.ops.core.tensor import Tensor


@dataclass(frozen=True)
class BERTConfig:
    """The sizes of a BERT. The defaults are those of the base model, with 110 million weights."""

    vocab_size: int = 30522
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "gelu"
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    layer_norm_eps: float = 1e-12


class Embeddings(nn.Module):
    """The sum of a vector for each token, one for its position and one for its segment."""

    def __init__(self, config: BERTConfig) -> None:
        features = config.hidden_size
        self.tokens = nn.Embedding(config.vocab_size, features, init=SMALL)
        self.positions = nn.Embedding(config.max_position_embeddings, features, init=SMALL)
        self.segments = nn.Embedding(config.type_vocab_size, features, init=SMALL)
        self.norm = nn.LayerNorm(features, config.layer_norm_eps)
        self.dropout = nn.Dropout(keep_prob=1 - config.hidden_dropout_prob)

    def __call__(self, tokens: Tensor, segments: Any = None) -> Tensor:
        x = self.tokens(tokens) + self.segments(0 if segments is None else segments)
        return self.dropout(self.norm(x + self.positions(positions_of(tokens, self.positions))))


class Block(nn.Module):
    """Attention and then an MLP. Each is added to its input, and the sum is normalised."""

    def __init__(self, config: BERTConfig) -> None:
        features, eps = config.hidden_size, config.layer_norm_eps
        heads, kept = config.num_attention_heads, 1 - config.attention_probs_dropout_prob
        self.attention = nn.MultiHeadAttention(features, heads, keep_prob=kept, init=SMALL)
        self.attention_norm = nn.LayerNorm(features, eps)
        self.mlp = MLP(features, config.intermediate_size, config.hidden_act)
        self.mlp_norm = nn.LayerNorm(features, eps)
        self.dropout = nn.Dropout(keep_prob=1 - config.hidden_dropout_prob)

    def __call__(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self.attention_norm(x + self.dropout(self.attention(x, mask=mask)))
        return self.mlp_norm(x + self.dropout(self.mlp(x)))


class MaskedTokenHead(nn.Module):
    """Scores every token of the vocabulary at each position, by its embedding."""

    def __init__(self, config: BERTConfig) -> None:
        self.transform = nn.Dense(config.hidden_size, config.hidden_size, init=SMALL)
        self.activation = activation(config.hidden_act)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.bias = ops.variable(np.zeros(config.vocab_size), name="bias")

    def __call__(self, x: Tensor, embeddings: Tensor) -> Tensor:
        return self.norm(self.activation(self.transform(x))) @ embeddings.T + self.bias


class BERT(nn.Module):
    """Token ids (batch, time) to the logits of the token at each place (batch, time, vocabulary).

    With `classes`, it gives logits (batch, classes) instead, or with `per_token` (batch, time,
    classes). With 0 classes, it gives the last hidden states.

    >>> config = nf.models.BERTConfig(50, 8, 16, num_hidden_layers=2, num_attention_heads=2)
    >>> nf.models.BERT(config, classes=3)([[1, 2, 0]], mask=[[1, 1, 0]]).shape
    (1, 3)
    """

    def __init__(
        self, config: BERTConfig, classes: int | None = None, per_token: bool = False
    ) -> None:
        self.config, self.classes, features = config, classes, config.hidden_size
        self.embeddings = Embeddings(config)
        self.blocks = [Block(config) for _ in range(config.num_hidden_layers)]
        self.pooler = (
            nn.Dense(features, features, init=SMALL) if classes and not per_token else None
        )
        if classes:
            rate = config.classifier_dropout
            rate = config.hidden_dropout_prob if rate is None else rate
            self.dropout = nn.Dropout(keep_prob=1 - rate)
            self.head: nn.Module = nn.Dense(features, classes, init=SMALL)
        elif classes is None:
            self.head = MaskedTokenHead(config)

    def __call__(self, tokens: Any, mask: Any = None, segments: Any = None) -> Tensor:
        """`segments` says which text of a pair each token belongs to: 0 or 1."""
        tokens, real = checked_tokens(tokens, mask)
        x = self.embeddings(tokens, segments)
        visible = None if real is None else real[:, None, None]
        for block in self.blocks:
            x = block(x, visible)
        if self.pooler:
            x = ops.tanh(self.pooler(x[:, 0]))
        if self.classes is None:
            x = self.head(x, self.embeddings.tokens.weight)
        elif self.classes:
            x = self.head(self.dropout(x))
        return x


FAMILY = Family(
    BERT,
    BERTConfig,
    architectures={
        "BertForMaskedLM": {},
        "BertForPreTraining": {},
        "BertModel": {"classes": 0},
        "BertForSequenceClassification": {"classes": LABELS},
        "BertForTokenClassification": {"classes": LABELS, "per_token": True},
    },
    only={
        "position_embedding_type": ["absolute"],
        "is_decoder": [False],
        "tie_word_embeddings": [True],
    },
    prefix="bert.",
    keys={
        "embeddings.word_embeddings": "embeddings.tokens",
        "embeddings.position_embeddings": "embeddings.positions",
        "embeddings.token_type_embeddings": "embeddings.segments",
        "embeddings.LayerNorm": "embeddings.norm",
        "encoder.layer.*.attention.self.query": "blocks.*.attention.query",
        "encoder.layer.*.attention.self.key": "blocks.*.attention.key",
        "encoder.layer.*.attention.self.value": "blocks.*.attention.value",
        "encoder.layer.*.attention.output.dense": "blocks.*.attention.output",
        "encoder.layer.*.attention.output.LayerNorm": "blocks.*.attention_norm",
        "encoder.layer.*.intermediate.dense": "blocks.*.mlp.up",
        "encoder.layer.*.output.dense": "blocks.*.mlp.down",
        "encoder.layer.*.output.LayerNorm": "blocks.*.mlp_norm",
        "pooler.dense": "pooler",
        "cls.predictions.transform.dense": "head.transform",
        "cls.predictions.transform.LayerNorm": "head.norm",
        "cls.predictions.bias": "head.bias",
        "classifier": "head",
    },
    unused=[
        "embeddings.position_ids",
        "predictions.decoder.weight",
        "predictions.decoder.bias",
        "seq_relationship.weight",
        "seq_relationship.bias",
    ],
)
