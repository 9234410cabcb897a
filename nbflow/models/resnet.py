"""ResNet, a convolutional network whose blocks each add a correction to their input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbflow import nn, ops
from nbflow.ir.errors import FormatError
from nbflow.models.family import LABELS, Family, activation, supported
from nbflow.models.images import checked_images
from nbflow.ops.core.tensor import Tensor


@dataclass(frozen=True)
class ResNetConfig:
    """The sizes of a ResNet. The defaults are those of ResNet-50, with 26 million weights."""

    embedding_size: int = 64
    hidden_sizes: Sequence[int] = (256, 512, 1024, 2048)
    depths: Sequence[int] = (3, 4, 6, 3)
    layer_type: str = "bottleneck"
    num_channels: int = 3
    hidden_act: str = "relu"
    downsample_in_first_stage: bool = False

    def __post_init__(self) -> None:
        if len(self.depths) != len(self.hidden_sizes):
            raise FormatError("depths and hidden_sizes need the same length: one for each stage.")


class ConvNorm(nn.Module):
    """A convolution and a batch norm, whose bias serves both."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        self.conv = nn.Conv2D(
            inputs, outputs, size, stride, size // 2, bias=False, init=nn.he_normal
        )
        self.norm = nn.BatchNorm(outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Block(nn.Module):
    """Two 3x3 convolutions, or a bottleneck of 1x1, 3x3 and 1x1, added to the input."""

    def __init__(self, config: ResNetConfig, inputs: int, outputs: int, stride: int) -> None:
        if supported("The layer_type", config.layer_type, ["basic", "bottleneck"]) == "basic":
            self.layers = [ConvNorm(inputs, outputs, 3, stride), ConvNorm(outputs, outputs, 3)]
        else:
            narrow = outputs // 4
            self.layers = [
                ConvNorm(inputs, narrow, 1),
                ConvNorm(narrow, narrow, 3, stride),
                ConvNorm(narrow, outputs, 1),
            ]
        reshapes = inputs != outputs or stride != 1
        self.shortcut = ConvNorm(inputs, outputs, 1, stride) if reshapes else None
        self.activation = activation(config.hidden_act)

    def __call__(self, x: Tensor) -> Tensor:
        correction = x
        for layer in self.layers[:-1]:
            correction = ops.relu(layer(correction))
        correction = self.layers[-1](correction)
        return self.activation(correction + (self.shortcut(x) if self.shortcut else x))


class ResNet(nn.Module):
    """Images (batch, channels, height, width) to logits (batch, classes).

    With 0 classes, it gives the last feature maps (batch, features, height / 32, width / 32).

    >>> config = nf.models.ResNetConfig(8, hidden_sizes=[8, 16], depths=[1, 1])
    >>> nf.models.ResNet(config, classes=10)(nf.zeros((5, 3, 32, 32))).shape
    (5, 10)
    """

    def __init__(self, config: ResNetConfig, classes: int = 1000) -> None:
        self.config, features = config, config.embedding_size
        self.stem = ConvNorm(config.num_channels, features, 7, stride=2)
        self.activation = activation(config.hidden_act)
        self.pool = nn.MaxPool2D(3, stride=2, padding=1)
        self.stages: list[nn.Sequential] = []
        for width, depth in zip(config.hidden_sizes, config.depths, strict=True):
            stride = 2 if self.stages or config.downsample_in_first_stage else 1
            blocks = [Block(config, features, width, stride)]
            blocks += [Block(config, width, width, 1) for _ in range(depth - 1)]
            self.stages.append(nn.Sequential(*blocks))
            features = width
        self.head = nn.Dense(features, classes, init=nn.normal(0.02)) if classes else None

    def __call__(self, images: Any) -> Tensor:
        x = self.pool(self.activation(self.stem(checked_images(images, self.config.num_channels))))
        for stage in self.stages:
            x = stage(x)
        return self.head(ops.mean(x, (2, 3))) if self.head else x


FAMILY = Family(
    ResNet,
    ResNetConfig,
    architectures={
        "ResNetForImageClassification": {"classes": LABELS},
        "ResNetModel": {"classes": 0},
    },
    only={"downsample_in_bottleneck": [False]},
    prefix="resnet.",
    keys={
        "embedder.embedder.convolution": "stem.conv",
        "embedder.embedder.normalization": "stem.norm",
        "encoder.stages.*.layers.*.layer.*.convolution": "stages.*.layers.*.layers.*.conv",
        "encoder.stages.*.layers.*.layer.*.normalization": "stages.*.layers.*.layers.*.norm",
        "encoder.stages.*.layers.*.shortcut.convolution": "stages.*.layers.*.shortcut.conv",
        "encoder.stages.*.layers.*.shortcut.normalization": "stages.*.layers.*.shortcut.norm",
        "classifier.*": "head",
    },
    unused=[".num_batches_tracked"],
)
