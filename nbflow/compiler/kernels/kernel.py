"""Kernels: loops over scalar expressions. This is what the back ends print.

    for every position on the outer axes, in any order or in parallel:
        values of this row; `reduce` combines a value over all positions on the inner axes
        `store`s, for the row or for each of its inner positions

An element-wise kernel has no inner axes. A matrix product has the outer axes i and j, and the inner
axis k. A softmax runs its inner loop three times: for the maximum, the sum and the store.

Beside the primitives of `nbflow.ir.scalar`, a kernel has:

    load(guard?, offset?)      an `Access`; reads nothing where the bool `guard` is false, and adds
                               the int64 `offset`, which is data, to the index
    store(value, offset?)      an `Access`
    reduce(x)                  with the payload "add", "mul", "max" or "min"
    reduce(a, b, needed...)    with the payload "dot": the sum of a * b, which may use `fma`. Where
                               a test `index < size` is false, a term is padding and may be left out
    narrow(x)                  x rounded to bfloat16, and still a float32
    require(ok, x, token)      is x. Where `ok` is false and the status buffer of its `Access` still
                               holds 0, it puts there the int64 token, and then x as a float64
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nbflow.compiler.buffers import BFLOAT16, Buffer
from nbflow.ir.index import Axis, Index, count
from nbflow.ir.scalar import Scalar, const
from nbflow.ir.types import BOOL, INT64, DType


class Access(NamedTuple):
    """An element of a buffer, counted from its start."""

    buffer: Buffer
    address: Index


class Phase(NamedTuple):
    """Code that runs once for a row, and then one inner loop, which ends with its `reduce`s."""

    once: list[Scalar]
    loop: list[Scalar]


def load(buffer: Buffer, address: Index, *args: Scalar) -> Scalar:
    return Scalar("load", buffer.element_type, args, Access(buffer, address))


def store(buffer: Buffer, address: Index, value: Scalar, *offset: Scalar) -> Scalar:
    return Scalar("store", buffer.element_type, (value, *offset), Access(buffer, address))


def as_stored(value: Scalar, buffer: Buffer) -> Scalar:
    """What a load gives after `value` has been stored in `buffer`."""
    return Scalar("narrow", value.dtype, (value,)) if buffer.dtype == BFLOAT16 else value


def guard_of(access: Scalar) -> Scalar | None:
    """The condition under which a load reads."""
    return next((a for a in access.args if a.dtype == BOOL and access.op == "load"), None)


def offset_of(access: Scalar) -> Scalar | None:
    """The part of a load's or a store's address that is data."""
    return next((a for a in access.args[access.op == "store" :] if a.dtype == INT64), None)


def index_of(code: Scalar) -> Index | None:
    """The index that an instruction carries, if it has one."""
    if code.op == "index":
        return code.payload
    return code.payload.address if isinstance(code.payload, Access) else None


def neutral(reduction: Scalar) -> Scalar:
    """The value with which a `reduce` starts."""
    dtype: DType = reduction.dtype
    if reduction.payload not in ("max", "min"):
        return const(int(reduction.payload == "mul"), dtype)
    low: float
    high: float
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        low, high = (0, 1) if dtype == BOOL else (-math.inf, math.inf)
    return const(low if reduction.payload == "max" else high, dtype)


def in_order(
    roots: Iterable[Scalar], args: Callable[[Scalar], Iterable[Scalar]] = lambda code: code.args
) -> list[Scalar]:
    """Everything under `roots`, each after its arguments."""
    order: list[Scalar] = []
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        code, ready = stack.pop()
        if ready:
            order.append(code)
        elif code not in seen:
            seen.add(code)
            stack.append((code, True))
            stack += [(arg, False) for arg in list(args(code))[::-1] if arg not in seen]
    return order


def _payload_key(code: Scalar) -> Hashable:
    return repr(code.payload) if code.op == "const" else code.payload  # -0.0 == 0.0


@dataclass(eq=False)
class Kernel:
    """Axes go from the slowest to the fastest. Only a commit's kernels write what they read."""

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    code: tuple[Scalar, ...]
    """Every instruction once, after its arguments."""

    @staticmethod
    def of(outer: Sequence[Axis], inner: Sequence[Axis], stores: Iterable[Scalar]) -> Kernel:
        """The kernel that performs `stores`, with repeated expressions merged."""
        unique: dict[Hashable, Scalar] = {}
        new: dict[Scalar, Scalar] = {}
        for code in in_order(stores):
            args = tuple([new[arg] for arg in code.args])
            key = code.op, code.dtype, args, _payload_key(code)
            if key not in unique:
                unique[key] = Scalar(code.op, code.dtype, args, code.payload)
            new[code] = unique[key]
        return Kernel(tuple(outer), tuple(inner), tuple(unique.values()))

    @cached_property
    def stores(self) -> list[Scalar]:
        return [code for code in self.code if code.op == "store"]

    @cached_property
    def loads(self) -> list[Scalar]:
        return [code for code in self.code if code.op == "load"]

    @cached_property
    def reductions(self) -> list[Scalar]:
        return [code for code in self.code if code.op == "reduce"]

    @cached_property
    def product(self) -> Scalar | None:
        """The "dot" reduction. A kernel that has one has no other, and no store in its loop."""
        return next((code for code in self.reductions if code.payload == "dot"), None)

    @property
    def factors(self) -> tuple[Scalar, ...]:
        """Those of the product, if there is one."""
        return () if self.product is None else self.product.args[:2]

    @property
    def padding(self) -> tuple[Scalar, ...]:
        """The product's tests `index < size`, which are false in its padding."""
        return () if self.product is None else self.product.args[2:]

    @cached_property
    def in_place(self) -> bool:
        """Whether it writes a buffer that it reads. It must then visit each position only once."""
        read = {code.payload.buffer for code in self.loads}
        return any(code.payload.buffer in read for code in self.stores)

    @property
    def rows(self) -> int:
        return count(self.outer)

    @property
    def width(self) -> int:
        return count(self.inner)

    @cached_property
    def buffers(self) -> list[Buffer]:
        """The kernel's parameters, in order."""
        accesses = (code.payload for code in self.code if isinstance(code.payload, Access))
        return list(dict.fromkeys(access.buffer for access in accesses))

    @cached_property
    def key(self) -> Hashable:
        """Equal for kernels that differ only in their buffers, such as those of two like layers."""
        parameter = {buffer: number for number, buffer in enumerate(self.buffers)}
        place = {code: number for number, code in enumerate(self.code)}
        rows = []
        for code in self.code:
            payload = _payload_key(code)
            if isinstance(payload, Access):
                payload = parameter[payload.buffer], payload.buffer.dtype.char, payload.address
            rows.append((code.op, code.dtype.char, payload, *[place[arg] for arg in code.args]))
        return self.outer, self.inner, tuple(rows)

    @cached_property
    def varies(self) -> dict[Scalar, frozenset[Axis]]:
        """The axes along which each instruction's value changes."""
        found: dict[Scalar, frozenset[Axis]] = {}
        for code in self.code:
            index = index_of(code)
            axes = frozenset(index.axes() if index else ()).union(*[found[a] for a in code.args])
            found[code] = axes.difference(self.inner) if code.op == "reduce" else axes
        return found

    @cached_property
    def phases(self) -> list[Phase]:
        """The code as it runs for one row. A loop computes again whatever it needs."""
        depth: dict[Scalar, int] = {}
        for code in self.code:
            depth[code] = max((depth[a] for a in code.args), default=0) + (code.op == "reduce")
        looped = {code for code in self.code if not self.varies[code].isdisjoint(self.inner)}
        done: set[Scalar] = set()

        def missing(goals: list[Scalar]) -> list[Scalar]:
            return in_order(goals, lambda code: [a for a in code.args if a not in done])

        phases = []
        for level in range(max(depth.values()) + 1):
            reductions = [code for code in self.reductions if depth[code] == level + 1]
            stores = [code for code in self.stores if code in looped and depth[code] == level]
            needed = [code for code in missing(stores + reductions) if code.op != "reduce"]
            once = [code for code in needed if code not in looped]
            if needed or reductions:
                phases.append(Phase(once, [code for code in needed if code in looped] + reductions))
            done.update(once, reductions)
        return [*phases, Phase(missing([code for code in self.stores if code not in looped]), [])]

    @cached_property
    def work(self) -> int:
        """Roughly, how many scalar operations the kernel performs."""
        return self.rows * sum(len(p.once) + self.width * len(p.loop) for p in self.phases)

    def rewritten(self, rule: Callable[[Scalar], Scalar]) -> dict[Scalar, Scalar]:
        """What each instruction becomes when `rule` is applied to all, arguments first."""
        new: dict[Scalar, Scalar] = {}
        for code in self.code:
            args = tuple([new[arg] for arg in code.args])
            new[code] = rule(Scalar(code.op, code.dtype, args, code.payload))
        return new

    def replacing(self, replacements: Mapping[Scalar, Scalar]) -> dict[Scalar, Scalar]:
        """What each instruction becomes when some are replaced."""
        new = dict(replacements)
        for code in self.code:
            if code not in new:
                args = tuple([new[arg] for arg in code.args])
                new[code] = Scalar(code.op, code.dtype, args, code.payload)
        return new

    def reindexed(self, positions: Mapping[Axis, Index]) -> dict[Scalar, Scalar]:
        """What each instruction becomes when axes are replaced by other indices."""
        return self.with_indices(lambda index: index.substitute(positions))

    def with_indices(self, change: Callable[[Index], Index]) -> dict[Scalar, Scalar]:
        """What each instruction becomes when `change` is applied to every index."""

        def move(code: Scalar) -> Scalar:
            if code.op == "index":
                code.payload = change(code.payload)
            elif isinstance(code.payload, Access):
                code.payload = Access(code.payload.buffer, change(code.payload.address))
            return code

        return self.rewritten(move)
