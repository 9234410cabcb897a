"""An attention's operands as fused kernels take them: (batch, heads, time, depth)."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from nbflow import ops
from nbflow.ir.graph import Node, Value
from nbflow.ir.types import Type
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.neural.attention import attention_gradient_op, attention_op

_FROM = 10**8
"""Multiply-adds for the scores. A fused kernel is slow to build, so small cases are generated."""


class Operands(NamedTuple):
    """Those of an attention, or (unless `forward`) of the one that a gradient belongs to."""

    forward: bool
    causal: bool
    q: Tensor
    k: Tensor
    v: Tensor
    masks: list[Tensor]

    @staticmethod
    def of(node: Node) -> Operands | None:
        """`None` for another op, or for sizes that do not suit tensor cores."""
        if node.op not in (attention_op, attention_gradient_op):
            return None
        inputs: Any = node.inputs
        q, k, v, *masks = inputs if node.op is attention_op else inputs[3:]
        found = Operands(node.op is attention_op, node.attrs["causal"], q, k, v, masks)
        suits = all(x.shape[-1] % 8 == 0 and x.shape[-1] <= 128 and x.shape[-2] > 1 for x in (q, v))
        return found if suits and found.work >= _FROM else None

    @property
    def work(self) -> int:
        return math.prod(self.q.sizes) * self.k.sizes[-2]

    def mask_by_heads(self) -> Tensor:
        """Each of its four dims is that of the scores, or 1."""
        (mask,) = self.masks
        shape = (1,) * (self.q.ndim - mask.ndim) + mask.sizes
        batch = self.q.sizes[:-3] if math.prod(shape[:-3]) > 1 else shape[:-3]
        return by_heads(ops.broadcast_to(mask, (*batch, *shape[-3:])))


def by_heads(x: Any) -> Tensor:
    """(..., time, depth) as (batch, heads, time, depth)."""
    shape = (1, 1, *x.sizes)
    return ops.reshape(x, (math.prod(shape[:-3]), *shape[-3:]))


def by_time(x: Tensor) -> Type:
    """Results are stored as (batch, time, heads, depth), so that joining the heads is free."""
    batch, heads, time, depth = x.shape
    return Type((batch, time, heads, depth), x.dtype)


def from_time(result: Tensor, like: Value) -> Tensor:
    """A result that is stored `by_time`, in the shape of `like`."""
    return ops.swapaxes(result, 1, 2).reshape(like.shape)
