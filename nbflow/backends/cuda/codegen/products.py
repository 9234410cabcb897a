"""Printing a product: the loads of its two factors and its epilogue, around `product.cuh`.

A large product of two plain matrices needs no loads of its own, and calls a function that others
share. A padded product leaves out the tiles, and the steps along k, that are all padding.
"""

from __future__ import annotations

import math

from nbflow.backends.cuda.codegen.c_text import (
    C_TYPES,
    THREADS,
    Routine,
    Template,
    call,
    ceil_div,
    instance,
)
from nbflow.backends.cuda.codegen.printer import Printer
from nbflow.backends.cuda.codegen.tiling import PACK, Factor, Matrices, Tile, choose_tile
from nbflow.backends.cuda.codegen.vectors import with_vector
from nbflow.compiler.kernels.kernel import Kernel, in_order
from nbflow.compiler.kernels.splitting import joint_stride
from nbflow.ir.index import Axis, count
from nbflow.ir.scalar import Scalar

_SHORT_EPILOGUE = 12
"""A longer one is not unrolled as far, because that takes time to compile."""

_SHARED_FROM = 2 * 10**7
"""Work. A smaller product would feel the 0.1 microseconds that calling shared code takes, and is
slower as a `heavy` routine."""

_LATE_FROM = 10**7
"""Work. The end of a smaller product would not hide the start of the next launch."""


def print_product(kernel: Kernel, matrices: Matrices, multiprocessors: int) -> Routine:
    printer, tile = Printer(kernel), choose_tile(matrices, multiprocessors)
    text, kind = printer.text, C_TYPES[matrices.a.value.dtype]
    _locate_tile(printer, matrices, tile)
    panels = [
        instance("Panel", kind, size, own, tile.depth, factor.along_k, factor.width)
        for factor, size, own in zip(matrices[1:3], tile[:2], tile.own, strict=True)
    ]
    product = instance("Tile", kind, *panels, tile.depth)
    text.line(f"using Product = {product};")
    pitches = [_pitch(kernel, factor) for factor in matrices[1:3]]
    heavy = _is_heavy(kernel, matrices.a)
    plain = heavy and all(pitches) and printer.int == "int"
    for test in kernel.padding:
        _leave_if_padding(printer, matrices, tile, test)
    if plain:
        _multiply_matrices(printer, matrices, tile, pitches)
    else:
        _multiply(printer, matrices, tile)
    _epilogue(printer, matrices, tile)
    blocks, shared_bytes = math.prod(tile.grid(matrices)), tile.shared_bytes(matrices.itemsize)
    routine = printer.finish("product", blocks, shared_bytes)
    template = Template("product", 3_500 + 20 * tile.unrolled)
    late = kernel.work > _LATE_FROM and blocks <= multiprocessors and not kernel.padding
    callee = product if plain else ""
    return routine._replace(template=template, callee=callee, heavy=heavy, admits_late=late)


def _is_heavy(kernel: Kernel, first: Factor) -> bool:
    """A first factor that lies across k is that of a weight gradient, which runs beside others.

    With packed loads or a trainer's checks, a small one was timed to be a microsecond slower
    as a `heavy` routine.
    """
    checks = any(code.op == "require" for code in kernel.code)
    later = not first.along_k and (first.width > 1 or checks)
    return kernel.work > _SHARED_FROM * (5 if later else 1)


def _locate_tile(printer: Printer, matrices: Matrices, tile: Tile) -> None:
    """Define the block's position on the batch axes, and its first row and column."""
    text, kind, (batches, down, across) = printer.text, printer.int, tile.grid(matrices)
    row, column = text.quotient("(uint32)block", across), text.remainder("(uint32)block", across)
    if batches > 1:
        printer.locate(matrices.batch, f"({text.quotient(row, down)})")
        row = text.remainder(row, down)
    row = _padding_last(printer, matrices, tile, row)
    text.define(kind, "first_a", f"({kind})({row}) * {tile.rows}")
    text.define(kind, "first_b", f"({kind})({column}) * {tile.columns}")


def _padding_last(printer: Printer, matrices: Matrices, tile: Tile, number: str) -> str:
    """Which tile down the rows comes as `number`, if the first tiles of all sequences come first.

    Blocks are dealt out in order, so those that have work then get a multiprocessor each.
    """
    kernel, text, axes = printer.kernel, printer.text, matrices.a.axes
    padded = {axis for test in kernel.padding for axis in kernel.varies[test]}
    time = next((n for n, axis in enumerate(axes) if axis in padded), 0)
    sequences, (tiles, ragged) = count(axes[:time]), divmod(count(axes[time:]), tile.rows)
    if sequences == 1 or ragged:
        return number
    start = f"{text.remainder(number, sequences)} * {text.argument(tiles)}"
    return f"{start} + {text.quotient(number, sequences)}"


def _leave_if_padding(printer: Printer, matrices: Matrices, tile: Tile, test: Scalar) -> None:
    """Multiply nothing if `test` is false in all of the tile's rows, or in all of its columns."""
    text, kernel, sides = printer.text, printer.kernel, (matrices.a.axes, matrices.b.axes)
    if not any(kernel.varies[test].isdisjoint([*kernel.inner, *axes]) for axes in sides):
        return
    with text.block(""):
        for side, axes, size in zip("ab", sides, tile[:2], strict=True):
            printer.locate(axes, f"(first_{side} + threadIdx.x % {size})")
        printer.run(in_order([test]))
        with text.when([f"!__syncthreads_or({printer.names[test]})"]):
            _epilogue(printer, matrices, tile, failed=test)
            text.line("return;")


