"""Helpers that fill in an op's record from the few rules that are its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbflow.ir import habits, origin
from nbflow.ir.graph import Kind, Rule, Value
from nbflow.ir.messages import counted
from nbflow.ir.types import DType, Type
from nbflow.ops.core.promotion import Domain, broadcast_together, common_shape, promote
from nbflow.ops.core.record import TensorOp, like_first
from nbflow.ops.core.tensor import Tensor


@dataclass(eq=False, repr=False)
class Elementwise(TensorOp):
    """An op that promotes and broadcasts whatever it is called with."""

    takes: Domain = "float"

    def __call__(self, *inputs: Any, **attrs: Any) -> Tensor:
        assert self.scalar
        code = self.scalar.__code__
        if unknown := attrs.keys() - code.co_varnames[: code.co_argcount]:
            raise habits.misfit(f"{self.name} has no argument {min(unknown)}")
        if len(inputs) != (arity := code.co_argcount - len(attrs)):
            raise habits.misfit(
                f"{self.name} takes {counted(arity, 'operand')}, but {len(inputs)} were given",
                f"To pass the function itself, as to a Sequential, write nf.{self.name}."
                * (not inputs),
            )
        with origin.inheriting(origin.of_call(self.name)):
            operands = broadcast_together(self.name, promote(self.name, inputs, self.takes))
            return super().__call__(*operands, **attrs)


def elementwise(
    name: str,
    doc: str = "",
    *,
    reference: Rule,
    scalar: Rule,
    vjp: Rule | None = None,
    simplify: Rule | None = None,
    takes: Domain = "float",
    gives: DType | None = None,
) -> Elementwise:
    """An op that works element by element. Without a `vjp`, its gradient is zero."""

    def infer(*xs: Value, **attrs: Any) -> Type:
        return Type(common_shape(name, xs), xs[0].dtype if gives is None else gives)

    op = Elementwise(
        name, Kind.ELEMENTWISE, infer, reference, vjp, scalar, simplify=simplify, takes=takes
    )
    op.__doc__ = doc
    return op


def composite(
    name: str,
    *,
    reference: Rule,
    expand: Rule,
    vjp: Rule | None,
    infer: Rule = like_first,
    batch: Rule | None = None,
) -> TensorOp:
    """An op that is one node in a picture and has its own gradient, but compiles as other ops."""
    return TensorOp(name, Kind.COMPOSITE, infer, reference, vjp, expand=expand, batch=batch)


def on_host(
    name: str,
    *,
    infer: Rule,
    reference: Rule,
    vjp: Rule | None,
    batch: Rule,
    expand: Rule | None = None,
) -> TensorOp:
    """An op that runs its `reference` in Python, unless `expand` or an exporter has a better way.

    `expand` may return `None`.
    """
    host = TensorOp(name, Kind.HOST, infer, reference, vjp, batch=batch)

    def compiled(*xs: Value, **attrs: Any) -> Any:
        simpler = expand(*xs, **attrs) if expand else None
        return host(*xs, **attrs) if simpler is None else simpler

    return composite(name, infer=infer, reference=reference, expand=compiled, vjp=vjp, batch=batch)


def check(name: str, *, reference: Rule, scalar: Rule, fault: Rule) -> TensorOp:
    """An op that passes its operand on, and fails the step unless a condition holds everywhere."""
    return TensorOp(
        name, Kind.CHECK, like_first, reference, lambda g, y, x, **attrs: g, scalar, fault=fault
    )
