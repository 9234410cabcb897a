"""Printing indices, loads, stores and checks at one point of a tile."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple, cast

from nbflow.backends.cpu.llvm_text import FunctionText, Reg, literal, suffix, type_name, vector
from nbflow.backends.cpu.primitives import compute, convert
from nbflow.ir.index import Axis, Index, Quotient
from nbflow.ir.scalar import Scalar
from nbflow.ir.types import BOOL, FLOAT64, INT64, UINT8, UINT32


class Point(NamedTuple):
    """Where one copy of a kernel's code runs: on each axis, a register if any plus a constant.

    Along `axis` it covers `lanes` positions, of which the first `valid` exist.
    """

    at: Mapping[Axis, tuple[Reg | None, int]]
    axis: Axis
    lanes: int
    valid: int

    def moved(self, axis: Axis, register: Reg | None, offset: int = 0) -> Point:
        return self._replace(at={**self.at, axis: (register, offset)})

    def shifted(self, axis: Axis, offset: int) -> Point:
        return self.moved(axis, self.at[axis][0], offset) if offset else self

    @property
    def mask(self) -> Reg | None:
        if self.valid == self.lanes:
            return None
        return vector([lane < self.valid for lane in range(self.lanes)], BOOL)


def index_value(text: FunctionText, index: Index, point: Point) -> Reg:
    """An index as int64: a vector if it changes from lane to lane."""
    start, constant, spread = _parts(text, index, point)
    first = _plus(text, start, literal(constant))
    return first if spread is None else _plus(text, spread, first)


def same_along(test: Scalar, axis: Axis) -> bool:
    """Whether `test` compares an index with a number which no step along `axis` takes it past.

    So it is where the pieces of a concatenation are whole rows.
    """
    if test.op not in ("lt", "le") or {arg.op for arg in test.args} != {"index", "const"}:
        return False
    number, index = (arg.payload for arg in sorted(test.args, key=lambda arg: arg.op))
    first_above = int(number) + ((test.op == "le") == (test.args[0].op == "index"))
    others = (times for term, times in index.terms.items() if term != axis)
    reach = (index.stride(axis) or 0) * (axis.size - 1)
    return 0 < reach < math.gcd(first_above - index.offset, *others)


def _parts(text: FunctionText, index: Index, point: Point) -> tuple[Reg, int, Reg | None]:
    """An index as a scalar, plus a constant, plus perhaps a vector."""
    start, constant, spread = literal(0), index.offset, None
    # Slow axes come first, so that the partial sums do not change inside a fast loop.
    for term in sorted(index.terms, key=lambda t: t.number if isinstance(t, Axis) else -1):
        times = index.terms[term]
        if isinstance(term, Quotient):
            quotient = compute(text, lambda q, n=times: q * n, _quotient(text, term, point))
            if quotient.lanes == 1:
                start = _plus(text, start, quotient)
            else:
                spread = _plus(text, spread, quotient)
            continue
        register, offset = point.at[term]
        constant += offset * times
        if register is not None:
            start = _plus(text, start, text.value(f"mul nsw {register}, {times}"))
        if term == point.axis and point.lanes > 1:
            spread = _plus(text, spread, _ramp(times, point.lanes))
    return start, constant, spread


@functools.lru_cache(256)
def _ramp(step: int, lanes: int) -> Reg:
    return vector([n * step for n in range(lanes)], INT64)


def _quotient(text: FunctionText, term: Quotient, point: Point) -> Reg:
    # Vector units can divide by a constant only in 32 bits.
    dtype = UINT32 if term.dividend.highest() < 2**31 else INT64
    dividend = convert(text, index_value(text, term.dividend, point), dtype)
    return compute(text, lambda x: (x / term.divisor).astype(INT64), dividend)


def _plus(text: FunctionText, a: Reg | None, b: Reg) -> Reg:
    if a is None or a.text == "0":
        return b
    if a.lanes == b.lanes and b.text != "0":  # the most common instruction, so it skips `compute`
        return text.value(f"add {a}, {b.text}", INT64, a.lanes)
    return a if b.text == "0" else compute(text, lambda x, y: x + y, a, b)


class Place:
    """The elements of a buffer that a load or a store touches at a point."""

    def __init__(
        self, text: FunctionText, base: str, code: Scalar, point: Point, offset: Reg | None
    ) -> None:
        self._text, self._point, self._base = text, point, base
        self._dtype, self._room = code.dtype, code.payload.buffer.size
        self._stored = UINT8 if code.dtype == BOOL else code.dtype
        address = code.payload.address
        start, constant, self._spread = _parts(text, address, point)
        self._contiguous = address.stride(point.axis) == 1
        if offset is not None and offset.lanes > 1:
            self._spread, self._contiguous = _plus(text, self._spread, offset), False
        elif offset is not None:
            start = _plus(text, start, offset)
        self._pointer = self._step(self._step(base, start), literal(constant))

    def load(self, guard: Reg | None) -> Reg:
        text, size = self._text, self._stored.itemsize
        lanes = 1 if self._spread is None else self._point.lanes
        zeros, pointer = Reg("zeroinitializer", self._stored, lanes), self._pointer
        plain = lanes == 1 or self._mask(None) is None
        if guard and (lanes == 1 or (plain and guard.lanes == 1 and lanes <= self._room)):
            # Any valid elements will do where it is false, and masks are slow before AVX-512.
            anywhere = guard if guard.lanes == 1 else any_lane(text, guard)
            pointer, guard = text.pure(f"select {anywhere}, ptr {pointer}, ptr {self._base}"), None
        if plain and guard is None:
            expression = f"load {zeros.type}, ptr {pointer}, align {size}"
        else:
            name, pointers = self._masked("load", "gather", zeros)
            mask = cast(Reg, self._mask(guard))
            expression = text.call(zeros.type, name, pointers, f"i32 {size}", mask, zeros)
        loaded = text.value(expression, self._stored, lanes)
        return compute(text, lambda x: x.astype(self._dtype), loaded)

    def store(self, value: Reg) -> None:
        text, size = self._text, self._stored.itemsize
        value = convert(text, value, self._stored)
        mask = None
        if self._spread is not None:
            value, mask = text.splat(value, self._point.lanes), self._mask(None)
        if mask is None:
            text.do(f"store {value}, ptr {self._pointer}, align {size}")
        else:
            name, pointers = self._masked("store", "scatter", value)
            text.do(text.call("void", name, value, pointers, f"i32 {size}", mask))

    def prefetch(self, ahead: int) -> None:
        """Ask the second-level cache for what lies further on, even past the buffer's end."""
        pointer = f"ptr {self._step(self._pointer, literal(ahead))}"
        read, second_level, data = "i32 0", "i32 2", "i32 1"
        self._text.do(
            self._text.call("void", "llvm.prefetch.p0", pointer, read, second_level, data)
        )

    def _step(self, pointer: str, by: Reg) -> str:
        if by.text == "0":
            return pointer
        return self._text.pure(f"getelementptr {type_name(self._stored)}, ptr {pointer}, {by}")

    def _mask(self, guard: Reg | None) -> Reg | None:
        """The lanes to touch, or `None` if a plain load or store will do."""
        masks = [mask for mask in (guard, self._point.mask) if mask is not None]
        if len(masks) == 2:
            return compute(self._text, lambda a, b: a & b, *masks)
        if self._contiguous and not masks:
            return None
        return self._text.splat(masks[0] if masks else literal(1, BOOL), self._point.lanes)

    def _masked(self, contiguous: str, scattered: str, value: Reg) -> tuple[str, str]:
        """The intrinsic to call, and its pointer argument."""
        if self._contiguous:
            return f"llvm.masked.{contiguous}.{suffix(value)}.p0", f"ptr {self._pointer}"
        assert self._spread
        pointers = f"<{value.lanes} x ptr> {self._step(self._pointer, self._spread)}"
        return f"llvm.masked.{scattered}.{suffix(value)}.v{value.lanes}p0", pointers


def any_lane(text: FunctionText, flags: Reg) -> Reg:
    return text.value(text.call("i1", f"llvm.vector.reduce.or.{suffix(flags)}", flags), BOOL)


def require(text: FunctionText, status: str, point: Point, ok: Reg, x: Reg, token: Reg) -> None:
    """Report the first element for which `ok` is false."""
    failed = compute(text, lambda flag: ~flag, ok)
    if failed.lanes > 1 and point.mask is not None:
        failed = compute(text, lambda a, b: a & b, failed, point.mask)
    with text.rarely(failed if failed.lanes == 1 else any_lane(text, failed)):
        if x.lanes > 1:
            bits = f"i{x.lanes}"
            mask = text.pure(f"bitcast {text.splat(failed, x.lanes)} to {bits}")
            lane = text.pure(text.call(bits, f"llvm.cttz.{bits}", f"{bits} {mask}", "i1 false"))
            x = text.value(f"extractelement {x}, {bits} {lane}", x.dtype)
        text.do(
            text.call("void", "nbflow_report", f"ptr {status}", token, convert(text, x, FLOAT64))
        )