def _pitch(kernel: Kernel, factor: Factor) -> int | None:
    """How far apart a factor's runs of neighbours are, if it lies in memory as a plain matrix."""
    if factor.value.op != "load" or factor.value.args:
        return None
    address = factor.value.payload.address
    along, apart = joint_stride(address, factor.axes), joint_stride(address, kernel.inner)
    if factor.along_k:
        along, apart = apart, along
    return apart if along == 1 else None


def _multiply_matrices(
    printer: Printer, matrices: Matrices, tile: Tile, pitches: list[int | None]
) -> None:
    text, arguments = printer.text, []
    printer.locate(printer.kernel.inner, "0")
    for side, factor, pitch in zip("ab", matrices[1:3], pitches, strict=True):
        printer.locate(factor.axes, f"first_{side}")
        left = f"{text.number(count(factor.axes))} - first_{side}"
        arguments += [f"&{printer.element(factor.value)}", text.number(pitch or 0), left]
    depths = text.number(matrices.k), *_stretches(printer, matrices, tile)
    text.line(call("Product::multiply_matrices", *depths, *arguments) + ";")


def _stretches(printer: Printer, matrices: Matrices, tile: Tile) -> tuple[str, str]:
    """A length into which k can be cut, and how much at the start of each cut is not padding."""
    kernel, number = printer.kernel, printer.text.number
    for test in kernel.padding:
        position, size = test.args
        moving = [axis for axis in kernel.inner if axis in kernel.varies[test]]
        same = kernel.varies[test].isdisjoint(matrices.a.axes + matrices.b.axes)
        if same and len(moving) == 1 and position.payload.stride(moving[0]) == 1:
            length = count(kernel.inner[kernel.inner.index(moving[0]) :])
            if length == matrices.k or length % tile.depth == 0:
                printer.run(in_order([position, size]))
                left = f"{printer.names[size]} - {printer.names[position]}"
                true = f"maximum(minimum<int64>({left}, {number(moving[0].size)}), 0LL)"
                return number(length), f"{true} * {length // moving[0].size}"
    return number(matrices.k), number(matrices.k)


def _multiply(printer: Printer, matrices: Matrices, tile: Tile) -> None:
    for side, factor, size in zip("ab", matrices[1:3], tile[:2], strict=True):
        _loader(printer, side, factor, size, tile.depth)
    steps = f"({printer.int}){ceil_div(matrices.k, tile.depth)}"
    printer.text.line(call("Product::multiply", steps, "load_a", "load_b") + ";")


def _loader(printer: Printer, side: str, factor: Factor, size: int, depth: int) -> None:
    """A function from a place in the tile to elements of a factor, which are 0 past its edges."""
    text, kernel = printer.text, printer.kernel
    pack = instance("Pack", C_TYPES[factor.value.dtype], factor.width)
    with text.block(f"const auto load_{side} = [=](int place, {printer.int} k) -> {pack}", "};"):
        text.define(printer.int, side, f"first_{side} + place")
        for inside in _within(side, count(factor.axes), size) + _within("k", kernel.width, depth):
            text.line(f"if (!({inside})) return {{}};")
        printer.locate(factor.axes, side)
        printer.locate(kernel.inner, "k")
        if factor.width > 1:
            text.line(f"return load_pack<{factor.width}>(&{printer.element(factor.value)});")
        else:
            printer.run(in_order([factor.value]))
            text.line(f"return {{{printer.names[factor.value]}}};")


def _epilogue(
    printer: Printer, matrices: Matrices, tile: Tile, failed: Scalar | None = None
) -> None:
    """In a tile where a test has `failed`, the product is 0 and a mask on it needs no operand."""
    whole, text, rows, columns = printer.kernel, printer.text, matrices.a.axes, matrices.b.axes
    inside = _within("a", count(rows), tile.rows) + _within("b", count(columns), tile.columns)
    if (together := _neighbours(whole, columns[-1], tile)) > 1:
        split, rest, vector = with_vector(whole, columns[-1], together)
        printer, columns = Printer(whole, (split, vector), text), [*columns[:-1], rest]
    kernel, across = printer.kernel, tile.columns // together
    assert kernel.product is not None
    if failed is None:
        known = {kernel.product: call(instance("Product::totals", together), "row", "column")}
    else:
        known = dict.fromkeys((kernel.product, kernel.padding[whole.padding.index(failed)]), "{}")
    codes = in_order(kernel.stores, lambda code: () if code is kernel.product else code.args)
    unrolled = 4 if len(codes) <= _SHORT_EPILOGUE else 2
    with text.loop("int", tile.rows * across // THREADS, max(1, unrolled // together)):
        text.define("int", "row", f"n * {THREADS // across} + threadIdx.x / {across}")
        text.define("int", "column", f"threadIdx.x % {across} * {together}")
        text.define(printer.int, "a", "first_a + row")
        text.define(printer.int, "b", "first_b + column")
        with text.when(inside):
            printer.locate(rows, "a")
            printer.locate(columns, f"b / {together}")
            for code, value in known.items():
                packed = code is kernel.product or printer.is_pack(code)
                kind = printer.pack_type(code) if packed else "bool"
                text.define(kind, printer.variables[code], value)
            printer.run(code for code in codes if code not in known)


def _neighbours(kernel: Kernel, axis: Axis, tile: Tile) -> int:
    """How many results along `axis` a thread finishes at once, so that they move as one."""
    in_a_row = all(code.payload.address.stride(axis) == 1 for code in kernel.stores)
    enough = axis.size % PACK == 0 and tile.rows * tile.columns >= PACK * THREADS
    return PACK if in_a_row and enough else 1


def _within(name: str, limit: int, step: int) -> list[str]:
    """The test that a position exists, if the last step can go past the limit."""
    return [f"{name} < {limit}"] if limit % step else []
