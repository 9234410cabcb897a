"""Attention and its gradient by cuDNN, which never stores the scores. It needs 16-bit operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbflow import ops
from nbflow.backends.cuda.libraries.cudnn_graphs import CudnnFunction
from nbflow.backends.cuda.libraries.function import Hardware
from nbflow.compiler.buffers import Strided
from nbflow.compiler.libraries import Form
from nbflow.ir.graph import Node, Value
from nbflow.ir.types import FLOAT32, Type
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.neural.attention import attention_gradient_op, attention_op
from nbflow.ops.shapes.ranges import offsets

_FROM = 10**8
"""Multiply-adds for the scores. Planning takes about a second, so small cases are generated."""

_MASKED = -1e30
"""Added to the scores that are not allowed. It is finite, so a row of them gives no NaN."""

_HEADS, _STATISTICS, _BIAS = Form(narrow=True, gaps=True), Form(), Form(narrow=True)


def by_cudnn(node: Node, hardware: Hardware) -> Sequence[Value] | None:
    """The outputs of an attention or of its gradient, in bfloat16 and if it is large enough."""
    if node.op not in (attention_op, attention_gradient_op):
        return None
    inputs: Any = node.inputs
    backward = node.op is attention_gradient_op
    q, k, v, *masks = inputs[3 * backward :]
    work, causal = math.prod(q.sizes) * k.sizes[-2], node.attrs["causal"]
    suits = all(x.shape[-1] % 8 == 0 and x.shape[-1] <= 128 and x.shape[-2] > 1 for x in (q, v))
    if not (hardware.form(q.dtype).narrow and suits and work >= _FROM):
        return None
    biases = [_by_heads(_bias(mask, q, k)) for mask in masks]
    forms = (_HEADS,) * 3, (_HEADS, _STATISTICS), (_BIAS,) * len(masks)
    function = (
        AttentionGradient((*forms[0], _HEADS, *forms[1], *forms[2]), forms[0], 10 * work, causal)
        if backward
        else Attention((*forms[0], *forms[2]), forms[1], 4 * work, causal)
    )
    if not function.is_offered(hardware):
        return None

    def kept(x: Tensor) -> Tensor:
        """With zeros for the queries that may see nothing."""
        for mask in masks:
            allowed = mask & (offsets(q.shape[-2], k.shape[-2]) <= 0) if causal else mask
            x = ops.where(
                ops.any(
                    ops.broadcast_to(allowed, (*allowed.shape[:-1], k.shape[-2])), -1, keepdims=True
                ),
                x,
                0,
            )
        return x

    heads = [_by_heads(x) for x in (q, k, v)]
    if backward:
        g, y, lse = inputs[:3]
        rest = _by_heads(kept(g)), _by_heads(y), _by_heads(lse[..., None])
        shares = function.of(*heads, *rest, *biases, results=list(map(_by_time, heads)))
        return [
            ops.swapaxes(s, 1, 2).reshape(x.shape) for s, x in zip(shares, (q, k, v), strict=True)
        ]
    rows = heads[0].shape[:-1]
    results = [_by_time(_by_heads(node.outputs[0])), Type((*rows, 1), FLOAT32)]
    y, lse = function.of(*heads, *biases, results=results)
    return kept(ops.swapaxes(y, 1, 2).reshape(node.outputs[0].shape)), lse.reshape(q.shape[:-1])


def _by_heads(x: Any) -> Tensor:
    """(..., time, depth) as (batch, heads, time, depth)."""
    shape = (1, 1, *x.sizes)
    return ops.reshape(x, (math.prod(shape[:-3]), *shape[-3:]))


def _by_time(x: Tensor) -> Type:
    """Results are stored as (batch, time, heads, depth), so that joining the heads is free."""
    batch, heads, time, depth = x.shape
    return Type((batch, time, heads, depth), x.dtype)


def _bias(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """The mask as numbers to add. Its batch is that of the queries, or 1, and so are its heads."""
    shape = (1,) * (q.ndim - mask.ndim) + mask.sizes
    batch = q.sizes[:-3] if math.prod(shape[:-3]) > 1 else shape[:-3]
    whole = ops.broadcast_to(mask, (*batch, *shape[-3:-2], q.shape[-2], k.shape[-2]))
    return ops.where(whole, 0, ops.constant(_MASKED, FLOAT32))


@dataclass(frozen=True)
class Attention(CudnnFunction):
    """`(q, k, v, bias?)` to the result and each query's log-sum-exp."""

    name = "attention"

    causal: bool

    def described(self, operand: Strided, result: bool) -> tuple[Sequence[int], Sequence[int]]:
        order = (0, 2, 1, 3) if result and operand.shape[-1] > 1 else range(4)
        return [operand.shape[n] for n in order], [operand.strides[n] for n in order]

    def node(self, graph: Any, *inputs: Any) -> Sequence[Any]:
        q, k, v, *bias = inputs
        return graph.sdpa(q=q, k=k, v=v, generate_stats=True, **self._options(q, bias))

    def _options(self, q: Any, bias: Sequence[Any]) -> dict[str, Any]:
        options = {"attn_scale": q.get_dim()[-1] ** -0.5, "use_causal_mask": self.causal}
        return options | ({"bias": bias[0]} if bias else {})


@dataclass(frozen=True)
class AttentionGradient(Attention):
    """`(q, k, v, g, result, log-sum-exp, bias?)` to the gradients of the first three."""

    name = "attention_gradient"

    def node(self, graph: Any, *inputs: Any) -> Sequence[Any]:
        q, k, v, g, y, lse, *bias = inputs
        options = self._options(q, bias) | {"use_deterministic_algorithm": True}
        return graph.sdpa_backward(q=q, k=k, v=v, o=y, dO=g, stats=lse, **options)
