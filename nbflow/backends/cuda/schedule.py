"""Arranging the tasks of a segment as the stages of a CUDA graph. This needs no GPU.

A task's height is the longest chain of tasks that waits for it. Tasks of one height cannot depend
on each other, so the small ones among them become one stage. That is how all the updates of a
small model come to be one launch, just before the commit. A large task is a stage of its own, and
runs beside whatever it does not depend on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nbflow.backends.cuda.codegen import routines
from nbflow.backends.cuda.codegen.launches import Grid, side_by_side, stoppable, with_joint_entries
from nbflow.backends.cuda.hazards import dependencies, direct
from nbflow.backends.cuda.target import Loop
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.tasks import Branch, LibraryCall, Repeat, Task

_SMALL_WORK = 2 * 10**7
"""Up to here, a task takes about as long as starting it does."""


class Stage(NamedTuple):
    """Tasks that start once the stages numbered in `after` have finished."""

    tasks: list[Task]
    after: list[int]
    grids: list[Grid]
    """Launches that perform the tasks, or for a `Branch` or a `Loop`, that steer it."""
    bodies: list[list[Stage]]


def schedule(
    tasks: Sequence[Task], addresses: Mapping[Buffer, int], multiprocessors: int
) -> list[Stage]:
    """Stages in an order that can run."""
    before = dependencies(tasks, addresses)
    groups = _groups(tasks, before)
    stage_of = {member: number for number, group in enumerate(groups) for member in group}
    waits = direct([{stage_of[n] for member in group for n in before[member]} for group in groups])
    stages = []
    for group, after in zip(groups, waits, strict=True):
        members = [tasks[member] for member in group]
        bodies = [schedule(body, addresses, multiprocessors) for body in members[0].bodies]
        if type(members[0]) is Repeat and members[0].stop:
            bodies = [[each._replace(grids=[*map(stoppable, each.grids)]) for each in bodies[0]]]
        stages.append(Stage(members, after, _grids(members, multiprocessors), bodies))
    joined = iter(with_joint_entries([grid for stage in stages for grid in stage.grids]))
    return [stage._replace(grids=[next(joined) for _ in stage.grids]) for stage in stages]


def all_grids(stages: Sequence[Stage]) -> Iterator[Grid]:
    for stage in stages:
        yield from stage.grids
        for body in stage.bodies:
            yield from all_grids(body)


def _groups(tasks: Sequence[Task], before: list[set[int]]) -> list[list[int]]:
    heights = [0] * len(tasks)
    for number in reversed(range(len(tasks))):
        for earlier in before[number]:
            heights[earlier] = max(heights[earlier], heights[number] + 1)
    groups: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for number, task in enumerate(tasks):
        alone = task.bodies or isinstance(task, LibraryCall) or task.work > _SMALL_WORK
        groups[-heights[number], number if alone else -1].append(number)
    return [groups[key] for key in sorted(groups)]


def _grids(tasks: list[Task], multiprocessors: int) -> list[Grid]:
    match tasks[0]:
        case Branch(predicate=predicate):
            batches = [[routines.choose_branch(predicate)]]
        case Loop(counter=counter, count=count, stop=stop):
            start = routines.start_loop(counter, count, stop)
            batches = [[start], [routines.continue_loop(counter)]]
        case Repeat() | LibraryCall():
            batches = []
        case _:
            batches = [[c for task in tasks for c in routines.calls_for(task, multiprocessors)]]
    return [grid for batch in batches for grid in side_by_side(batch)]
