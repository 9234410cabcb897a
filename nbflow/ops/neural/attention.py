"""Scaled dot-product attention, as one op, and its gradient as another.

A library can run each without storing the scores, which are quadratic in the length. For that the
forward op also gives each query's log-sum-exp. The expansions and the second derivative ignore it,
and work from the scores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nbflow.ir import dims, origin
from nbflow.ir.graph import Function, Kind, Node, Rule, Value
from nbflow.ir.messages import shape_error
from nbflow.ir.traversal import interpret
from nbflow.ir.types import Array, Type
from nbflow.ops.algebra import reductions
from nbflow.ops.core.batching import with_axis
from nbflow.ops.core.promotion import broadcast_shape, promote
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.sources import constant, placeholder_op, zeros_like
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.elementary import sqrt
from nbflow.ops.elementwise.logic import where
from nbflow.ops.neural.masks import attention_mask
from nbflow.ops.neural.softmax import logsumexp, masked_softmax_op
from nbflow.ops.shapes.ranges import offsets
from nbflow.ops.shapes.views import broadcast_to, expand_dims, swapaxes


def _transposed(x: Tensor) -> Tensor:
    return swapaxes(x, -1, -2)


def _scale(q: Tensor) -> Any:
    depth = q.shape[-1]
    return max(depth, 1) ** -0.5 if isinstance(depth, int) else 1 / sqrt(constant(depth, q.dtype))


def _scores(q: Tensor, k: Tensor, masks: Sequence[Tensor], causal: bool) -> Tensor:
    scores = q @ _transposed(k) * _scale(q)
    for allowed in [*([offsets(*scores.shape[-2:]) <= 0] if causal else []), *masks]:
        scores = where(allowed, scores, -math.inf)
    return scores


def attention_weights(q: Tensor, k: Tensor, masks: Sequence[Tensor], causal: bool) -> Tensor:
    """`softmax(q @ k.T / sqrt(depth))` over the keys that a query may see, or else zeros."""
    scores = _scores(q, k, masks, causal)
    return masked_softmax_op(scores, axes=(scores.ndim - 1,))


def _weighted_mean(x: Tensor, weights: Tensor) -> Tensor:
    return reductions.sum(x * weights, -1, keepdims=True)


def _expand(q: Tensor, k: Tensor, v: Tensor, *masks: Tensor, causal: bool) -> list[Tensor]:
    return [attention_weights(q, k, masks, causal) @ v, logsumexp(_scores(q, k, masks, causal), -1)]


def _expand_gradient(
    g: Tensor, y: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor, causal: bool
) -> list[Tensor]:
    with origin.within(role="forward"):  # so that they are shared with the forward pass
        weights = attention_weights(q, k, masks, causal)
    pull = g @ _transposed(v)
    slope = weights * (pull - _weighted_mean(pull, weights)) * _scale(q)
    return [slope @ k, _transposed(slope) @ q, _transposed(weights) @ g]


def _vjp(gs: Any, ys: Any, *inputs: Tensor, needed: Any, causal: bool) -> list[Tensor | None]:
    shares = attention_gradient_op.outputs(gs[0], *ys, *inputs, causal=causal)
    return [*shares, *[None] * (len(inputs) - 3)]


def _vjp_gradient(gs: Any, ys: Any, *inputs: Tensor, needed: Any, causal: bool) -> list[Any]:
    """`_expand_gradient`, differentiated line by line from its end."""
    g, _, _, q, k, v, *masks = inputs
    of_q, of_k, of_v = (zeros_like(y) if s is None else s for s, y in zip(gs, ys, strict=True))
    weights, pull, scale = attention_weights(q, k, masks, causal), g @ _transposed(v), _scale(q)
    centred = pull - _weighted_mean(pull, weights)
    slope = weights * centred * scale
    of_slope = (of_q @ _transposed(k) + q @ _transposed(of_k)) * scale
    usual = _weighted_mean(of_slope, weights)
    of_pull = weights * (of_slope - usual)
    of_weights = g @ _transposed(of_v) + of_slope * centred - usual * pull
    of_scores = weights * (of_weights - _weighted_mean(of_weights, weights)) * scale
    return [
        *(weights @ of_v + of_pull @ v, None, None),
        of_scores @ k + slope @ of_k,
        _transposed(of_scores) @ q + _transposed(slope) @ of_q,
        _transposed(of_pull) @ g,
        *[None] * len(masks),
    ]


def _infer(q: Value, k: Value, v: Value, *masks: Value, causal: bool) -> list[Type]:
    depth, keys = dims.agree(q.shape[-1], k.shape[-1]), dims.agree(k.shape[-2], v.shape[-2])
    if depth is None or keys is None:
        raise _misfit(q, k, v)
    return [Type((*q.shape[:-1], v.shape[-1]), q.dtype), Type(q.shape[:-1], q.dtype)]


def _misfit(*operands: Value) -> Exception:
    rule = "attention needs (..., time, depth), with one depth for queries and keys"
    return shape_error(f"{rule} and one time for keys and values", operands)


def _by_expansion(name: str, operands: int, infer: Rule, expand: Rule, vjp: Rule) -> TensorOp:
    """An op on some `operands` and then masks. Its reference is that of the ops it expands to."""

    def reference(*arrays: Array, causal: bool) -> list[Array]:
        inputs = tuple(placeholder_op(shape=x.shape, dtype=x.dtype) for x in arrays)
        return interpret(Function(inputs, tuple(expand(*inputs, causal=causal))), arrays)

    def batch(node: Node, *values: Tensor, causal: bool) -> Sequence[Value]:
        inputs = with_axis(node, values)
        lined_up = [
            expand_dims(mask, range(1, 1 + inputs[0].ndim - mask.ndim))
            for mask in inputs[operands:]
        ]
        return Node(node.op, [*inputs[:operands], *lined_up], node.attrs).outputs

    return TensorOp(
        name, Kind.COMPOSITE, infer, reference, vjp, expand=expand, batch=batch, many=True
    )


attention_op = _by_expansion("attention", 3, _infer, _expand, _vjp)
"""`(q, k, v, mask?)` with equal leading dims, to the result and the log-sum-exp of the scores."""

attention_gradient_op = _by_expansion(
    "attention_gradient",
    6,
    lambda *inputs, causal: [x.type for x in inputs[3:6]],
    _expand_gradient,
    _vjp_gradient,
)
"""`(g, result, log-sum-exp, q, k, v, mask?)` to the gradients of q, k and v."""


def attention(q: Any, k: Any, v: Any, mask: Any = None, causal: bool = False) -> Tensor:
    """`softmax(q @ k.T / sqrt(depth)) @ v` for operands of shape (..., time, depth).

    `mask` (..., query time, key time) is true where attending is allowed. With `causal`, query i
    sees the keys up to i. A query that may see nothing gives zeros. Memory is linear in the time.

    >>> x = nf.ones((2, 5, 8))
    >>> nf.attention(x, x, x, causal=True).shape
    (2, 5, 8)
    """
    q, k, v = promote("attention", [q, k, v], "float")
    batch = broadcast_shape([x.shape[:-2] for x in (q, k, v)])
    if min(q.ndim, k.ndim, v.ndim) < 2 or batch is None:
        raise _misfit(q, k, v)
    _infer(q, k, v, causal=causal)
    scores: Any = (*batch, q.shape[-2], k.shape[-2])
    masks = [] if mask is None else [attention_mask("attention", mask, scores)]
    scores = broadcast_shape([scores, *(allowed.shape for allowed in masks)])
    with origin.inheriting(origin.of_call("attention")):
        q = broadcast_to(q, (*scores[:-1], q.shape[-1]))
        k, v = (broadcast_to(x, (*scores[:-2], *x.shape[-2:])) for x in (k, v))
        return attention_op.outputs(q, k, v, *masks, causal=bool(causal))[0]
