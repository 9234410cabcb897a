"""The graph that reduces a step's weights, gradients and activations to a few numbers each."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar, cast

import numpy as np

from nbflow import ops
from nbflow.ir import dims, origin
from nbflow.ir.graph import Node
from nbflow.ir.messages import name_of
from nbflow.ir.traversal import ordered
from nbflow.ir.types import FLOAT64, Array
from nbflow.nn.module import Module
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.ops.shapes.gather_scatter import gather_op
from nbflow.train.monitoring.statistics import Histogram, Statistics

_T = TypeVar("_T")

_ACTIVATIONS = {
    *("relu", "leaky_relu", "gelu", "silu", "softplus"),
    *("sigmoid", "bipolar_sigmoid", "tanh"),
}
_BINS = 32
_SAMPLE = 2048
_STRIDE = 2_654_435_761
"""A prime, so that a sample repeats no element and falls in step with no row length."""

_MOST_HISTOGRAMS = 12
"""For layers, and again for activations. More would be slow to compile and too many to show."""


class Probe:
    """`fetches` are two arrays, however large the model is: its sums, and its histograms."""

    def __init__(
        self,
        losses: Sequence[Tensor],
        gradients: Mapping[Variable, Tensor],
        updates: Mapping[Variable, Tensor],
        owners: Mapping[Variable, str],
    ) -> None:
        nodes = ordered(losses)
        self._layers = layers = _layers(gradients, nodes, owners)
        activations = dict(_spread(list(_activations(layers, nodes).items())))
        self._activations, self._detailed = list(activations), _spread(list(layers))
        measured = [
            x
            for variables in layers.values()
            for v in variables
            for x in (v, gradients[v], _change(v, updates.get(v, v)))
        ]
        sums = [_sum_of_squares(x) for x in measured]
        sums += [_dead_share(y) for y in activations.values()]
        largest = [max(layers[name], key=lambda v: math.prod(v.sizes)) for name in self._detailed]
        shown = [*largest, *(gradients[v] for v in largest), *activations.values()]
        self.fetches = [ops.stack(sums), _histograms(shown)]

    def read(self, step: int, fetched: Sequence[Array]) -> Statistics:
        """The statistics in the values of `fetches`."""
        found = Statistics(step, {}, {}, {}, {}, {}, {}, {})
        sums = iter(fetched[0].tolist())
        for name, variables in self._layers.items():
            parts = [(next(sums), next(sums), next(sums)) for _ in variables]
            weights, gradients, change = map(sum, zip(*parts, strict=True))
            found.weight_norms[name] = math.sqrt(weights)
            found.gradient_norms[name] = math.sqrt(gradients)
            found.update_ratios[name] = math.sqrt(change / weights) if weights else math.nan
        found.dead.update(zip(self._activations, sums, strict=True))
        rows = (Histogram(low, high, tuple(map(int, n))) for low, high, *n in fetched[1].tolist())
        found.weights.update(zip(self._detailed, rows, strict=False))
        found.gradients.update(zip(self._detailed, rows, strict=False))
        found.activations.update(zip(self._activations, rows, strict=True))
        return found


def named_by_owners(trained: Collection[Variable]) -> dict[Variable, str]:
    """Paths such as `decoder.weight`, if several of the caller's modules hold `trained` ones."""
    frame = origin.user_frame()
    modules = [
        (name, module.variables())
        for name, module in {**frame.f_globals, **frame.f_locals}.items()
        if issubclass(type(module), Module) and not name.startswith("_")
    ]
    paths: dict[Variable, str] = {}
    for name, variables in sorted(modules, key=lambda pair: -len(pair[1])):
        if paths.keys().isdisjoint(variables.values()):
            paths |= {v: f"{name}.{path}" for path, v in variables.items() if v in trained}
    return paths if len({path.partition(".")[0] for path in paths.values()}) > 1 else {}


