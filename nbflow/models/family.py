"""`Family`: how one kind of model is written on the Hugging Face hub."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from nbflow import ops
from nbflow.ir.errors import FormatError
from nbflow.nn.module import Module


class UnsupportedModelError(FormatError, NotImplementedError):
    """A model is sound, but has an architecture or a setting that nbflow lacks."""


LABELS = "as many as the model has labels"


class Family(NamedTuple):
    """The table at the end of each model's file."""

    model: Callable[..., Module]
    config: type[Any]
    """A dataclass with the hub's names for the settings, and the hub's defaults."""
    architectures: Mapping[str, Mapping[str, Any]]
    """For each class of `transformers`, the arguments that `model` takes after the config."""
    only: Mapping[str, Sequence[Any]]
    """The other settings that change what a model computes, with the values that are built."""
    prefix: str
    """What the keys of the body start with, in a model that has a head."""
    keys: Mapping[str, str]
    """From the hub's layers, or single tensors, to those here. `*` stands for a number."""
    unused: Sequence[str] = ()
    """The ends of keys that hold no weight of the model."""
    untransposed: tuple[str, ...] = ()
    """The paths under which the hub too stores a `Dense` layer as (inputs, outputs)."""

    def path_of(self, key: str) -> str | None:
        """Where a key of the hub's belongs, with `weight` for a norm's `scale` too."""
        key = key.removeprefix(self.prefix)
        pattern, numbers = re.sub(r"\b\d+\b", "*", key), re.findall(r"\b\d+\b", key)
        layer, _, leaf = pattern.rpartition(".")
        if pattern in self.keys:
            path = self.keys[pattern]
        elif layer in self.keys:
            path = f"{self.keys[layer]}.{ {'gamma': 'weight', 'beta': 'bias'}.get(leaf, leaf) }"
        else:
            return None
        return path.replace("*", "{}").format(*numbers)


def tanh_gelu(x: Any) -> Any:
    """GELU by its tanh approximation, as in GPT-2."""
    return ops.gelu(x, approximate=True)


_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "gelu": ops.gelu,
    "gelu_new": tanh_gelu,
    "gelu_pytorch_tanh": tanh_gelu,
    "relu": ops.relu,
    "silu": ops.silu,
    "swish": ops.silu,
    "tanh": ops.tanh,
}


def activation(name: str) -> Callable[..., Any]:
    """The function that a config names."""
    return _ACTIVATIONS[supported("The activation", name, list(_ACTIVATIONS))]


def supported(what: str, value: Any, values: Sequence[Any]) -> Any:
    """`value`, unless it is none of `values`."""
    if value not in values:
        known = ", ".join(map(repr, values))
        raise UnsupportedModelError(f"{what} {value!r} is unsupported. nbflow has {known}.")
    return value
