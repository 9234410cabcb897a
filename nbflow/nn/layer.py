"""`Layer`: a module whose errors explain arguments that only PyTorch or Keras has."""

from __future__ import annotations

from typing import Any, ClassVar

from nbflow.ir.habits import with_advice
from nbflow.nn.module import Module
from nbflow.ops.core import seeds

_SIZES = "Leave it out: a layer is given the size of its input, and nf.placeholder has the shape."

_ADVICE = {
    "activation": "An activation is a step of its own, as in nn.Sequential(layer, nf.relu).",
    "input_shape": _SIZES,
    "input_dim": _SIZES,
    "kernel_initializer": "Write init=, as in init=nn.he_normal.",
    "kernel_regularizer": "Add the penalty to the loss, or give the optimiser a weight_decay.",
    "device": "Use `with nf.device(...)`, or session.configure(backend=...).",
    "dtype": 'Layers have the default float type: call nf.set_default_float("float64") first.',
    "name": "A layer is named after the attribute that holds it.",
}

FOREIGN_LAYERS = {
    "Linear": "Write nn.Dense(inputs, outputs).",
    "ReLU LeakyReLU ELU GELU SiLU Sigmoid Tanh Softplus Softmax LogSoftmax Activation": (
        "Activations are functions of nf: write nf.relu(x), or in a Sequential nf.relu, without "
        "brackets. The others are nf.leaky_relu, nf.gelu, nf.sigmoid, nf.tanh and so on."
    ),
    "functional relu softmax sigmoid tanh dropout": "Ops are functions of nf, as in nf.relu(x).",
    "CrossEntropyLoss NLLLoss": "Write nf.softmax_cross_entropy(logits, labels).",
    "BCELoss BCEWithLogitsLoss": "Write nf.sigmoid_cross_entropy(logits, targets).",
    "MSELoss": "Write nf.mean_squared_error(prediction, target).",
    "L1Loss": "Write nf.mean(abs(prediction - target)).",
    "BatchNorm1d BatchNorm2d BatchNormalization": "Write nn.BatchNorm(features).",
    "LayerNormalization": "Write nn.LayerNorm(features).",
    "Dropout2d SpatialDropout2D": (
        "nn.Dropout(keep_prob=1 - p) drops single elements. For whole channels, write "
        "x * nf.dropout(nf.ones_like(x[:, :, :1, :1]), keep_prob=1 - p)."
    ),
    "MaxPooling2D": "Write nn.MaxPool2D(size).",
    "AveragePooling2D": "Write nn.AvgPool2D(size).",
    "AdaptiveAvgPool2d GlobalAveragePooling2D": "Write nf.mean(x, (2, 3)).",
    "Conv2DTranspose": "Write nn.ConvTranspose2D(inputs, outputs, size).",
    "SimpleRNN": "Write nn.RNN(inputs, hidden).",
    "Bidirectional": "Concatenate the results of two layers, one of them with reverse=True.",
    "Parameter": "Keep an nf.variable(array) as an attribute of the module.",
    "ModuleList ModuleDict ParameterList": "Use a plain list or dict: modules look inside them.",
    "Identity": "Write lambda x: x.",
    "Input": 'Write nf.placeholder(("batch", features)), and call the model on it.',
    "Model Layer": "Subclass nn.Module, or use nn.Sequential.",
    "Reshape": "Write nn.Unflatten(shape).",
    "Rescaling Lambda": "A Sequential takes plain functions, such as lambda x: x / 255.",
    "init": "Give the layer init=, as in init=nn.he_normal.",
}
"""What to write in place of other libraries' layers. A key lists names, with spaces."""


class Layer(Module):
    """A module that takes synonyms of its keywords, and explains a call that does not fit."""

    _advice: ClassVar[dict[str, str]] = {}
    """A remedy for each foreign keyword of this layer, and under "" one for every misfit."""

    def __init_subclass__(cls, **options: Any) -> None:
        for method in {"__init__", "__call__"} & vars(cls).keys():
            if cls.__module__.startswith("nbflow."):
                setattr(cls, method, with_advice(vars(cls)[method], _ADVICE | cls._advice))
        super().__init_subclass__(**options)


class RandomLayer(Layer):
    """A layer that draws. Its `seed` makes a program repeat, and still each call draws its own."""

    seed: int | None
    _calls = 0

    def _next_seed(self) -> int | None:
        if self.seed is None:
            return None
        self._calls += 1
        return seeds.checked(self.seed) + ((self._calls - 1) << 64)
