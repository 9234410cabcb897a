"""The compiled steps of a trainer: `Training` updates the weights, and `Inference` only fetches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np

from nbflow import ops
from nbflow.ir import dims
from nbflow.ir.errors import OutOfMemoryError
from nbflow.ir.graph import Node, Value
from nbflow.ir.traversal import RewriteRule, rebuild, rewrite
from nbflow.ir.types import INT64, Array
from nbflow.ops.core import modes
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.step import Step
from nbflow.train.data.forms import Columns
from nbflow.train.data.sources import Source
from nbflow.train.monitoring.history import weighted_mean
from nbflow.train.monitoring.probe import Probe
from nbflow.train.monitoring.statistics import Statistics
from nbflow.train.objective import Objective
from nbflow.train.step_log import StepLog

_EVALUATION_TICKS = 1 << 31
"""Keeps the random draws of an evaluation apart from those of training steps."""


class Training:
    """The step that trains, and the step that measures its layers.

    Statistics come from a step of their own that commits nothing. Were they extra fetches of the
    training step, it would be fused differently, and could round differently.
    """

    def __init__(self, objective: Objective, log: StepLog, source: Source) -> None:
        updates = objective.updates | log.updates(list(objective.logged.values()))
        guard = _guarding({objective.logged["loss"], *objective.updates.values()})
        bound = _bound(list(updates.values()), source, guard)
        written = dict(zip(updates, bound, strict=True)) | source.updates
        self.step = _compile(source, [], written, log.clock, training=True)
        self._probe: Probe | None = Probe(objective)
        fetches = _bound(self._probe.fetches, source, _hold_averages)
        clock = log.clock
        self._look = _compile(source, fetches, {clock: clock}, clock, training=True)

    def measure(self, step: int, feeds: Columns) -> Statistics | None:
        """What the next step will see, or `None` if there is no room to look."""
        try:
            return self._probe.read(step, self._look(feeds)) if self._probe else None
        except OutOfMemoryError:
            self._probe = None
            return None


class Inference:
    """Fetches some tensors for each batch of a source, with training off."""

    def __init__(self, fetches: Sequence[Tensor], source: Source) -> None:
        self._fetches = fetches
        self._clock = ops.variable(0, INT64, "tick", trainable=False)
        bound = _bound(fetches, source, rebuild)
        self._step = _compile(source, bound, source.updates, self._clock, training=False)

    def run(self, source: Source, step: int) -> list[Array]:
        """The fetches for all the data. Random draws depend on `step` and on nothing else."""
        source.session.assign(self._clock, _EVALUATION_TICKS + step)
        with closing(source.batches(None, 0)) as batches:
            runs = [(b.size, self._step(b.feeds)) for b in batches for _ in range(int(b.steps))]
        sizes, results = zip(*runs, strict=True)
        return [
            _joined(fetch, parts, list(sizes), source.batched)
            for fetch, parts in zip(self._fetches, zip(*results, strict=True), strict=True)
        ]


def _joined(fetch: Tensor, parts: Sequence[Array], sizes: list[int], fed: list[Tensor]) -> Array:
    """End to end along the axis of examples. Without one, the mean over the examples."""
    if len(parts) == 1:
        return parts[0]
    batch = set().union(*(dims.symbols(x.shape[0]) for x in fed))
    for axis, dim in enumerate(fetch.shape):
        if dims.symbols(dim) & batch or (not batch and not axis and dim == sizes[0]):
            return np.concatenate(parts, axis)
    if all(np.array_equal(part, parts[0]) for part in parts):
        return parts[0]
    if not fetch.ndim:
        return np.array(weighted_mean([float(part) for part in parts], sizes))
    return np.average(parts, 0, sizes)


def _compile(
    source: Source,
    fetches: Sequence[Value],
    updates: Mapping[Variable, Value],
    clock: Variable,
    training: bool,
) -> Step:
    step = source.session.compile(list(fetches), updates=updates, training=training, clock=clock)
    step.warns_if_stale = False  # the trainer does, once a call
    return step


def _bound(values: Sequence[Value], source: Source, rule: RewriteRule) -> list[Value]:
    """`values`, reading from `source`. Whatever is fed keeps its identity, so it still can be."""
    fed: list[Value] = [*source.whole, *source.batched]
    return rewrite(values, rule, {x: x for x in fed} | source.replacements)


def _guarding(values: set[Value]) -> RewriteRule:
    """The rule that checks `values` and running averages.

    Whatever reads a value reads its check instead. So the check joins the kernel that computes the
    value, and costs no pass over memory.
    """

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if node.op is modes.track:
            inputs = (*inputs[:2], modes.require_finite(inputs[2]))
        return [
            modes.require_finite(new) if old in values and old.dtype.kind == "f" else new
            for old, new in zip(node.outputs, rebuild(node, inputs), strict=True)
        ]

    return rule


def _hold_averages(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
    return inputs[:1] if node.op is modes.track else rebuild(node, inputs)
