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
from nbflow.backends.cuda.codegen.printer import Printer, is_plain_load
from nbflow.backends.cuda.codegen.vectors import vectorised
from nbflow.compiler.kernels.kernel import Access, Kernel, neutral
from nbflow.compiler.kernels.loops import step
from nbflow.ir.index import Axis, count
from nbflow.ir.scalar import Scalar

_SECTOR = 8
"""Memory is read in sectors of this many floats."""

_BUSY_THREADS = 512
"""How many threads a multiprocessor needs to hide the time that loads take."""

_SHORT_LOOP = 8
"""Iterations that take about as long as the further launch that a split reduction needs."""

_MOST_ITERATIONS = 32
_LONG = 1024

_LONGEST_SUM, _MOST_PARTS = 256, 1 << 16
"""In a sum of millions, a lane that added up more elements than this would round badly."""

_UNROLLED_INSTRUCTIONS = 96


class _Loops(NamedTuple):
    """A kernel's axes as threads see them, which is without the one that each covers by itself."""

    kernel: Kernel
    vector: Axis | None
    outer: list[Axis]
    inner: list[Axis]

    @staticmethod
    def of(kernel: Kernel) -> _Loops:
        kernel, vector = vectorised(_across_operands(kernel))
        outer, inner = ([a for a in axes if a != vector] for axes in (kernel.outer, kernel.inner))
        return _Loops(kernel, vector, outer, inner)

    @property
    def rows(self) -> int:
        return count(self.outer)

    @property
    def width(self) -> int:
        return count(self.inner)


def _across_operands(kernel: Kernel) -> Kernel:
    """A long reduction loads far more than it stores, so its loads decide which axis is fastest."""
    looped = [
        c for c in kernel.loads + kernel.stores if not kernel.varies[c].isdisjoint(kernel.inner)
    ]
    if kernel.width < _LONG or not looped:
        return kernel
    address = max(looped, key=lambda code: code.payload.buffer.size).payload.address
    outer = sorted(kernel.outer, key=lambda axis: address.stride(axis) == 1)
    return Kernel(tuple(outer), kernel.inner, kernel.code)


class _Lanes(NamedTuple):
    """Each row has `threads` lanes, which are `apart` threads from each other.

    The threads between them belong to the next rows. That suits sums down the columns of a matrix.
    """

    threads: int
    apart: int

    def blocks(self, loops: _Loops) -> int:
        return ceil_div(loops.rows * self.threads, THREADS)


