"""Putting independent calls side by side in one launch, because a launch costs microseconds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbflow.backends.cuda.codegen.c_text import Routine, Text, call
from nbflow.backends.cuda.codegen.routines import Call
from nbflow.compiler.buffers import Buffer

_MOST_ARGUMENTS = 512
"""Every driver takes 4 KiB of parameters."""

_ENTRY = 'extern "C" __global__ void __launch_bounds__(THREADS)'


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
    parameter = f"const __grid_constant__ Arguments<{len(arguments)}> arguments"
    name, source = text.function("launch", _ENTRY, [parameter])
    shared_bytes = max(routine.shared_bytes for routine in routines)
    return Grid(name, source, routines, arguments, blocks, shared_bytes)


def _dispatch(text: Text, routine: Routine, block: str, copies: int, start: int) -> None:
    text.define("uint32", "block", block)
    skipped = f" + block / {routine.blocks} * {len(routine.parameters)}" * (copies > 1)
    text.define("uint32", "first", f"{start}{skipped}")
    casts = ("(int)(uint64)" if kind == "int" else f"({kind})" for kind in routine.parameters)
    words = [f"{cast}arguments.at[first + {n}]" for n, cast in enumerate(casts)]
    own_block = "block" + f" % {routine.blocks}" * (copies > 1)
    text.line("await_earlier_launches();")  # the way to the routine is found in the meantime
    text.line(f"return {call(routine.name, own_block, *words)};")
