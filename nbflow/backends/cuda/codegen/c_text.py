"""CUDA C as text: types, literals, and the device functions that launches are made of."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from nbflow.compiler.buffers import BFLOAT16
from nbflow.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, UINT32, DType

THREADS = 256
"""Every block has this many threads, so that any routines can share a launch."""

WARP = 32

_ARGUMENTS = range(64, 2**31)
"""The numbers that may be passed at run time. Smaller ones seldom depend on a bound."""

_MOST_NUMBERS = 128
"""Further ones are written out, so that a launch has room for all of a routine's arguments."""

C_TYPES = {
    BFLOAT16: "bfloat16",
    FLOAT32: "float",
    FLOAT64: "double",
    INT32: "int",
    INT64: "int64",
    UINT8: "uint8",
    UINT32: "uint32",
    BOOL: "bool",
}


class Template(NamedTuple):
    """A routine's use of a `.cuh` file beside the prelude."""

    header: str = ""
    """The file's name, without its suffix."""
    effort: int = 0
    """So many characters of generated source take as long to compile."""


class Routine(NamedTuple):
    """A device function that does the work of one block. Its first argument numbers the block."""

    name: str
    source: str
    parameters: tuple[str, ...]
    """The types of the other arguments, each of which is passed as 64 bits."""
    blocks: int
    shared_bytes: int
    numbers: tuple[int, ...]
    """The values of its last arguments."""
    template: Template = Template()
    callee: str = ""
    """Names a large function that it calls, and that other routines in its module can share."""
    heavy: bool = False
    """Whether it runs best with half of a multiprocessor's registers. Left to itself, the compiler
    takes too few to load ahead, or around a call so many that no second block has room."""
    admits_late: bool = False
    """Whether it calls `admit_next_launch` itself, near its end. While it leaves multiprocessors
    idle, the next launch's blocks would crowd onto those, and then share them while they work."""


class Text:
    """The body of a function, while it is being written.

    With `any_bound`, its large numbers are arguments, so that plans at other bounds share its code.
    """

    def __init__(self, any_bound: bool = False) -> None:
        self._lines: list[str] = []
        self._depth = 1
        self._any_bound = any_bound
        self._numbers: list[int] = []

    def number(self, value: int) -> str:
        """A size or a stride."""
        return self.argument(value) if self._is_argument(value) else str(value)

    def quotient(self, dividend: str, divisor: int) -> str:
        """Of a number that is not negative. Division is fast only by a literal or by a shift."""
        if self._is_argument(divisor) and divisor == power_of_two(divisor):
            return f"({dividend} >> {self.argument(divisor.bit_length() - 1)})"
        return dividend + f" / {divisor}" * (divisor > 1)

    def remainder(self, dividend: str, divisor: int) -> str:
        if self._is_argument(divisor) and divisor == power_of_two(divisor):
            return f"({dividend} & {self.argument(divisor - 1)})"
        return f"{dividend} % {divisor}"

    def _is_argument(self, value: int) -> bool:
        return self._any_bound and value in _ARGUMENTS and len(self._numbers) < _MOST_NUMBERS

    def argument(self, value: int) -> str:
        """The name of a new parameter, which is given `value`."""
        self._numbers.append(value)
        return f"n{len(self._numbers) - 1}"

    def line(self, statement: str) -> None:
        self._lines.append("  " * self._depth + statement)

    def define(self, kind: str, name: str, expression: object) -> None:
        self.line(f"const {kind} {name} = {expression};")

    @contextmanager
    def block(self, header: str, end: str = "}") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line(end)

    def when(self, conditions: Iterable[str]) -> AbstractContextManager[None]:
        """A block that runs if all the conditions hold. There may be none."""
        joined = " && ".join(conditions)
        return self.block(f"if ({joined})" if joined else "")

    def loop(
        self, kind: str, count: int, unrolled: int, counter: str = "n"
    ) -> AbstractContextManager[None]:
        """A loop in which `counter` counts up to `count`."""
        self.line(f"#pragma unroll {min(count, unrolled)}")
        return self.block(f"for ({kind} {counter} = 0; {counter} < {count}; ++{counter})")

    def function(self, prefix: str, qualifiers: str, parameters: Iterable[str]) -> tuple[str, str]:
        """The name and the source of the function. Equal functions get equal names."""
        rest = "\n".join([f"({', '.join(parameters)}) {{", *self._lines, "}\n"])
        name = f"{prefix}_{hashlib.sha256(rest.encode()).hexdigest()[:16]}"
        return name, f"{qualifiers} {name}{rest}"

    def routine(
        self, prefix: str, parameters: dict[str, str], blocks: int, shared_bytes: int = 0
    ) -> Routine:
        """The text as a routine. `parameters` gives a type for each name."""
        parameters = parameters | {f"n{number}": "int" for number in range(len(self._numbers))}
        declared = [
            f"{kind} {'__restrict__ ' * kind.endswith('*')}{name}"
            for name, kind in parameters.items()
        ]
        name, source = self.function(prefix, "DEVICE void", ["int block", *declared])
        kinds = tuple(parameters.values())
        return Routine(name, source, kinds, blocks, shared_bytes, tuple(self._numbers))


def literal(value: float, dtype: DType) -> str:
    """A number of exactly this type."""
    if dtype.kind != "f":
        # C has no negative literals, and the most negative number has no positive twin.
        digits = f"({value + 1}LL - 1)" if value == -(2**63) else f"{int(value)}LL"
        return f"({C_TYPES[dtype]}){digits}"
    if math.isfinite(value):
        return repr(float(value)) + "f" * (dtype == FLOAT32)
    special = "not_a_number()" if math.isnan(value) else "-" * (value < 0) + "infinity()"
    return f"({C_TYPES[dtype]}){special}"


def call(function: str, *args: object) -> str:
    return f"{function}({', '.join(map(str, args))})"


def instance(template: str, *args: object) -> str:
    """A template with its arguments."""
    shown = (str(arg).lower() if isinstance(arg, bool) else str(arg) for arg in args)
    return f"{template}<{', '.join(shown)}>"


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << (max(count, 1) - 1).bit_length()