def _choose_lanes(loops: _Loops, multiprocessors: int) -> _Lanes:
    """Enough lanes to fill the card, placed so that neighbours read neighbouring elements."""
    if loops.width <= 4:
        return _Lanes(1, 1)
    busy = _BUSY_THREADS * (2 if loops.vector else 1)
    filling = power_of_two(ceil_div(multiprocessors * busy, loops.rows))
    if loops.vector:  # short blocks end at nearly the same time
        filling = max(filling, power_of_two(loops.width // _MOST_ITERATIONS))
    wanted = min(filling, power_of_two(loops.width // 4))
    if not loops.outer or _sectors(loops, loops.inner[-1]) <= _sectors(loops, loops.outer[-1]):
        coalesced = min(WARP, power_of_two(loops.width // 2))
        return _Lanes(min(THREADS, max(wanted, coalesced)), 1)
    threads = min(wanted, THREADS // min(_SECTOR, power_of_two(loops.rows)))
    return _Lanes(threads, THREADS // threads)


def reduction_parts(kernel: Kernel, multiprocessors: int) -> int:
    """Into how many stretches to split a reduction that has too few rows to fill the card."""
    loops = _Loops.of(kernel)
    lanes = _choose_lanes(loops, multiprocessors)
    iterations, blocks = ceil_div(loops.width, lanes.threads), lanes.blocks(loops)
    if iterations <= _SHORT_LOOP:
        return 1
    filling = min(iterations // 4, 4 * multiprocessors // blocks)
    even = min(iterations // _MOST_ITERATIONS, ceil_div(16 * multiprocessors, blocks))
    exact = min(iterations // _LONGEST_SUM, _MOST_PARTS) if kernel.width > 1 << 20 else 1
    return max(filling, even if loops.vector else 1, exact)


def print_rows(kernel: Kernel, multiprocessors: int, abortable: bool) -> Routine:
    """If `abortable`, the routine has one more parameter, and does nothing after a failed check."""
    loops = _Loops.of(kernel)
    lanes, printer = _choose_lanes(loops, multiprocessors), Printer(kernel, loops[:2])
    text, team = printer.text, lanes.threads * lanes.apart
    if abortable:
        text.line("if (*status) return;")
    if loops.vector and not loops.inner:
        # Backwards: other kernels leave a buffer's end in the cache, and begin at its start.
        text.line(f"block = {lanes.blocks(loops) - 1} - block;")
    text.define("int", "lane", f"threadIdx.x / {lanes.apart} % {lanes.threads}")
    within = f"threadIdx.x / {team} * {lanes.apart} + threadIdx.x % {lanes.apart}"
    row = f"({printer.int})block * {THREADS // lanes.threads} + (int)({within})"
    # Spare threads have to take part in the reductions, so they repeat the last row.
    text.define(printer.int, "row", call(instance("minimum", printer.int), row, loops.rows - 1))
    printer.locate(loops.outer, "row")
    *looping, last = loops.kernel.phases
    once = [code for phase in loops.kernel.phases for code in phase.once] if looping else []
    early = [code for code in once if is_plain_load(code) and not printer.is_pack(code)]
    printer.run(early)
    for phase in looping:
        printer.run(code for code in phase.once if code not in early)
        _inner_loop(printer, loops, phase.loop, lanes, for_all=phase is not looping[-1])
    with text.when(["lane == 0", f"{row} < {loops.rows}"]):
        printer.run(code for code in last.once if code not in early)
    packs = (c.dtype.itemsize * _size(printer, c) for c in loops.kernel.reductions)
    shared = THREADS * max(packs, default=0) * (lanes.threads > 1 and team > WARP)
    status = {"status": "int64*"} if abortable else {}
    return printer.finish("rows", lanes.blocks(loops), shared, **status)


def _size(printer: Printer, code: Scalar) -> int:
    return printer.vector.size if printer.vector and printer.is_pack(code) else 1


def _inner_loop(
    printer: Printer, loops: _Loops, codes: list[Scalar], lanes: _Lanes, for_all: bool
) -> None:
    """With `for_all`, every lane gets the totals. If not, the first lane alone may."""
    text, names, width = printer.text, printer.names, loops.width
    reductions = [code for code in codes if code.op == "reduce"]
    for code in reductions:
        start, total = primitive(neutral(code), []), printer.variables[code]
        text.line(
            f"{printer.pack_type(code)} {total} = {{{', '.join([start] * _size(printer, code))}}};"
        )
    unrolled = min(16, power_of_two(_UNROLLED_INSTRUCTIONS // len(codes)))
    unrolled = min(4, unrolled) if loops.vector else unrolled
    with text.loop(printer.int, ceil_div(width, lanes.threads), unrolled):
        text.define(printer.int, "k", f"n * {lanes.threads} + lane")
        with text.when([f"k < {width}"] if width % lanes.threads else []):
            printer.locate(loops.inner, "k")
            printer.run(code for code in codes if code.op != "reduce")
            for code in reductions:
                with printer.along_vector(
                    printer.is_pack(code) or loops.vector in loops.kernel.inner
                ):
                    new = accumulated(code, names[code], [names[arg] for arg in code.args])
                    text.line(f"{names[code]} = {new};")
    for code in reductions if lanes.threads > 1 else ():
        kind = C_TYPES[code.dtype]
        join = f"[]({kind} a, {kind} b) -> {kind} {{ return {accumulated(code, 'a', ['b'])}; }}"
        text.line(
            call(instance("reduce_lanes", *lanes, for_all), printer.variables[code], join) + ";"
        )


def _sectors(loops: _Loops, axis: Axis) -> float:
    """Roughly, the memory traffic of the inner loop if neighbouring threads go along `axis`."""
    kernel, together = loops.kernel, loops.vector.size if loops.vector else 1
    return sum(
        min(step(code.payload.address, axis) / together, _SECTOR)
        for code in kernel.code
        if isinstance(code.payload, Access) and not kernel.varies[code].isdisjoint(kernel.inner)
    )
