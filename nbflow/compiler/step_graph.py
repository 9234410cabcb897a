"""The part of a graph that one step runs, before any size is known."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nbflow.compiler.passes import rewrite_everywhere
from nbflow.ir import origin
from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Node, Value
from nbflow.ir.traversal import functions, ordered, rebuild, rewrite
from nbflow.ops.core import modes
from nbflow.ops.core.sources import placeholder_op
from nbflow.ops.core.tensor import Variable


class StepGraph(NamedTuple):
    """A step maps the variables and `feeds` to `fetches`, and to new values for some variables."""

    feeds: tuple[Value, ...]
    fetches: tuple[Value, ...]
    updates: dict[Variable, Value]

    @property
    def results(self) -> list[Value]:
        return [*self.fetches, *self.updates.values()]

    def with_values(self, values: Sequence[Value]) -> StepGraph:
        """The same step on other values, given as the feeds followed by the results."""
        feeds, fetches = len(self.feeds), len(self.feeds) + len(self.fetches)
        updates = dict(zip(self.updates, values[fetches:], strict=True))
        return StepGraph(tuple(values[:feeds]), tuple(values[feeds:fetches]), updates)


def cut_out(
    whole: StepGraph, *, training: bool, clock: Variable, stand_ins: Mapping[Value, Value]
) -> StepGraph:
    """The step as it will run.

    Each fed tensor becomes a placeholder, which cuts off what is behind it; `stand_ins` do the same
    with values of the caller's choice. The mode is fixed, the tick is read from `clock`, and the
    updates that the graph itself asks for are added.
    """

    def fix(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if node.op is modes.if_training:
            return [inputs[0 if training else 1]]
        return [clock] if node.op is modes.tick else rebuild(node, inputs)

    replacements = {fed: _placeholder_for(fed) for fed in whole.feeds} | dict(stand_ins)
    values = rewrite([*whole.feeds, *whole.results], replacements=replacements)
    step = whole.with_values(rewrite_everywhere(values, lambda: fix))
    nodes = ordered(step.results)
    implied = moving_averages(nodes) if training else {}
    if clock.node in nodes:
        implied[clock] = clock + 1
    return step._replace(updates=implied | step.updates)


def _placeholder_for(fed: Value) -> Value:
    if fed.node.op is placeholder_op:
        return fed
    with origin.inheriting(fed.node.origin):
        cut = placeholder_op(shape=fed.shape, dtype=fed.dtype)
    cut.label = fed.label
    return cut


def moving_averages(nodes: list[Node]) -> dict[Variable, Value]:
    """The updates of running averages. A layer that is applied twice moves its own twice."""
    updates: dict[Variable, Value] = {}
    for node in nodes:
        _refuse_tracking_inside(node)
        if node.op is modes.track and isinstance(average := node.inputs[1], Variable):
            with origin.inheriting(node.origin._replace(role="update")):
                rate, before = node.attrs["rate"], updates.get(average, average)
                updates[average] = (1 - rate) * before + rate * node.inputs[2]
    return updates


def _refuse_tracking_inside(outer: Node) -> None:
    for body in functions(outer).values():
        for node in ordered(body.results):
            _refuse_tracking_inside(node)
            if node.op is modes.track:
                raise GraphError(
                    f"Running statistics cannot be updated inside {outer.op.name}.\n"
                    f"  {node.origin}\nNormalise outside it, or use LayerNorm."
                )
