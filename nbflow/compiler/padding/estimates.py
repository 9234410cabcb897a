"""How long a step takes at given sizes, against the time that compiling it takes.

The unit is a *share*: the time of compiling, spread over `RUNS` runs. The times are estimated from
the graph and the kind of device, so they are always the same.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from nbflow.compiler.padding.padder import expansion
from nbflow.compiler.sizes import Sizes, all_nodes, dynamic_dims
from nbflow.compiler.step_graph import StepGraph
from nbflow.ir import dims
from nbflow.ir.dims import Dim
from nbflow.ir.graph import Kind, Node, next_serial
from nbflow.ir.traversal import OlderThan, functions, ordered
from nbflow.ops.neural.attention import attention_gradient_op, attention_op


class Costs(NamedTuple):
    """Rough times on a kind of device, in femtoseconds."""

    multiply_add: int
    element: int
    """Of the result of any other node."""
    launch: int
    """Of one node in one iteration of a loop."""
    skips: bool = False
    """Whether padding costs little, because both products and attentions skip it."""


COSTS = {"cpu": Costs(30_000, 150_000, 20 * 10**6), "gpu": Costs(80, 2_000, 10**9, skips=True)}

_COPY = 10**6
"""Of one element of a feed or a fetch."""

RUNS = 1000
_COMPILE = 2 * 10**12 // RUNS
"""Of one node, in each of `RUNS` runs."""

_PARTS = 8
"""About how many nodes a composite expands to."""

_SKIPPED = 1 / 10
"""The part of its time that padding takes when it is skipped."""

_SKIPS_UP_TO = 8
"""Shares. Products that together take longer are likely to be in a library, which skips nothing."""

DEEPEST_FUSED = 64
"""A card stores the scores of an attention with deeper rows, which do not fit in registers."""


class Estimate:
    """The times of a step. With `skips`, its products and attentions skip their padding."""

    def __init__(self, step: StepGraph, costs: Costs, skips: bool) -> None:
        self._step, self._costs, self._skips = step, costs, skips
        self._shares = functools.lru_cache(256)(self._shares_at)

    def full(self, bounds: Sizes) -> float:
        """The shares of a run that has no padding."""
        return self._shares(*bounds.items())[0]

    def idle(self, bounds: Sizes) -> float:
        """The shares of a run that is nearly all padding."""
        whole, products, attentions = self._shares(*bounds.items())
        return whole - (attentions + products * (products <= _SKIPS_UP_TO)) * (1 - _SKIPPED)

    def _shares_at(self, *bounds: tuple[str, int]) -> list[float]:
        times, share = self._times
        return [int(dims.substitute(time, dict(bounds))) / (share or 1) for time in times]

    @functools.cached_property
    def _times(self) -> tuple[list[Dim], int]:
        """Those of everything, of the products and the attentions that skip, and of a share."""
        step, nodes = self._step, ordered(self._step.results)
        copied = sum(dims.count(x.shape) for x in (*step.feeds, *step.fetches))
        kinds = [node.op.kind for node in all_nodes(step.results)]
        share = _COMPILE * (len(kinds) + _PARTS * kinds.count(Kind.COMPOSITE))
        products: list[Node] = []
        attentions: list[Node] = []
        others: list[Node] = []
        for node in nodes:
            if self._skips and node.op.kind is Kind.CONTRACTION:
                products.append(node)
            elif self._skips and _is_fused(node):
                attentions.append(node)
            else:
                others.append(node)
        skipping = [_time(some, self._costs) for some in (products, attentions)]
        return [_time(others, self._costs) + sum(skipping) + copied * _COPY, *skipping], share


def _is_fused(node: Node) -> bool:
    """Whether it is an attention that a card can run without storing the scores."""
    depth = node.op in (attention_op, attention_gradient_op) and node.outputs[0].shape[-1]
    return isinstance(depth, int) and 0 < depth <= DEEPEST_FUSED


def _time(nodes: Iterable[Node], costs: Costs) -> Dim:
    """An estimate for those of `nodes` whose time depends on a dynamic dim."""
    total: Dim = 0
    for node in (node for node in nodes if node.inputs and dynamic_dims(node)):
        kind, existing = node.op.kind, OlderThan(next_serial())
        elements = sum(dims.count(x.shape) for x in node.outputs)
        if kind is Kind.CONTRACTION:
            letters, _, kept = node.attrs["subscripts"]
            summed = (
                n for k, n in zip(letters, node.inputs[0].shape, strict=True) if k not in kept
            )
            total += elements * dims.count(summed) * costs.multiply_add
        elif kind is Kind.COMPOSITE and (parts := expansion(node, node.inputs)):
            total += _time(ordered(parts, existing), costs)
        elif kind not in (Kind.VIEW, Kind.WINDOW):
            read = sum(
                dims.count(x.shape) for x in node.inputs[-1:] if kind is not Kind.ELEMENTWISE
            )
            total += (elements + read) * costs.element
            for body in functions(node).values():
                inner = ordered(body.results)
                once = _time(inner, costs) + len(inner) * costs.launch
                total += node.attrs.get("length", 1) * once
    return total
