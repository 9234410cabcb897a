"""Printing a kernel's instructions. `rows.py` and `products.py` put the loops around them.

Buffers are called b0, b1 and so on, axes i0, i1, and the value of each instruction v0, v1.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from nbflow.backends.cuda.codegen.c_text import C_TYPES, Routine, Text, call
from nbflow.backends.cuda.codegen.primitives import primitive
from nbflow.compiler.kernels.kernel import Kernel, guard_of, index_of, offset_of
from nbflow.ir.index import Axis, Index, count
from nbflow.ir.scalar import Scalar

_NARROW_BELOW = 2**31 - 2**16
"""Positions are 32 bits wide if they all fit, with room for a last block that is ragged."""


class Printer:
    """Writes one routine, whose arguments are `kernel.buffers`."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.text = kernel, Text()
        self.names = {code: f"v{number}" for number, code in enumerate(kernel.code)}
        self._buffers = {buffer: f"b{number}" for number, buffer in enumerate(kernel.buffers)}
        reaches = [_reach(index) for index in filter(None, map(index_of, kernel.code))]
        narrow = max(kernel.rows, kernel.width, *reaches) < _NARROW_BELOW
        self.int, self._unsigned = ("int", "uint32") if narrow else ("int64", "uint64")

    def locate(self, axes: Sequence[Axis], flat: str) -> None:
        """Define `axes` as the position that has the row-major number `flat` among them."""
        for number, axis in enumerate(axes):
            stride = count(axes[number + 1 :])
            position = f"({self._unsigned}){flat}" + f" / {stride}" * (stride > 1)
            self.text.define(
                self.int, f"i{axis.number}", position + f" % {axis.size}" * bool(number)
            )

    def run(self, codes: Iterable[Scalar]) -> None:
        """Print instructions other than `reduce`, at the position that has been located."""
        for code in codes:
            args = [self.names[arg] for arg in code.args]
            if code.op == "store":
                self.text.line(f"{self.element(code)} = {args[0]};")
                continue
            if code.op == "require":
                report = call("report", self._buffers[code.payload.buffer], args[2], args[1])
                self.text.line(f"if (!{args[0]}) {report};")
            self.text.define(C_TYPES[code.dtype], self.names[code], self._value(code, args))

    def element(self, access: Scalar) -> str:
        """The element that a load or a store touches."""
        buffer, address = access.payload
        offset = offset_of(access)
        moved = "" if offset is None else f" + {self.names[offset]}"
        return f"{self._buffers[buffer]}[{self._index(address)}{moved}]"

    def finish(self, prefix: str, blocks: int, shared_bytes: int) -> Routine:
        parameters = {name: f"{C_TYPES[b.dtype]}*" for b, name in self._buffers.items()}
        return self.text.routine(prefix, parameters, blocks, shared_bytes)

    def _value(self, code: Scalar, args: list[str]) -> str:
        if code.op == "index":
            return self._index(code.payload)
        if code.op == "require":
            return args[1]
        if code.op != "load":
            return primitive(code, args)
        guard = guard_of(code)
        element = self.element(code)
        return element if guard is None else f"{self.names[guard]} ? {element} : 0"

    def _index(self, index: Index) -> str:
        terms = []
        for term, times in index.terms.items():
            if isinstance(term, Axis):
                name = f"i{term.number}"
            else:  # unsigned division is cheaper, and a dividend is never negative
                dividend = f"({self._unsigned})({self._index(term.dividend)})"
                name = f"({self.int})({dividend} / {term.divisor})"
            terms.append(name + f" * {times}" * (times != 1))
        return " + ".join([*terms, str(index.offset)] if index.offset or not terms else terms)


def _reach(index: Index) -> int:
    """A bound on the size of every partial result in computing an index."""
    total = abs(index.offset)
    for term, times in index.terms.items():
        most = term.size if isinstance(term, Axis) else _reach(term.dividend) // term.divisor
        total += abs(times) * most
    return max([total, *(quotient.dividend.highest() for quotient in index.quotients())])
