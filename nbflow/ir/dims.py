"""Sizes that are known only when a graph is fed.

A dim is an int or a `Size`: a polynomial over named symbols, in which floor division, `min` and
`max` are opaque factors. Polynomials are kept in one normal form, so equal sizes compare equal.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from nbflow.ir.errors import DTypeError, ShapeError


class _Call(NamedTuple):
    name: str
    left: Dim
    right: Dim

    def __str__(self) -> str:
        if self.name == "//":
            return f"(({self.left}) // {self.right})"
        return f"{self.name}({self.left}, {self.right})"


_Monomial: TypeAlias = tuple[str | _Call, ...]
UNNAMED = "?"
"""Starts the symbol of a dim that was given as `None`."""

_unnamed_count = itertools.count()


class Size:
    """A dynamic dim, such as `batch` or `2*time + 1`. A lone symbol equals its name."""

    def __init__(self, terms: dict[_Monomial, int]) -> None:
        self.terms = terms

    @functools.cached_property
    def symbol(self) -> str | None:
        """The name, if this is nothing but a symbol."""
        match list(self.terms.items()):
            case [((str(name),), 1)]:
                return name
        return None

    @property
    def is_polynomial(self) -> bool:
        """Whether it has no division, `min` or `max`."""
        return all(isinstance(factor, str) for factors in self.terms for factor in factors)

    @property
    def only_grows(self) -> bool:
        """Whether it is sure never to be negative, nor to shrink when a symbol grows."""
        return self.is_polynomial and min(self.terms.values()) > 0

    def __call__(self, *axis: Any) -> NoReturn:
        raise DTypeError("x.size is the number of elements. For one axis, write x.shape[0].")

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return self._needs_a_tensor(other) if isinstance(other, float) else NotImplemented
        return _collect([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return self._needs_a_tensor(other) if isinstance(other, float) else NotImplemented
        pairs = itertools.product(self.terms.items(), _terms(other).items())
        return _collect((a + b, m * n) for (a, m), (b, n) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | float | Size) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other) if isinstance(other, int | Size) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def _needs_a_tensor(self, other: Any) -> Any:
        if not isinstance(other, numbers.Number | Size):
            return NotImplemented
        raise DTypeError(
            f"The size {self} is known only when the graph is fed. To compare it, or for "
            "arithmetic beyond whole numbers, make it a tensor: nf.constant(x.shape[0])."
        )

    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _needs_a_tensor
    __lt__ = __le__ = __gt__ = __ge__ = _needs_a_tensor

    def __index__(self) -> int:
        raise ShapeError(
            f"The size {self} is known only when the graph is fed, so Python cannot use it as a "
            "number. Use it in a shape or in arithmetic with a tensor, or loop with nf.scan."
        )

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size):
            return self.terms == other.terms
        name = self.symbol
        return name is not None and other == (None if name.startswith(UNNAMED) else name)

    def __hash__(self) -> int:
        return hash(self.symbol or frozenset(self.terms.items()))

    def __repr__(self) -> str:
        parts = []
        for factors, count in sorted(self.terms.items(), key=lambda term: -len(term[0])):
            names = ["None" if str(f).startswith(UNNAMED) else str(f) for f in factors]
            parts.append("*".join(names if count == 1 and names else [str(count), *names]))
        return " + ".join(parts).replace("+ -", "- ")


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def as_dim(dim: Any) -> Dim:
    """An int stays one, a name becomes a symbol, and `None` becomes a symbol of its own."""
    if isinstance(dim, Size):
        return dim
    if dim is None:
        dim = f"{UNNAMED}{next(_unnamed_count)}"
    if isinstance(dim, str):
        return Size({(dim,): 1})
    try:
        return operator.index(dim)
    except TypeError:
        raise ShapeError(f"A dim is an int, a name or None, but {dim!r} was given.") from None


def as_shape(shape: Any) -> Shape:
    """A shape from a sequence of dims, or from one dim."""
    dims = shape if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]
    return tuple(map(as_dim, dims))


def show(shape: Iterable[Dim]) -> str:
    """A shape as users write it: `(batch, 64)`."""
    return str(tuple(shape))


def count(shape: Iterable[Dim]) -> Dim:
    """The number of elements in a shape."""
    dims: Iterable[Any] = shape
    return math.prod(dims)


def smaller(a: Dim, b: Dim) -> Dim:
    """The minimum of two dims."""
    gap = a - b
    return (a if gap <= 0 else b) if isinstance(gap, int) else _opaque("min", a, b)


def larger(a: Dim, b: Dim) -> Dim:
    """The maximum of two dims."""
    gap = a - b
    return (a if gap >= 0 else b) if isinstance(gap, int) else _opaque("max", a, b)


def agree(a: Dim, b: Dim) -> Dim | None:
    """The dim that two dims share, or `None` if they differ for certain.

    A symbol is taken to equal whatever it meets. The same test runs again once sizes are fed.
    """
    gap = a - b
    if isinstance(gap, int) and gap:
        return None
    return b if isinstance(b, int) else a


def agree_shapes(a: Shape, b: Shape) -> Shape | None:
    """The shape that two shapes share, or `None` if they differ for certain."""
    if a == b:
        return a
    shared = tuple(dim for dim in map(agree, a, b) if dim is not None)
    return shared if len(shared) == len(a) == len(b) else None


def symbols(dim: Dim) -> set[str]:
    """The names that a dim depends on."""
    found: set[str] = set()
    for factor in itertools.chain.from_iterable(_terms(dim)):
        found |= {factor} if isinstance(factor, str) else symbols(factor[1]) | symbols(factor[2])
    return found


def substitute(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """`dim` with the symbols in `sizes` replaced."""
    if isinstance(dim, int):
        return dim
    if dim.symbol:
        return sizes.get(dim.symbol, dim)

    def value(factor: str | _Call) -> Dim:
        if isinstance(factor, str):
            return sizes[factor] if factor in sizes else as_dim(factor)
        return _CALLS[factor.name](substitute(factor.left, sizes), substitute(factor.right, sizes))

    total: Dim = 0
    for factors, times in dim.terms.items():
        total = total + times * count(map(value, factors))
    return total


def batch_axes(shapes: Sequence[Shape]) -> list[int]:
    """The axis of examples in each array of a batch: "batch" if all have it, or else the first."""
    batch = as_dim("batch")
    named = all(batch in shape for shape in shapes)
    return [shape.index(batch) if named else 0 for shape in shapes]


def _terms(dim: Dim) -> dict[_Monomial, int]:
    return dim.terms if isinstance(dim, Size) else {(): dim}


def _collect(terms: Iterable[tuple[_Monomial, int]]) -> Dim:
    total: Counter[_Monomial] = Counter()
    for factors, times in terms:
        total[tuple(sorted(factors, key=str))] += times
    kept = {factors: times for factors, times in total.items() if times}
    return Size(kept) if any(kept) else kept.get((), 0)


def _opaque(name: str, a: Dim, b: Dim) -> Size:
    return Size({(_Call(name, a, b),): 1})


def _divide(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b else 0  # only the free dim of an empty reshape divides by zero
    if a == b:
        return 1
    if len(_terms(b)) > 1 or b == 0:
        return _opaque("//", a, b)
    ((divisor, scale),) = _terms(b).items()
    exact, rest = [], []
    for factors, times in _terms(a).items():
        if times % scale == 0 and Counter(divisor) <= Counter(factors):
            exact.append((tuple((Counter(factors) - Counter(divisor)).elements()), times // scale))
        else:
            rest.append((factors, times))
    left = _collect(rest)
    if isinstance(left, int) and (isinstance(b, int) or left == 0):
        return _collect(exact) + left // scale
    return _collect(exact) + _opaque("//", left, b)


_CALLS: dict[str, Callable[[Dim, Dim], Dim]] = {"//": _divide, "min": smaller, "max": larger}
