"""Scalar expressions: the primitives in which an op says how one element is computed.

An op's `scalar` rule is ordinary Python arithmetic on `Scalar`s. Running it records an expression,
which the back ends print as LLVM IR or CUDA C. They know these primitives and nothing else:

    const  index                      a literal; the value of an `Index`, as int64
    add  sub  mul  div  rem  neg      integer `div` and `rem` truncate, and need a safe divisor
    fma                               the only place where a product and a sum round once
    min  max                          NaN wins
    lt  le  eq                        false for NaN
    and  or  xor  shl  shr  select  cast  bitcast
    abs  sqrt  floor  round           `round` takes a half to the even neighbour
    exp  expm1  log  log1p  tanh  erf  sin  cos  pow  atan2

The compiler adds `load`, `store`, `reduce` and `require`; see `nbflow.compiler.kernels.kernel`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np

from nbflow.ir.index import Index, Position
from nbflow.ir.types import BOOL, INT64, DType

Number: TypeAlias = "Scalar | float"


def _operator(op: str, *, swap: bool = False, gives: DType | None = None) -> Any:
    def method(self: Scalar, other: Number) -> Scalar:
        return apply(op, *((other, self) if swap else (self, other)), gives=gives)

    return method


class Scalar:
    """One primitive applied to others. Compared by identity; use `equal` for the primitive."""

    __slots__ = ("args", "dtype", "op", "payload")

    def __init__(
        self, op: str, dtype: DType, args: tuple[Scalar, ...] = (), payload: Any = None
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.payload = payload

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", swap=True)
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", swap=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")
    __lt__ = _operator("lt", gives=BOOL)
    __le__ = _operator("le", gives=BOOL)
    __gt__ = _operator("lt", swap=True, gives=BOOL)
    __ge__ = _operator("le", swap=True, gives=BOOL)

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __invert__(self) -> Scalar:
        return apply("xor", self, True if self.dtype == BOOL else -1)

    def __abs__(self) -> Scalar:
        return apply("abs", self) if self.dtype.kind == "f" else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("A scalar rule cannot branch in Python. Use scalar.select.")

    def astype(self, dtype: DType) -> Scalar:
        """The same number in another type."""
        if dtype == self.dtype:
            return self
        return ~equal(self, 0) if dtype == BOOL else Scalar("cast", dtype, (self,))

    def view(self, dtype: DType) -> Scalar:
        """The same bits as another type of the same width."""
        return Scalar("bitcast", dtype, (self,))


class Operand(Protocol):
    """An input of an `INDEXED` op, as its scalar rule sees it."""

    shape: tuple[int, ...]
    dtype: DType

    def at(self, position: Position, where: Scalar | None = None) -> Scalar:
        """The element at `position`. It is not read, and is arbitrary, unless `where` holds."""

    def pick(self, leading: list[Scalar], rest: Position) -> Scalar:
        """The element whose leading indices are data. They are clamped to the shape."""


def const(value: float, dtype: DType) -> Scalar:
    """A literal, rounded to `dtype`."""
    with np.errstate(over="ignore"):
        return Scalar("const", dtype, (), np.array(value).astype(dtype).item())


def index(position: Index) -> Scalar:
    """The value of an index."""
    if not position.terms:
        return const(position.offset, INT64)
    return Scalar("index", INT64, (), position)


def apply(op: str, *args: Number, gives: DType | None = None) -> Scalar:
    """A primitive on operands of one type. Python numbers take that type."""
    typed = _same_type(args)
    return Scalar(op, typed[0].dtype if gives is None else gives, typed)


def select(condition: Scalar, if_true: Number, if_false: Number) -> Scalar:
    """One of two values. At least one of them has to be a `Scalar`."""
    typed = _same_type((if_true, if_false))
    return Scalar("select", typed[0].dtype, (condition, *typed))


def equal(a: Number, b: Number) -> Scalar:
    return apply("eq", a, b, gives=BOOL)


def isnan(x: Scalar) -> Scalar:
    return ~equal(x, x)


def _same_type(args: tuple[Number, ...]) -> tuple[Scalar, ...]:
    (dtype,) = {arg.dtype for arg in args if isinstance(arg, Scalar)}
    return tuple(arg if isinstance(arg, Scalar) else const(arg, dtype) for arg in args)


def _function(op: str) -> Callable[..., Scalar]:
    return lambda *args: apply(op, *args)


minimum = _function("min")
maximum = _function("max")
rem = _function("rem")
fma = _function("fma")
sqrt = _function("sqrt")
floor = _function("floor")
rint = _function("round")
exp = _function("exp")
expm1 = _function("expm1")
log = _function("log")
log1p = _function("log1p")
tanh = _function("tanh")
erf = _function("erf")
sin = _function("sin")
cos = _function("cos")
power = _function("pow")
atan2 = _function("atan2")
