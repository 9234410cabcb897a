"""Modules, layers and initialisers. Start with `module.py` and `dense.py`. `__all__` is public."""

import typing as _typing

from nbflow.ir.habits import no_such_name as _no_such_name
from nbflow.nn.attention import MultiHeadAttention
from nbflow.nn.augmentation import RandomCrop, RandomFlip
from nbflow.nn.convolutions import Conv1D, Conv2D, ConvTranspose1D, ConvTranspose2D
from nbflow.nn.dense import Dense, Embedding
from nbflow.nn.initialisers import glorot_normal, glorot_uniform, he_normal, he_uniform, normal
from nbflow.nn.layer import FOREIGN_LAYERS as _FOREIGN_LAYERS
from nbflow.nn.lora import add_lora, merge_lora
from nbflow.nn.module import Module, Sequential
from nbflow.nn.norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from nbflow.nn.recurrent import GRU, LSTM, RNN
from nbflow.nn.weightless import (
    AvgPool1D,
    AvgPool2D,
    Dropout,
    Flatten,
    MaxPool1D,
    MaxPool2D,
    Unflatten,
    Upsample,
)

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AvgPool1D",
    "AvgPool2D",
    "BatchNorm",
    "Conv1D",
    "Conv2D",
    "ConvTranspose1D",
    "ConvTranspose2D",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "LayerNorm",
    "MaxPool1D",
    "MaxPool2D",
    "Module",
    "MultiHeadAttention",
    "RMSNorm",
    "RandomCrop",
    "RandomFlip",
    "Sequential",
    "Unflatten",
    "Upsample",
    "add_lora",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "merge_lora",
    "normal",
]


if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> _typing.NoReturn:
        raise _no_such_name(__name__, name, _FOREIGN_LAYERS, __all__)
