"""Printing a product: the loads of its two factors and its epilogue, around `product.cuh`."""

from __future__ import annotations

from nbflow.backends.cuda.codegen.c_text import C_TYPES, THREADS, Routine, call, ceil_div, instance
from nbflow.backends.cuda.codegen.printer import Printer
from nbflow.backends.cuda.codegen.tiling import Factor, Matrices, Tile
from nbflow.compiler.kernels.kernel import Kernel, in_order
from nbflow.ir.index import count

_SHORT_EPILOGUE = 12
"""A longer one is not unrolled as far, because that takes time to compile."""


def print_product(kernel: Kernel, matrices: Matrices, tile: Tile) -> Routine:
    printer = Printer(kernel)
    text, kind = printer.text, C_TYPES[matrices.a.value.dtype]
    batches, down, across = tile.grid(matrices)
    text.define("int", "batch", f"block / {down * across}")
    printer.locate(matrices.batch, "batch")
    first_row = f"({printer.int})(block / {across} % {down}) * {tile.rows}"
    text.define(printer.int, "first_a", first_row)
    text.define(printer.int, "first_b", f"({printer.int})(block % {across}) * {tile.columns}")
    panels = []
    for side, factor, size, own in zip("ab", matrices[1:3], tile[:2], tile.own, strict=True):
        _loader(printer, side, factor, size, tile.depth)
        panels.append(instance("Panel", kind, size, own, tile.depth, factor.along_k, factor.width))
    text.line(f"using Product = {instance('Tile', kind, *panels, tile.depth)};")
    steps = f"({printer.int}){ceil_div(matrices.k, tile.depth)}"
    text.line(call("Product::multiply", steps, "load_a", "load_b") + ";")
    _epilogue(printer, matrices, tile)
    return printer.finish("product", batches * down * across, tile.shared_bytes(matrices))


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


def _epilogue(printer: Printer, matrices: Matrices, tile: Tile) -> None:
    text, product = printer.text, printer.kernel.product
    assert product is not None
    codes = in_order(printer.kernel.stores, lambda code: () if code is product else code.args)
    unrolled = 4 if len(codes) <= _SHORT_EPILOGUE else 2
    with text.loop("int", tile.rows * tile.columns // THREADS, unrolled):
        text.define("int", "row", f"n * {THREADS // tile.columns} + threadIdx.x / {tile.columns}")
        text.define("int", "column", f"threadIdx.x % {tile.columns}")
        text.define(printer.int, "a", "first_a + row")
        text.define(printer.int, "b", "first_b + column")
        rows, columns = matrices.a.axes, matrices.b.axes
        inside = _within("a", count(rows), tile.rows) + _within("b", count(columns), tile.columns)
        with text.when(inside):
            printer.locate(rows, "a")
            printer.locate(columns, "b")
            total = call("Product::total", "row", "column")
            text.define(printer.pack_type(product), printer.variables[product], f"{{{total}}}")
            printer.run(code for code in codes if code is not product)


def _within(name: str, limit: int, step: int) -> list[str]:
    """The test that a position exists, if the last step can go past the limit."""
    return [f"{name} < {limit}"] if limit % step else []
