"""Attention and its gradient by cuDNN, which never stores the scores. It needs 16-bit operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbflow import ops
from nbflow.backends.cuda.libraries.cudnn_graphs import CudnnFunction
from nbflow.backends.cuda.libraries.function import Hardware
from nbflow.backends.cuda.libraries.heads import Operands, by_heads, by_time, from_time
from nbflow.compiler.buffers import Strided
from nbflow.compiler.libraries import Form
from nbflow.ir.graph import Node, Value
from nbflow.ir.types import FLOAT32, Type
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.ranges import offsets

_MASKED = -1e30
"""Added to the scores that are not allowed. It is finite, so a row of them gives no NaN."""

_HEADS, _STATISTICS, _BIAS = Form(narrow=True, gaps=True), Form(), Form(narrow=True)


def by_cudnn(node: Node, hardware: Hardware) -> Sequence[Value] | None:
    """The outputs of an attention or of its gradient, in bfloat16 and if it is large enough."""
    found = Operands.of(node)
    if found is None or not hardware.form(found.q.dtype).narrow:
        return None
    forward, causal, q, k, v, masks = found
    biases = [_bias(found)] if masks else []
    forms, work = ((_HEADS,) * 3, (_HEADS, _STATISTICS), (_BIAS,) * len(masks)), found.work
    function = (
        Attention((*forms[0], *forms[2]), forms[1], 4 * work, causal)
        if forward
        else AttentionGradient(
            (*forms[0], _HEADS, *forms[1], *forms[2]), forms[0], 10 * work, causal
        )
    )
    if not function.is_offered(hardware):
        return None

    def kept(x: Tensor) -> Tensor:
        """With zeros for the queries that may see nothing."""
        for mask in masks:
            allowed = mask & (offsets(q.shape[-2], k.shape[-2]) <= 0) if causal else mask
            allowed = ops.broadcast_to(allowed, (*allowed.shape[:-1], k.shape[-2]))
            x = ops.where(ops.any(allowed, -1, keepdims=True), x, 0)
        return x

    heads = [by_heads(x) for x in (q, k, v)]
    if forward:
        results = [by_time(by_heads(node.outputs[0])), Type((*heads[0].shape[:-1], 1), FLOAT32)]
        y, lse = function.of(*heads, *biases, results=results)
        return kept(from_time(y, node.outputs[0])), lse.reshape(q.shape[:-1])
    inputs: Any = node.inputs
    g, y, lse = inputs[:3]
    rest = by_heads(kept(g)), by_heads(y), by_heads(lse[..., None])
    shares = function.of(*heads, *rest, *biases, results=list(map(by_time, heads)))
    return list(map(from_time, shares, node.outputs))


def _bias(found: Operands) -> Tensor:
    """The mask as numbers to add, one for each query and key."""
    mask = found.mask_by_heads()
    whole = ops.broadcast_to(mask, (*mask.shape[:2], found.q.shape[-2], found.k.shape[-2]))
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
