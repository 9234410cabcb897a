"""Low-rank adaptation (LoRA): fine-tuning a frozen model by small additions to its matrices."""

from __future__ import annotations

import fnmatch
import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from nbflow import ops
from nbflow.ir.habits import misfit
from nbflow.nn.dense import Dense
from nbflow.nn.module import Module, walk
from nbflow.ops.core.seeds import generator
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.session import Session, default_session

_Model = TypeVar("_Model", bound=Module)
Where = str | Iterable[str] | Callable[[str], bool] | None


class LoRADense(Dense):
    """A `Dense` layer plus `x @ lora_a @ lora_b * lora_scale`. `add_lora` makes them."""

    lora_a: Variable
    lora_b: Variable
    lora_scale: float

    def __call__(self, x: Any) -> Tensor:
        return super().__call__(x) + (ops.matmul(x, self.lora_a) * self.lora_scale) @ self.lora_b


def add_lora(model: _Model, rank: int, alpha: float | None = None, where: Where = None) -> _Model:
    """Freeze `model`, and give its `Dense` layers adapters of this `rank`, which start as nothing.

    An adapter is scaled by `alpha / rank`, by default 1. `where` picks layers by their paths: it is
    a part of a path, a pattern with `*`, a list of those, or a function of the path. Only calls of
    the model from now on have the adapters.

    >>> net = nn.add_lora(nn.Sequential(nn.Dense(64, 64), nf.relu, nn.Dense(64, 2)), rank=4)
    >>> [path for path, variable in net.variables().items() if variable.trainable]
    ['layers.0.lora_a', 'layers.0.lora_b', 'layers.2.lora_a', 'layers.2.lora_b']
    """
    if not isinstance(model, Module):
        raise misfit(f"add_lora takes a module, not a {type(model).__name__}")
    if not isinstance(rank, int | np.integer) or rank < 1:
        raise misfit(f"The rank is a whole number from 1 up, not {rank!r}")
    scale = 1.0 if alpha is None else float(alpha) / int(rank)
    layers = {path: part for path, part in walk(model) if isinstance(part, Dense)}
    chosen = dict.fromkeys(layers[path] for path in _picked(list(layers), where))
    if any(isinstance(layer, LoRADense) for layer in chosen):
        remedy = "Load the model afresh, or fold them into its weights with nn.merge_lora(model)."
        raise misfit("These layers have adapters already", remedy)
    earlier = [(v, v.frozen) for x in _adapted(model) for v in (x.lora_a, x.lora_b)]
    model.freeze()
    for variable, frozen in earlier:
        variable.frozen = frozen
    for layer in chosen:
        _adapt(layer, int(rank), scale)
    return model


def merge_lora(model: _Model, session: Session | None = None) -> _Model:
    """Add each adapter, as `session` has trained it, to its layer's weight, and remove it.

    Calls of the model from now on cost what they did without adapters. Earlier calls are unchanged.

    >>> list(nn.merge_lora(nn.add_lora(nn.Dense(8, 8), rank=2)).variables())
    ['weight', 'bias']
    """
    session, layers = session or default_session(), _adapted(model)
    if not layers:
        raise misfit("This model has no adapters to merge", "nn.add_lora adds them.")
    for layer in layers:
        weight, a, b = session.read([layer.weight, layer.lora_a, layer.lora_b])
        merged = ops.variable(weight + layer.lora_scale * a @ b, weight.dtype, layer.weight.label)
        merged.frozen, layer.weight = layer.weight.frozen, merged
        del layer.lora_a, layer.lora_b, layer.lora_scale
        layer.__class__ = type(layer).__bases__[0]
    return model


def _adapted(model: Module) -> list[LoRADense]:
    return list(dict.fromkeys(part for _, part in walk(model) if isinstance(part, LoRADense)))


def _picked(paths: list[str], where: Where) -> list[str]:
    if not paths:
        raise misfit("add_lora adapts Dense layers, but this model has none")
    if where is None:
        return paths
    picked = []
    for wish in [where] if isinstance(where, str) or callable(where) else where:
        if not (isinstance(wish, str) or callable(wish)):
            raise misfit(f"where= takes parts of paths or a function of a path, not {wish!r}")
        if not (found := [path for path in paths if _matches(wish, path)]):
            kinds = dict.fromkeys(re.sub(r"\b\d+\b", "*", path) for path in paths)
            raise misfit(f"No Dense layer matches {wish!r}", f"The model has {', '.join(kinds)}.")
        picked += found
    if not picked:
        raise misfit("where= is empty, so nothing would be trained")
    return picked


def _matches(wish: str | Callable[[str], bool], path: str) -> bool:
    """Text matches whole names of the path, so that `blocks.1` leaves `blocks.10` out."""
    return wish(path) if callable(wish) else fnmatch.fnmatchcase(f".{path}.", f"*.{wish}.*")


def _adapt(layer: Any, rank: int, scale: float) -> None:
    """Change the layer in place, so that its keys stay and all who share it get the adapter."""
    (inputs, outputs), dtype = layer.weight.sizes, layer.weight.dtype
    bound = 1 / math.sqrt(inputs)
    layer.__class__ = _with_adapter(layer.__class__)
    with ops.device(layer.weight.node.origin.device):
        down = generator().uniform(-bound, bound, (inputs, rank))
        layer.lora_a = ops.variable(down, dtype, "lora_a")
        layer.lora_b = ops.variable(np.zeros((rank, outputs)), dtype, "lora_b")
    layer.lora_scale = scale


@functools.cache
def _with_adapter(kind: type[Dense]) -> type[Dense]:
    """The adapted class. A subclass of `Dense` gets the adapter where it calls `super()`."""
    return LoRADense if kind is Dense else type(f"LoRA{kind.__name__}", (kind, LoRADense), {})
