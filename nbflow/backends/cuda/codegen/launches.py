"""Putting independent calls side by side in one launch, because a launch costs microseconds.

Launches that call the same large function also share an entry point, because it is assembled once
for each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbflow.backends.cuda.codegen.c_text import Routine, Text, call, ceil_div
from nbflow.backends.cuda.codegen.routines import Call
from nbflow.compiler.buffers import Buffer

_MOST_ARGUMENTS = 510
"""Every driver takes 4 KiB of parameters, of which a `stoppable` launch needs two words."""

_MOST_JOINED = 6
"""Routines behind one entry point. More would leave cores idle while it is compiled."""


class Grid(NamedTuple):
    """One launch. Its entry point gives each call a range of the blocks."""

    name: str
    source: str
    routines: list[Routine]
    arguments: list[Buffer | int | None]
    blocks: int
    shared_bytes: int


def side_by_side(calls: Sequence[Call]) -> Iterator[Grid]:
    """As few launches as hold the arguments of `calls`."""
    batch: list[Call] = []
    words = 0
    for each in calls:
        if batch and words + len(each.routine.parameters) > _MOST_ARGUMENTS:
            yield _grid(batch)
            batch, words = [], 0
        batch.append(each)
        words += len(each.routine.parameters)
    if batch:
        yield _grid(batch)


def with_joint_entries(grids: Sequence[Grid]) -> list[Grid]:
    """The same launches. Those with a common `callee` choose their routine by an argument."""
    alike: defaultdict[str, dict[str, Routine]] = defaultdict(dict)
    for routine in filter(None, map(_joinable, grids)):
        alike[routine.callee][routine.name] = routine
    entries: dict[str, Grid] = {}
    for named in alike.values():
        parts = ceil_div(len(named), _MOST_JOINED)
        for group in ([named[name] for name in sorted(named)[n::parts]] for n in range(parts)):
            entries |= dict.fromkeys((routine.name for routine in group), _joint_entry(group))

    def joined(grid: Grid) -> Grid:
        if (routine := _joinable(grid)) is None:
            return grid
        entry = entries[routine.name]
        choice = [other.name for other in entry.routines].index(routine.name)
        arguments = [choice, *grid.arguments, *entry.arguments[1 + len(grid.arguments) :]]
        return grid._replace(
            name=entry.name, source=entry.source, routines=entry.routines, arguments=arguments
        )

    return list(map(joined, grids))


def stoppable(grid: Grid) -> Grid:
    """The launch for a loop that is unrolled to its bound. See `Iteration` in `prelude.cuh`."""
    name = f"{grid.name}_stoppable"
    source = grid.source.replace(grid.name, name).replace("Arguments<", "Iteration<")
    return grid._replace(name=name, source=source)


def _joinable(grid: Grid) -> Routine | None:
    """The routine of a launch that is one call, if it has a callee."""
    routine = grid.routines[0]
    alone = len(grid.arguments) == len(routine.parameters)
    return routine if alone and routine.callee else None


def _joint_entry(routines: list[Routine]) -> Grid:
    text, words = Text(), 1 + max(len(routine.parameters) for routine in routines)
    for number, routine in enumerate(routines):
        with text.when([f"(uint64)arguments.at[0] == {number}"] * (routine is not routines[-1])):
            _dispatch(text, routine, "blockIdx.x", 1, 1)
    return Grid(*_entry(text, words, routines), routines, [0] * words, 0, 0)


def _entry(text: Text, words: int, routines: list[Routine]) -> tuple[str, str]:
    bounds = "THREADS" + ", 2" * any(routine.heavy for routine in routines)
    qualifiers = f'extern "C" __global__ void __launch_bounds__({bounds})'
    parameter = f"const __grid_constant__ Arguments<{words}> arguments"
    return text.function("launch", qualifiers, [parameter])


def _grid(calls: Sequence[Call]) -> Grid:
    """Calls of one routine share its code, and differ in where their arguments start."""
    grouped: defaultdict[Routine, list[Call]] = defaultdict(list)
    for each in calls:
        grouped[each.routine].append(each)
    # Blocks start in order. A routine with few has the most for each to do, so it goes first.
    routines = sorted(grouped, key=lambda routine: (routine.blocks, routine.name))
    text, blocks = Text(), 0
    arguments: list[Buffer | int | None] = []
    for routine in routines:
        first, copies = blocks, len(grouped[routine])
        blocks += routine.blocks * copies
        with text.when([f"blockIdx.x < {blocks}"] * (routine is not routines[-1])):
            _dispatch(text, routine, f"blockIdx.x - {first}", copies, len(arguments))
        for each in grouped[routine]:
            arguments += [*each.arguments, *routine.numbers]
    shared_bytes = max(routine.shared_bytes for routine in routines)
    return Grid(*_entry(text, len(arguments), routines), routines, arguments, blocks, shared_bytes)


def _dispatch(text: Text, routine: Routine, block: str, copies: int, start: int) -> None:
    text.define("uint32", "block", block)
    skipped = f" + block / {routine.blocks} * {len(routine.parameters)}" * (copies > 1)
    text.define("uint32", "first", f"{start}{skipped}")
    casts = ("(int)(uint64)" if kind == "int" else f"({kind})" for kind in routine.parameters)
    words = [f"{cast}arguments.at[first + {n}]" for n, cast in enumerate(casts)]
    own_block = "block" + f" % {routine.blocks}" * (copies > 1)
    text.define("bool", "runs", "awaited(arguments)")  # the way here is found in the meantime
    if not routine.admits_late:
        text.line("admit_next_launch();")
    text.line(f"return runs ? {call(routine.name, own_block, *words)} : void();")
