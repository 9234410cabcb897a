"""The compiler from end to end: a step's graph and the fed sizes go in, and a plan comes out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nbflow.compiler.buffers import Buffer
from nbflow.compiler.hoisting import hoist
from nbflow.compiler.libraries import DeclinedError
from nbflow.compiler.lowering import Lowering
from nbflow.compiler.memory.arena import Arena, plan_memory
from nbflow.compiler.memory.in_place import update_in_place
from nbflow.compiler.memory.recomputing import recompute
from nbflow.compiler.passes import OPTIMISATIONS, claim, specialise
from nbflow.compiler.step_graph import StepGraph
from nbflow.compiler.target import Placer, Target
from nbflow.compiler.tasks import Commit, HostCall, Launch, Task, Transfer, walk
from nbflow.compiler.transfers import insert_transfers
from nbflow.ir import dims
from nbflow.ir.graph import Node
from nbflow.ir.messages import shape_error
from nbflow.ir.types import INT64
from nbflow.ops.core.tensor import Variable


@dataclass(eq=False)
class Plan:
    """One step at one set of sizes. Nothing has been allocated or generated yet."""

    tasks: list[Task]
    """In an order that can run. Each device keeps this order among its own."""
    commits: list[Commit]
    """One for each device with updated variables. They run after all tasks, everywhere."""
    feeds: list[Buffer]
    fetches: list[Buffer]
    variables: dict[Variable, Buffer]
    arenas: dict[str, Arena]
    """For every device that takes part."""
    checks: dict[int, Node]
    """The check that each token in a status stands for."""
    statuses: list[Buffer]


def make_plan(
    step: StepGraph, sizes: Mapping[str, int], place: Placer, targets: Mapping[str, Target]
) -> Plan:
    """Specialise, optimise, fuse, order, refine and assign buffers."""
    step = step.with_values(specialise([*step.feeds, *step.results], sizes))
    if not all(target.compiled for target in targets.values()):
        return _lowered(step, place, targets)
    whole = recompute([*step.feeds, *step.results])
    while True:
        values = claim(whole, place, targets)
        for optimise in OPTIMISATIONS:
            values = optimise(values)
        with contextlib.suppress(DeclinedError):  # the target will not claim that op again
            return _lowered(step.with_values(values), place, targets)


def _lowered(step: StepGraph, place: Placer, targets: Mapping[str, Target]) -> Plan:
    lowering = Lowering(targets)
    feeds = {x: Buffer(x.sizes, x.dtype, place(x.node), "feed", x) for x in step.feeds}
    tasks, results = lowering.lower(step.results, feeds, place)
    fetches = results[: len(step.fetches)]
    commits = _commits(step, results[len(fetches) :], lowering, place)

    placed = insert_transfers([*tasks, *commits])
    commits = [task for task in placed if isinstance(task, Commit)]
    tasks = [task for task in placed if not isinstance(task, Commit)]
    tasks = _refined(update_in_place(tasks, commits, fetches, targets), targets)

    _point_at_feeds(feeds.values(), [*tasks, *commits], targets)
    sent = [buffer for task in tasks if isinstance(task, Transfer) for buffer in task.sources]
    lasting = [*feeds.values(), *fetches, *sent, *(x.pointer for x in feeds.values() if x.pointer)]
    used = {task.device for task in placed} | {buffer.device for buffer in lasting}
    arenas = {
        device: plan_memory([*tasks, *commits], device, lasting, target.slack)
        for device, target in targets.items()
        if device in used
    }
    inputs, statuses = list(feeds.values()), list(lowering.statuses.values())
    return Plan(
        tasks, commits, inputs, fetches, lowering.variables, arenas, lowering.checks, statuses
    )


def _commits(
    step: StepGraph, sources: list[Buffer], lowering: Lowering, place: Placer
) -> list[Commit]:
    commits: dict[str, Commit] = {}
    for (variable, value), source in zip(step.updates.items(), sources, strict=True):
        if dims.agree_shapes(variable.shape, value.shape) is None:
            raise shape_error("An update needs the shape of its variable", [variable, value])
        device = place(variable.node)
        commit = commits.setdefault(device, Commit(device, (), [], [], lowering.status(device)))
        commit.sources.append(source)
        commit.targets.append(lowering.variable(variable, device))
    return list(commits.values())


def _point_at_feeds(
    feeds: Iterable[Buffer], tasks: list[Task], targets: Mapping[str, Target]
) -> None:
    """Give a `pointer` to each large feed that only kernels outside loops and branches read.

    None gets one beside Python code, which might fill the caller's array again during the step.
    """
    large = [feed for feed in feeds if feed.nbytes >= targets[feed.device].borrows_from]
    if not large or any(isinstance(task, HostCall) for task in walk(tasks)):
        return
    copied = {buffer for task in tasks if not isinstance(task, Launch) for buffer in task.reads}
    for feed in large:
        if feed not in copied:
            feed.pointer = Buffer((), INT64, feed.device, "feed")


def _refined(tasks: list[Task], targets: Mapping[str, Target]) -> list[Task]:
    for task in tasks:
        for body in task.bodies:
            body[:] = _refined(body, targets)
    return hoist(part for task in tasks for part in targets[task.device].refine(task))