def _layers(
    trained: Iterable[Variable], nodes: list[Node], owners: Mapping[Variable, str]
) -> dict[str, list[Variable]]:
    """Variables whose paths differ only in the last part are a layer. The first used is first."""
    waiting = set(trained)
    used = {x: node.origin.scope for node in nodes for x in node.inputs if x in waiting}
    layers: dict[str, list[Variable]] = {}
    repeats = Counter[str]()
    for variable in cast(list[Variable], list(used) or list(waiting)):
        label, scope = name_of(variable).removeprefix("the "), used.get(variable)
        if variable in owners:
            label = owners[variable]
        elif (
            label in ("weight", "bias") and scope and scope[-1].kind
        ):  # of a layer called on its own
            label = f"{scope[-1]}.{label}"
        path = "/".join([*variable.node.origin.scope, label])
        repeats[path] += 1
        name = path.rpartition(".")[0] or path
        layers.setdefault(_numbered(name, repeats[path]), []).append(variable)
    return layers


def _activations(layers: dict[str, list[Variable]], nodes: list[Node]) -> dict[str, Tensor]:
    """Each is named after the last layer that it depends on, unless the user has named it."""
    names = list(layers)
    depth = {v.node: number for number, variables in enumerate(layers.values()) for v in variables}
    found: dict[str, Tensor] = {}
    repeats = Counter[str]()
    for node in nodes:
        if behind := [depth[x.node] for x in node.inputs if x.node in depth]:
            depth[node], y = max(behind), node.outputs[0]
            if node.op.name in _ACTIVATIONS and node.origin.role == "forward" and y.ndim > 1:
                name = y.label or f"{names[depth[node]]} {node.op.name}"
                repeats[name] += 1
                found[_numbered(name, repeats[name])] = cast(Tensor, y)
    return found


def _numbered(name: str, repeat: int) -> str:
    return name if repeat == 1 else f"{name} #{repeat}"


def _spread(items: list[_T]) -> list[_T]:
    places = np.linspace(0, len(items) - 1, min(len(items), _MOST_HISTOGRAMS))
    return [items[round(place)] for place in places]


def _beside(x: Tensor) -> AbstractContextManager[None]:
    """Reduce a tensor on its own device, so that only the result travels."""
    return origin.within(device=x.node.origin.device)


def _change(variable: Variable, new: Tensor) -> Tensor:
    with _beside(variable):
        return new - variable


def _sum_of_squares(x: Tensor) -> Tensor:
    """In float64, where the squares of vanishing and exploding gradients still fit."""
    with _beside(x):
        return ops.sum(ops.square(ops.cast(x, FLOAT64)))


def _dead_share(y: Tensor) -> Tensor:
    unit = 1 if y.ndim == 4 else y.ndim - 1  # images have their channels first
    others = tuple(axis for axis in range(y.ndim) if axis != unit)
    with _beside(y):
        silent = ops.equal(ops.sum(abs(y), others), 0)
        # In a very small batch, a healthy unit is often silent by chance.
        enough = ops.constant(dims.count(y.shape[axis] for axis in others)) >= 8
        return ops.mean(ops.cast(silent & enough, FLOAT64))


def _sample(x: Tensor) -> Tensor:
    """(_SAMPLE,). Those of a smaller tensor are its elements, and then the same again."""
    size = dims.count(x.shape)
    if size == 0:
        return ops.zeros(_SAMPLE, FLOAT64)
    with _beside(x):
        places = ops.arange(_SAMPLE) * _STRIDE % ops.constant(size)
        return ops.cast(gather_op(ops.reshape(x, size), places), FLOAT64)


def _histograms(tensors: Sequence[Tensor]) -> Tensor:
    """A row for each: the lowest value of its sample, the highest, and the counts."""
    samples = ops.stack([_sample(x) for x in tensors])
    sizes = ops.stack([ops.constant(dims.count(x.shape)) for x in tensors])
    low, high = ops.min(samples, 1, keepdims=True), ops.max(samples, 1, keepdims=True)
    scaled = ops.where(high > low, (samples - low) / (high - low) * _BINS, _BINS // 2)
    bins = ops.cast(ops.minimum(ops.floor(scaled), _BINS - 1), "float32")
    bins = ops.where(ops.arange(_SAMPLE) < sizes[:, None], bins, -1)
    hits = ops.equal(bins[:, None], ops.cast(ops.arange(_BINS), "float32")[:, None])
    counts = ops.sum(ops.cast(hits, "float32"), 2)
    return ops.concatenate([low, high, ops.cast(counts, FLOAT64)], 1)
