"""The vision transformer (ViT), which reads an image as a sequence of patches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from nbflow import nn, ops
from nbflow.models.family import LABELS, Family
from nbflow.models.images import checked_images
from nbflow.models.transformer import MLP, SMALL
from nbflow.nn.initialisers import weights
from nbflow.ops.core.tensor import Tensor


@dataclass(frozen=True)
class ViTConfig:
    """The sizes of a ViT. The defaults are those of the base model, with 86 million weights."""

    image_size: int | tuple[int, int] = 224
    patch_size: int | tuple[int, int] = 16
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    num_channels: int = 3
    hidden_act: str = "gelu"
    qkv_bias: bool = True
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    layer_norm_eps: float = 1e-12


class Embeddings(nn.Module):
    """A vector for each patch, after one that stands for the class; each plus its position's."""

    def __init__(self, config: ViTConfig) -> None:
        features, patch = config.hidden_size, config.patch_size
        self.size = tuple(np.broadcast_to(config.image_size, 2).tolist())
        count = int(np.prod(np.array(self.size) // patch))
        self.patches = nn.Conv2D(config.num_channels, features, patch, patch, init=SMALL)
        self.class_token = weights(SMALL, (1, 1, features), 1, features, "class_token")
        self.positions = weights(SMALL, (1, 1 + count, features), 1, features, "positions")
        self.dropout = nn.Dropout(keep_prob=1 - config.hidden_dropout_prob)

    def __call__(self, images: Tensor) -> Tensor:
        grid = self.patches(images)
        batch, features, rows, columns = grid.shape
        patches = grid.reshape(batch, features, rows * columns).transpose(0, 2, 1)
        first = ops.broadcast_to(self.class_token, (batch, 1, features))
        return self.dropout(ops.concatenate([first, patches], axis=1) + self.positions)


class Block(nn.Module):
    """Attention and then an MLP, each of which adds its result to the residual stream."""

    def __init__(self, config: ViTConfig) -> None:
        features, eps = config.hidden_size, config.layer_norm_eps
        self.attention_norm = nn.LayerNorm(features, eps)
        heads, kept = config.num_attention_heads, 1 - config.attention_probs_dropout_prob
        self.attention = nn.MultiHeadAttention(features, heads, keep_prob=kept, init=SMALL)
        if not config.qkv_bias:
            self.attention.query.bias = self.attention.key.bias = self.attention.value.bias = None
        self.mlp_norm = nn.LayerNorm(features, eps)
        self.mlp = MLP(features, config.intermediate_size, config.hidden_act)
        self.dropout = nn.Dropout(keep_prob=1 - config.hidden_dropout_prob)

    def __call__(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class ViT(nn.Module):
    """Images (batch, channels, height, width) to logits (batch, classes).

    With 0 classes, it gives the last hidden states (batch, 1 + patches, features).

    >>> config = nf.models.ViTConfig(8, 4, 8, 16, num_hidden_layers=2, num_attention_heads=2)
    >>> nf.models.ViT(config, classes=10)(nf.zeros((5, 3, 8, 8))).shape
    (5, 10)
    """

    def __init__(self, config: ViTConfig, classes: int = 1000) -> None:
        self.config = config
        self.embeddings = Embeddings(config)
        self.blocks = [Block(config) for _ in range(config.num_hidden_layers)]
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.head = nn.Dense(config.hidden_size, classes, init=SMALL) if classes else None

    def __call__(self, images: Any) -> Tensor:
        x = self.embeddings(checked_images(images, self.config.num_channels, self.embeddings.size))
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        return self.head(x[:, 0]) if self.head else x


FAMILY = Family(
    ViT,
    ViTConfig,
    architectures={"ViTForImageClassification": {"classes": LABELS}, "ViTModel": {"classes": 0}},
    only={},
    prefix="vit.",
    keys={
        "embeddings.patch_embeddings.projection": "embeddings.patches",
        "embeddings.cls_token": "embeddings.class_token",
        "embeddings.position_embeddings": "embeddings.positions",
        "encoder.layer.*.layernorm_before": "blocks.*.attention_norm",
        "encoder.layer.*.attention.attention.query": "blocks.*.attention.query",
        "encoder.layer.*.attention.attention.key": "blocks.*.attention.key",
        "encoder.layer.*.attention.attention.value": "blocks.*.attention.value",
        "encoder.layer.*.attention.output.dense": "blocks.*.attention.output",
        "encoder.layer.*.layernorm_after": "blocks.*.mlp_norm",
        "encoder.layer.*.intermediate.dense": "blocks.*.mlp.up",
        "encoder.layer.*.output.dense": "blocks.*.mlp.down",
        "layernorm": "norm",
        "pooler.dense": "pooler",
        "classifier": "head",
    },
)
