"""`TensorOp`: an `Op` that is called on tensors to build a node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from nbflow.ir import habits, origin
from nbflow.ir.graph import Node, Op, Value
from nbflow.ir.types import Type
from nbflow.ops.core.tensor import Tensor


@dataclass(eq=False, repr=False)
class TensorOp(Op):
    """An op whose outputs are tensors. Attributes are hashable, so that equal nodes can merge."""

    value_class: type[Value] = Tensor

    def __call__(self, *inputs: Any, **attrs: Any) -> Tensor:
        """Build a node and return its only output."""
        return cast(Tensor, Node(self, inputs, attrs).outputs[0])

    def outputs(self, *inputs: Value, **attrs: Any) -> tuple[Tensor, ...]:
        """Build a node and return all its outputs."""
        return cast(tuple[Tensor, ...], Node(self, inputs, attrs).outputs)


class UserOp(TensorOp):
    """An op whose gradient a user wrote, with `custom_gradient` or `numpy_op`."""


@dataclass(eq=False, repr=False)
class LiftedOp(TensorOp):
    """The op `inner`, applied to each entry of the first axis. `vmap` makes these."""

    inner: Op = field(kw_only=True)


def unlifted(op: Op) -> Op:
    """What `op` does to one row, behind any number of `vmap`s."""
    return unlifted(op.inner) if isinstance(op, LiftedOp) else op


def one_call(function: Callable[..., Any], module: str = "nbflow.ops") -> Callable[..., Any]:
    """`function`, with one origin for all the nodes of a call, so that a picture has one box."""

    function = habits.with_advice(function)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        with origin.inheriting(origin.of_call(function.__name__)):
            return function(*args, **options)

    call.__module__ = module  # where pickle finds it
    return call


def like_first(x: Value, *others: Value, **attrs: Any) -> Type:
    """The `infer` rule of an op whose result has the type of its first operand."""
    return x.type
