"""Printing a kernel's instructions. `rows.py` and `products.py` put the loops around them.

Buffers are called b0, b1 and so on, axes i0, i1, and the value of each instruction v0, v1. If
the kernel has a vector axis, a value that varies along it is a `Pack`. So is a reduction.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from nbflow.backends.cuda.codegen.c_text import C_TYPES, Routine, Text, call, instance
from nbflow.backends.cuda.codegen.primitives import primitive
from nbflow.backends.cuda.codegen.vectors import moves_whole
from nbflow.compiler.kernels.kernel import Kernel, guard_of, index_of, offset_of
from nbflow.ir.index import Axis, Index, count
from nbflow.ir.scalar import Scalar

_NARROW_BELOW = 2**31 - 2**16
"""Positions are 32 bits wide if they all fit, with room for a last block that is ragged."""


class Printer:
    """Writes one routine, whose arguments are `kernel.buffers`, or goes on with its `text`."""

    def __init__(
        self,
        kernel: Kernel,
        vectorised: tuple[Kernel, Axis | None] | None = None,
        text: Text | None = None,
    ) -> None:
        self._buffers = {buffer: f"b{number}" for number, buffer in enumerate(kernel.buffers)}
        kernel, self.vector = vectorised or (kernel, None)
        self.kernel, self.text = kernel, text or Text(any_bound=bool(kernel.padding))
        self.variables = {code: f"v{number}" for number, code in enumerate(kernel.code)}
        self.names = {code: name + self._part(code) for code, name in self.variables.items()}
        """What stands for each instruction's value, at one position on the vector axis."""
        reaches = [_reach(index) for index in filter(None, map(index_of, kernel.code))]
        narrow = max(kernel.rows, kernel.width, *reaches) < _NARROW_BELOW
        self.int, self._unsigned = ("int", "uint32") if narrow else ("int64", "uint64")

    def locate(self, axes: Sequence[Axis], flat: str) -> None:
        """Define `axes` as the position that has the row-major number `flat` among them."""
        text = self.text
        for number, axis in enumerate(axes):
            position = text.quotient(f"({self._unsigned}){flat}", count(axes[number + 1 :]))
            position = text.remainder(position, axis.size) if number else position
            text.define(self.int, f"i{axis.number}", position)

    def is_pack(self, code: Scalar) -> bool:
        return self.vector in self.kernel.varies[code]

    def _part(self, code: Scalar) -> str:
        if self.vector and self.is_pack(code):
            return f".at[i{self.vector.number}]"
        return ".at[0]" if code.op == "reduce" else ""

    def pack_type(self, code: Scalar) -> str:
        size = self.vector.size if self.vector and self.is_pack(code) else 1
        return instance("Pack", C_TYPES[code.dtype], size)

    def along_vector(self, needed: bool = True) -> AbstractContextManager[None]:
        """A block that runs for each position on the vector axis."""
        if not (self.vector and needed):
            return nullcontext()
        return self.text.loop("int", self.vector.size, self.vector.size, f"i{self.vector.number}")

    def run(self, codes: Iterable[Scalar]) -> None:
        """Print instructions other than `reduce`, at the position that has been located."""
        packs = []
        for code in sorted(codes, key=is_plain_load, reverse=True):
            if self.is_pack(code):
                packs.append(code)
            else:
                self._one(code, f"const {C_TYPES[code.dtype]} ")
        if packs:
            self._run_packs(packs)

    def _run_packs(self, codes: list[Scalar]) -> None:
        """The loads of whole packs, one loop for the arithmetic, and the stores of whole packs."""
        assert self.vector
        text, size = self.text, self.vector.size
        whole = [code for code in codes if moves_whole(self.kernel, code, self.vector)]
        for code in codes:
            if code in whole and code.op == "load":
                value = call(instance("load_pack", size), "&" + self.element(code, first=True))
                if (guard := guard_of(code)) is not None:
                    value = f"{self.names[guard]} ? {value} : {self.pack_type(code)}{{}}"
                text.define("auto", self.variables[code], value)
            elif code in whole or code.op != "store":
                text.line(f"{self.pack_type(code)} {self.variables[code]};")
        with self.along_vector():
            for code in codes:
                if code not in whole:
                    self._one(code, "")
                elif code.op == "store":
                    text.line(f"{self.names[code]} = {self.names[code.args[0]]};")
        for code in (code for code in whole if code.op == "store"):
            place = "&" + self.element(code, first=True)
            text.line(call("store_pack", place, self.variables[code]) + ";")

    def _one(self, code: Scalar, declaration: str) -> None:
        args = [self.names[arg] for arg in code.args]
        if code.op == "store":
            return self.text.line(f"{self.element(code)} = {args[0]};")
        if code.op == "require":
            report = call("report", self._buffers[code.payload.buffer], args[2], args[1])
            self.text.line(f"if (!{args[0]}) {report};")
        self.text.line(f"{declaration}{self.names[code]} = {self._value(code, args)};")

    def element(self, access: Scalar, first: bool = False) -> str:
        """The element that a load or a store touches; with `first`, the first of its pack."""
        buffer, address = access.payload
        if first and self.vector:
            address = address - Index.of(self.vector)
        offset = offset_of(access)
        moved = "" if offset is None else f" + {self.names[offset]}"
        return f"{self._buffers[buffer]}[{self._index(address)}{moved}]"

    def finish(self, prefix: str, blocks: int, shared_bytes: int, **more: str) -> Routine:
        """The routine. `more` gives the types of further parameters."""
        parameters = {name: f"{C_TYPES[b.dtype]}*" for b, name in self._buffers.items()}
        return self.text.routine(prefix, parameters | more, blocks, shared_bytes)

    def _value(self, code: Scalar, args: list[str]) -> str:
        if code.op == "index":
            return self._index(code.payload)
        if code.op == "require":
            return args[1]
        if code.op != "load":
            return primitive(code, args)
        guard = guard_of(code)
        element = self.element(code)
        return element if guard is None else f"{self.names[guard]} ? +{element} : 0"

    def _index(self, index: Index) -> str:
        terms = []
        for term, times in index.terms.items():
            if isinstance(term, Axis):
                name = f"i{term.number}"
            else:  # unsigned division is cheaper, and a dividend is never negative
                dividend = f"({self._unsigned})({self._index(term.dividend)})"
                name = f"({self.int})({dividend} / {term.divisor})"
            terms.append(name + f" * {self.text.number(times)}" * (times != 1))
        return " + ".join([*terms, str(index.offset)] if index.offset or not terms else terms)


def is_plain_load(code: Scalar) -> bool:
    """Whether it is a load that needs no other value, and so can start at any time.

    Such loads are printed first, so that a thread waits for memory only once. The compiler moves
    none up past a barrier or a branch, and even a division has a branch.
    """
    return code.op == "load" and not code.args


def _reach(index: Index) -> int:
    """A bound on the size of every partial result in computing an index."""
    total = abs(index.offset)
    for term, times in index.terms.items():
        most = term.size if isinstance(term, Axis) else _reach(term.dividend) // term.divisor
        total += abs(times) * most
    return max([total, *(quotient.dividend.highest() for quotient in index.quotients())])
