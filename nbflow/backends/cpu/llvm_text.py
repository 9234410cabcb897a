"""A small builder for the text of one LLVM function.

It shares repeated expressions and writes its own phi nodes, so that its output needs none of LLVM's
optimisation passes. Those would take longer than everything else in a first step.
"""

from __future__ import annotations

import itertools
import re
import struct
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from nbflow.ir.types import BOOL, FLOAT32, FLOAT64, INT64, DType


class Reg(NamedTuple):
    """A register or a literal, with `lanes` elements; a scalar has 1."""

    text: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


_NAMES = {FLOAT32: "float", FLOAT64: "double", BOOL: "i1"}
_RARE = '!{!"branch_weights", i32 1, i32 1000}'


def type_name(dtype: DType, lanes: int = 1) -> str:
    element = _NAMES.get(dtype) or f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix(value: Reg) -> str:
    """How an intrinsic's name spells the type of `value`, such as `v16f32`."""
    element = f"f{8 * value.dtype.itemsize}" if value.dtype.kind == "f" else type_name(value.dtype)
    return element if value.lanes == 1 else f"v{value.lanes}{element}"


def literal(value: float, dtype: DType = INT64) -> Reg:
    if dtype.kind == "f":
        return Reg("0x" + struct.pack(">d", value).hex(), dtype)
    return Reg(str(int(value)), dtype)


def vector(values: Sequence[float], dtype: DType) -> Reg:
    """A literal with a value for each of several lanes."""
    return Reg(f"<{', '.join(str(literal(v, dtype)) for v in values)}>", dtype, len(values))


class FunctionText:
    """Builds a function for the engine: `i1 @name(ptr %args, i64 %begin, i64 %end, ptr %stop)`."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._known: ChainMap[str, str] = ChainMap()
        self._numbers = itertools.count()
        self._block = "entry"

    def module(self, name: str) -> str:
        """The finished module. The attribute asks for full-width vectors on AVX-512."""
        head = f"define i1 @{name}(ptr %args, i64 %begin, i64 %end, ptr %stop) nounwind"
        attributes = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
        lines = [f"{head} {attributes} {{", "entry:", *self._lines, "  ret i1 false", "}"]
        return "\n".join([*lines, *self._declarations, ""])

    def do(self, instruction: str) -> None:
        """An instruction with an effect and no result."""
        self._lines.append(f"  {instruction}")

    def fresh(self, expression: str) -> str:
        """The register of an expression that must not be shared with an equal one."""
        register = f"%v{next(self._numbers)}"
        self._lines.append(f"  {register} = {expression}")
        return register

    def pure(self, expression: str) -> str:
        """The register of an expression that has the same value wherever it stands."""
        register = self._known.get(expression)
        if register is None:
            register = self._known[expression] = self.fresh(expression)
        return register

    def value(self, expression: str, dtype: DType = INT64, lanes: int = 1) -> Reg:
        return Reg(self.pure(expression), dtype, lanes)

    def call(self, returns: str, name: str, *args: Reg | str) -> str:
        """The text of a call, whose callee gets declared. A `str` argument is `type value`."""
        types = (a.type if isinstance(a, Reg) else re.sub(r" \S+$", "", a) for a in args)
        self._declarations[f"declare {returns} @{name}({', '.join(types)})"] = None
        return f"call {returns} @{name}({', '.join(map(str, args))})"

    def free_registers(self) -> None:
        """Call a function that does nothing. No vector is kept in a register across a call."""
        self._declarations["define private void @nothing() noinline nounwind { ret void }"] = None
        self.do("call void @nothing()")

    def argument(self, number: int) -> str:
        """One of the pointers in `%args`."""
        slot = self.pure(f"getelementptr ptr, ptr %args, i64 {number}")
        return self.pure(f"load ptr, ptr {slot}")

    def stack_array(self, type_: str, count: int) -> str:
        register = f"%v{next(self._numbers)}"
        self._lines.insert(0, f"  {register} = alloca {type_}, i32 {count}")
        return register

    def splat(self, x: Reg, lanes: int) -> Reg:
        """`x` in every lane, unless it has its lanes already."""
        if x.lanes == lanes:
            return x
        wide = type_name(x.dtype, lanes)
        if not x.text.startswith("%"):
            return Reg(f"<{', '.join([str(x)] * lanes)}>", x.dtype, lanes)  # LLVM 15 has no `splat`
        first = self.pure(f"insertelement {wide} poison, {x}, i32 0")
        spread = f"shufflevector {wide} {first}, {wide} poison, <{lanes} x i32> zeroinitializer"
        return self.value(spread, x.dtype, lanes)

    def loop(
        self, begin: Reg, end: Reg, carried: list[Reg], body: Callable[[Reg, list[Reg]], list[Reg]]
    ) -> list[Reg]:
        """`for i in range(begin, end): carried = body(i, carried)`, which runs at least once."""
        before, head = self._block, self._label("loop")
        self.do(f"br label %{head}")
        self._start(head)
        starts = [begin, *carried]
        phis = [x._replace(text=f"%v{next(self._numbers)}") for x in starts]
        place = len(self._lines), self._lines[-1]
        with self._scope():
            results = body(phis[0], phis[1:])
            following = self.value(f"add nuw nsw {phis[0]}, 1")
            again = self.pure(f"icmp ult {following}, {end.text}")
        at = self._lines.index(place[1], place[0] - 1) + 1
        self._lines[at:at] = [
            f"  {phi.text} = phi {phi.type} [{a.text}, %{before}], [{b.text}, %{self._block}]"
            for phi, a, b in zip(phis, starts, [following, *results], strict=True)
        ]
        after = self._label("after")
        self.do(f"br i1 {again}, label %{head}, label %{after}")
        self._start(after)
        return results

    def only_if(self, condition: Reg, body: Callable[[], list[Reg]]) -> list[Reg]:
        """`body()` if `condition` holds, and otherwise as many zeros."""
        before, inside, after = self._block, self._label("then"), self._label("after")
        self.do(f"br {condition}, label %{inside}, label %{after}")
        self._start(inside)
        with self._scope():
            results = body()
        self.do(f"br label %{after}")
        edges = f"%{self._block}], [zeroinitializer, %{before}]"
        self._start(after)
        return [x._replace(text=self.fresh(f"phi {x.type} [{x.text}, {edges}")) for x in results]

    def return_if_stopped(self) -> None:
        """Give up here if the step has been told to stop."""
        flag = self.fresh("load atomic i64, ptr %stop monotonic, align 8")
        stopped, after = self._label("stopped"), self._label("after")
        told = self.fresh(f"icmp ne i64 {flag}, 0")
        self.do(f"br i1 {told}, label %{stopped}, label %{after}, !prof {_RARE}")
        self._start(stopped)
        self.do("ret i1 false")
        self._start(after)

    @contextmanager
    def rarely(self, condition: Reg) -> Iterator[None]:
        """A block that runs only if `condition` holds."""
        inside, after = self._label("rare"), self._label("after")
        self.do(f"br {condition}, label %{inside}, label %{after}, !prof {_RARE}")
        self._start(inside)
        with self._scope():
            yield
        self.do(f"br label %{after}")
        self._start(after)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def _label(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def _start(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block
