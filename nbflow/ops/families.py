"""Helpers that fill in an op's record from the few rules that are its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from nbflow.ir import habits, origin
from nbflow.ir.graph import Kind, Rule, Value
from nbflow.ir.messages import counted
from nbflow.ir.types import DType, Type
from nbflow.ops.core.promotion import Domain, broadcast_together, common_shape, promote
from nbflow.ops.core.record import TensorOp, like_first
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor


@dataclass(eq=False, repr=False)
class Elementwise(TensorOp):
    """An op that promotes and broadcasts whatever it is called with."""

    takes: Domain = "float"
    doc: str = ""
    exported: bool = False

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        """Made when it is asked for, because a reference may have to import SciPy."""
        lacks_example = self.exported and ">>>" not in self.doc
        return f"{self.doc}\n\n{_example(self)}" if lacks_example else self.doc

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


_SAMPLES: dict[Domain, list[list[Any]]] = {
    "any": [[1, 2, 3], [3, 2, 1]],
    "number": [[-3, 0, 7], [2, 5, -4]],
    "float": [[0.25, 0.75], [2.0, -0.5]],
    "bits": [[12, 5], [10, 3]],
    "bool": [[True, True, False], [True, False, False]],
}


def _example(op: Elementwise) -> str:
    """A doctest for an op of `nf`, with the result that its reference gives."""
    assert op.reference and op.scalar
    operands = _SAMPLES[op.takes][: op.scalar.__code__.co_argcount]
    result = op.reference(*map(np.array, operands))
    call = f"nf.run(nf.{op.name}({', '.join(map(str, operands))}))"
    if result.dtype.kind == "f":
        call, result = f"{call}.astype(float).round(3)", result.round(3)
    return f">>> {call}.tolist()\n{result.tolist()}"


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

    return Elementwise(
        name,
        Kind.ELEMENTWISE,
        infer,
        reference,
        vjp,
        scalar,
        simplify=simplify,
        takes=takes,
        doc=doc,
    )


class _Rounding(Elementwise):
    # Integers are whole already, and the default float would lose their digits.
    __doc__ = vars(Elementwise)["__doc__"]

    def __call__(self, *inputs: Any, **attrs: Any) -> Tensor:
        if len(inputs) == 1 and not attrs and (x := as_tensor(inputs[0])).dtype.kind in "iu":
            return x
        return super().__call__(*inputs, **attrs)


def rounding(name: str, doc: str, reference: Rule, scalar: Rule) -> Elementwise:
    """An op that takes floats to whole floats, and leaves integers as they are."""
    return _Rounding(
        name, Kind.ELEMENTWISE, like_first, reference, None, scalar, takes="float", doc=doc
    )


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
