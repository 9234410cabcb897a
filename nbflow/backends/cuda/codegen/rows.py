"""Kernels that work row by row: element-wise ones, reductions, and thin products.

Some threads, the row's lanes, share its inner loop. Their totals are then combined in a
fixed pattern, so that the result has the same bits in every run.
"""

from __future__ import annotations

from typing import NamedTuple

from nbflow.backends.cuda.codegen.c_text import (
    C_TYPES,
    THREADS,
    WARP,
    Routine,
    call,
    ceil_div,
    instance,
    power_of_two,
)
from nbflow.backends.cuda.codegen.primitives import accumulated, primitive
from nbflow.backends.cuda.codegen.printer import Printer
from nbflow.compiler.kernels.kernel import Access, Kernel, neutral
from nbflow.compiler.kernels.loops import step
from nbflow.ir.index import Axis
from nbflow.ir.scalar import Scalar

_SECTOR = 8
"""Memory is read in sectors of this many floats."""

_BUSY_THREADS = 512
"""How many threads a multiprocessor needs to hide the time that loads take."""

_MOST_ITERATIONS = 32
_UNROLLED_INSTRUCTIONS = 96


class Lanes(NamedTuple):
    """Each row has `threads` lanes, which are `apart` threads from each other.

    The threads between them belong to the next rows. That suits sums down the columns of a matrix.
    """

    threads: int
    apart: int

    def blocks(self, kernel: Kernel) -> int:
        return ceil_div(kernel.rows * self.threads, THREADS)


def choose_lanes(kernel: Kernel, multiprocessors: int) -> Lanes:
    """Enough lanes to fill the card, placed so that neighbours read neighbouring elements."""
    if kernel.width <= 4:
        return Lanes(1, 1)
    filling = power_of_two(ceil_div(multiprocessors * _BUSY_THREADS, kernel.rows))
    wanted = min(filling, power_of_two(kernel.width // 4))
    if not kernel.outer or _sectors(kernel, kernel.inner[-1]) <= _sectors(kernel, kernel.outer[-1]):
        coalesced = min(WARP, power_of_two(kernel.width // 2))
        return Lanes(min(THREADS, max(wanted, coalesced)), 1)
    count = min(wanted, THREADS // min(_SECTOR, power_of_two(kernel.rows)))
    return Lanes(count, THREADS // count)


def reduction_parts(kernel: Kernel, multiprocessors: int) -> int:
    """Into how many stretches to split a reduction that has too few rows to fill the card."""
    lanes = choose_lanes(kernel, multiprocessors)
    iterations = ceil_div(kernel.width, lanes.threads)
    if iterations <= _MOST_ITERATIONS:
        return 1
    return min(iterations // 8, 4 * multiprocessors // lanes.blocks(kernel))


def print_rows(kernel: Kernel, lanes: Lanes) -> Routine:
    printer = Printer(kernel)
    text, team = printer.text, lanes.threads * lanes.apart
    text.define("int", "lane", f"threadIdx.x / {lanes.apart} % {lanes.threads}")
    within = f"threadIdx.x / {team} * {lanes.apart} + threadIdx.x % {lanes.apart}"
    row = f"({printer.int})block * {THREADS // lanes.threads} + (int)({within})"
    # Spare threads have to take part in the reductions, so they repeat the last row.
    text.define(printer.int, "row", call(instance("minimum", printer.int), row, kernel.rows - 1))
    printer.locate(kernel.outer, "row")
    *looping, last = kernel.phases
    for once, loop in looping:
        printer.run(once)
        _inner_loop(printer, loop, lanes)
    with text.when(["lane == 0", f"{row} < {kernel.rows}"]):
        printer.run(last.once)
    across_warps = lanes.threads > 1 and team > WARP
    return printer.finish("rows", lanes.blocks(kernel), THREADS * 8 * across_warps)


def _inner_loop(printer: Printer, codes: list[Scalar], lanes: Lanes) -> None:
    text, names, width = printer.text, printer.names, printer.kernel.width
    reductions = [code for code in codes if code.op == "reduce"]
    for reduction in reductions:
        text.line(
            f"{C_TYPES[reduction.dtype]} {names[reduction]} = {primitive(neutral(reduction), [])};"
        )
    unrolled = min(16, power_of_two(_UNROLLED_INSTRUCTIONS // len(codes)))
    with text.loop(printer.int, ceil_div(width, lanes.threads), unrolled):
        text.define(printer.int, "k", f"n * {lanes.threads} + lane")
        with text.when([f"k < {width}"] if width % lanes.threads else []):
            printer.locate(printer.kernel.inner, "k")
            printer.run(code for code in codes if code.op != "reduce")
            for reduction in reductions:
                new = accumulated(
                    reduction, names[reduction], [names[arg] for arg in reduction.args]
                )
                text.line(f"{names[reduction]} = {new};")
    for reduction in reductions if lanes.threads > 1 else ():
        kind = C_TYPES[reduction.dtype]
        total, both = names[reduction], accumulated(reduction, "a", ["b"])
        join = f"[]({kind} a, {kind} b) -> {kind} {{ return {both}; }}"
        text.line(f"{total} = {call(instance('reduce_lanes', *lanes), total, join)};")


def _sectors(kernel: Kernel, axis: Axis) -> int:
    """Roughly, the memory traffic of the inner loop if neighbouring threads go along `axis`."""
    return sum(
        min(step(code.payload.address, axis), _SECTOR)
        for code in kernel.code
        if isinstance(code.payload, Access) and not kernel.varies[code].isdisjoint(kernel.inner)
    )
