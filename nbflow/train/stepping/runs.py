"""Chaining the phases of a training step. A *run* is one update by one phase's optimiser."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from nbflow.compiler.step_graph import moving_averages
from nbflow.ir.graph import Node, Value
from nbflow.ir.traversal import RewriteRule, ordered, rebuild, rewrite
from nbflow.ops.core import modes
from nbflow.ops.core.tensor import Tensor
from nbflow.optim.averaging import averaged
from nbflow.optim.optimizer import Updates
from nbflow.support import trees
from nbflow.train.objective import Objective, Phase
from nbflow.train.stepping.step_log import RUN_TICKS

_T = TypeVar("_T")


class Run(NamedTuple):
    """One update of one optimiser, with what is logged and updated on the same weights."""

    phase: Phase
    loss: Tensor
    logged: dict[str, Tensor]
    updates: Updates
    gathered: dict[str, Tensor]
    """What is fetched from each batch, for the epoch's metrics."""


def runs_of(objective: Objective) -> list[Run]:
    """The runs of a step, as yet without updates.

    Metrics see the weights from before the step, and a repeated phase logs its last loss.
    """
    runs = []
    for phase in objective.phases:
        runs += [Run(phase, phase.loss, {}, {}, {}) for _ in range(phase.repeat)]
        runs[-1].logged[phase.name] = objective.logged[phase.name]
    runs[0].logged.update({name: objective.logged[name] for name in objective.metrics})
    return runs


def further_updates(objective: Objective) -> tuple[Updates, Updates]:
    """The user's updates: those that see the weights before the step, and those that come after.

    The latter are averages of weights, and changes to trained variables, such as clipping.
    """
    after = {v: x for v, x in objective.updates.items() if v in averaged or v in objective.trained}
    return {v: x for v, x in objective.updates.items() if v not in after}, after


def mapped(tree: _T, change: Callable[[list[Tensor]], Sequence[Value]]) -> _T:
    """`tree`, with its tensors replaced by `change(tensors)`. The keys of dicts stay."""
    leaves, structure = trees.flatten(tree)
    new = iter(change([leaf for leaf in leaves if isinstance(leaf, Tensor)]))
    return cast(
        _T, trees.unflatten(structure, [next(new) if isinstance(x, Tensor) else x for x in leaves])
    )


def rewritten(
    tree: _T, fed: Collection[Value], rule: RewriteRule = rebuild, new: Mapping[Any, Any] = {}
) -> _T:
    """`tree` with `rule` applied and `new` values put in. What is `fed` stays as it is."""
    return mapped(tree, lambda tensors: rewrite(tensors, rule, {x: x for x in fed} | dict(new)))


def freezing(frozen: Collection[Value]) -> RewriteRule:
    """The rule that makes layers use their `frozen` running statistics in training too."""

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if node.op is modes.if_training and is_frozen(node.inputs[0].node):
            return inputs[1:]
        return inputs[:1] if is_frozen(node) else rebuild(node, inputs)

    def is_frozen(node: Node) -> bool:
        return node.op is modes.track and node.inputs[1] in frozen

    return rule


def with_statistics(run: Run, fed: Collection[Value]) -> Run:
    """`run`, with the moves of its running statistics among its updates."""
    tensors = [leaf for leaf in trees.flatten(run)[0] if isinstance(leaf, Tensor)]
    moves = cast(Updates, moving_averages(ordered(tensors, set(fed))))
    return run._replace(updates=moves | run.updates)


def on_state(tree: _T, fed: Collection[Value], state: Mapping[Any, Any], ticks: Any = 0) -> _T:
    """`tree`, reading `state` for some variables, with random draws that are `ticks` further on.

    It moves no running statistics by itself.
    """

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if node.op is modes.tick and (isinstance(ticks, Tensor) or ticks):
            return [node.outputs[0] + ticks]
        return inputs[:1] if node.op is modes.track else rebuild(node, inputs)

    return rewritten(tree, fed, rule, state)


def chained(runs: Sequence[Run], after: Updates, fed: Collection[Value]) -> list[Run]:
    """The runs in one graph, where each reads what those before it have written."""
    state: Updates = {}
    chain = []
    for number, run in enumerate(runs):
        chain.append(on_state(run, fed, state, number * RUN_TICKS) if number else run)
        state |= chain[-1].updates
    chain[-1] = chain[-1]._replace(updates=chain[-1].updates | following(after, fed, state))
    return chain


def following(after: Updates, fed: Collection[Value], state: Updates) -> Updates:
    """The updates `after` on the weights in `state`. Averages come last, and see the others."""
    changes = on_state({v: x for v, x in after.items() if v not in averaged}, fed, state)
    averages = {v: x for v, x in after.items() if v in averaged}
    return changes | on_state(averages, fed, state | changes)
