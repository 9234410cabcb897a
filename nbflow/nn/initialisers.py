"""Starting values for weights. An initialiser is a function `(shape, fan_in, fan_out) -> array`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import numpy as np

from nbflow import ops
from nbflow.ir import limits, origin
from nbflow.ir.errors import GraphError
from nbflow.ir.types import Array, default_float
from nbflow.ops.core.seeds import generator
from nbflow.ops.core.sources import variable_op
from nbflow.ops.core.tensor import Variable

Sizes = tuple[int, ...]
Initialiser = Callable[[Sizes, int, int], Array]


def glorot_uniform(shape: Sizes, fan_in: int, fan_out: int) -> Array:
    """Uniform, with variance 2 / (fan_in + fan_out). It suits tanh and linear layers.

    >>> round(float(nn.glorot_uniform((100_000,), 8, 12).var()), 2)
    0.1
    """
    bound = math.sqrt(6 / (fan_in + fan_out))
    return generator().uniform(-bound, bound, shape)


def glorot_normal(shape: Sizes, fan_in: int, fan_out: int) -> Array:
    """Normal, with variance 2 / (fan_in + fan_out).

    >>> round(float(nn.glorot_normal((100_000,), 8, 12).var()), 2)
    0.1
    """
    return generator().normal(0, math.sqrt(2 / (fan_in + fan_out)), shape)


def he_uniform(shape: Sizes, fan_in: int, fan_out: int) -> Array:
    """Uniform, with variance 2 / fan_in. It makes up for the half that a ReLU cuts off.

    >>> round(float(nn.he_uniform((100_000,), 8, 12).var()), 2)
    0.25
    """
    bound = math.sqrt(6 / fan_in)
    return generator().uniform(-bound, bound, shape)


def he_normal(shape: Sizes, fan_in: int, fan_out: int) -> Array:
    """Normal, with variance 2 / fan_in.

    >>> round(float(nn.he_normal((100_000,), 8, 12).var()), 2)
    0.25
    """
    return generator().normal(0, math.sqrt(2 / fan_in), shape)


def normal(std: float) -> Initialiser:
    """An initialiser with a fixed standard deviation, whatever the layer's size.

    >>> layer = nn.Dense(300, 300, init=nn.normal(0.02))
    >>> round(float(layer.weight.initial.std()), 3)
    0.02
    """
    return lambda shape, fan_in, fan_out: generator().normal(0, std, shape)


_blank: ContextVar[bool] = ContextVar("blank", default=False)


@contextmanager
def blank_weights() -> Iterator[None]:
    """Layers built in this block draw and store no weights, because a file will replace them."""
    token = _blank.set(True)
    try:
        yield
    finally:
        _blank.reset(token)


def weights(init: Initialiser, shape: Sizes, fan_in: int, fan_out: int, name: str) -> Variable:
    """A layer's variable, drawn by `init`."""
    with limits.allocating(f"The layer's {name}", shape):
        if _blank.get():
            zeros = np.broadcast_to(np.zeros((), default_float()), shape)
            blank = cast(Variable, variable_op(value=zeros, trainable=True))
            blank.label = name
            return blank
        value = (
            np.asarray(init(shape, fan_in, fan_out))
            if callable(init) and cast(object, init) is not normal
            else None
        )
    if value is None or value.shape != shape:
        raise GraphError(
            f"init is a function (shape, fan_in, fan_out) that returns an array of shape {shape}, "
            f"such as nf.nn.he_normal or nf.nn.normal(0.02), but {init!r} was given."
        )
    return ops.variable(value, default_float(), name)


def zero_bias(size: int, name: str = "bias") -> Variable:
    """A layer's variable that starts as zeros."""
    return ops.variable(np.broadcast_to(0.0, size), name=name)


def unit_scale(size: int, name: str = "scale") -> Variable:
    """A layer's variable that starts as ones."""
    return ops.variable(np.broadcast_to(1.0, size), name=name)


def require_sizes(layer: object, **sizes: Any) -> None:
    """Refuse a layer's sizes unless they are whole numbers from 1 up."""
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise GraphError(
                f"{type(layer).__name__} needs as {name} a whole number from 1 up, but {size!r} "
                f"was given.\n  {origin.current()}"
            )
