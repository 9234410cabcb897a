"""Printing a `Scatter`. One thread takes the rows in order, so repeated rows add up alike."""

from __future__ import annotations

from nbflow.backends.cpu.llvm_text import FunctionText, Reg, literal, type_name
from nbflow.backends.cpu.primitives import compute
from nbflow.ir import scalar
from nbflow.ir.types import BOOL, UINT8, DType

_LANES = 16

_LONG = 1 << 24
"""Elements from which a scatter looks for an interrupt at every row."""


def print_scatter(dtype: DType, height: int, width: int, count: int, add: bool) -> FunctionText:
    """`%args` holds the addresses of the table (height, width), the rows and the updates."""
    text = FunctionText()
    table, rows, updates = map(text.argument, range(3))
    stored = UINT8 if dtype == BOOL else dtype

    def element(base: str, row: Reg, column: Reg) -> str:
        at = compute(text, lambda r, c: r * width + c, row, column)
        pointer = text.pure(f"getelementptr {type_name(stored)}, ptr {base}, {at}")
        return f"ptr {pointer}, align {stored.itemsize}"

    def one_row(number: Reg, _: list[Reg]) -> list[Reg]:
        if count * width > _LONG:
            text.return_if_stopped()
        given = text.value(f"load i64, ptr {text.pure(f'getelementptr i64, ptr {rows}, {number}')}")
        row = compute(text, lambda r: scalar.minimum(scalar.maximum(r, 0), height - 1), given)

        def columns(first: Reg, lanes: int) -> list[Reg]:
            kind, target = type_name(stored, lanes), element(table, row, first)
            new = text.value(f"load {kind}, {element(updates, number, first)}", stored, lanes)
            if add:
                old = Reg(text.fresh(f"load {kind}, {target}"), stored, lanes)
                new = compute(text, lambda a, b: a | b if dtype == BOOL else a + b, old, new)
            text.do(f"store {new}, {target}")
            return []

        def vector(step: Reg, _: list[Reg]) -> list[Reg]:
            return columns(compute(text, lambda n: n * _LANES, step), _LANES)

        whole, tail = divmod(width, _LANES)
        if whole:
            text.loop(literal(0), literal(whole), [], vector)
        return columns(literal(width - tail), tail) if tail else []

    text.loop(literal(0), literal(count), [], one_row)
    return text
