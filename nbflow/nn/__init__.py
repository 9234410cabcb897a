"""Modules, layers and initialisers. Start with `module.py` and `dense.py`. `__all__` is public."""

from nbflow.nn.attention import MultiHeadAttention
from nbflow.nn.convolutions import Conv1D, Conv2D, ConvTranspose1D, ConvTranspose2D
from nbflow.nn.dense import Dense, Embedding
from nbflow.nn.initialisers import glorot_normal, glorot_uniform, he_normal, he_uniform, normal
from nbflow.nn.module import Module, Sequential
from nbflow.nn.norms import BatchNorm, LayerNorm
from nbflow.nn.recurrent import GRU, LSTM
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
    "LayerNorm",
    "MaxPool1D",
    "MaxPool2D",
    "Module",
    "MultiHeadAttention",
    "Sequential",
    "Unflatten",
    "Upsample",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "normal",
]
