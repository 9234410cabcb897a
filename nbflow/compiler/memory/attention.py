"""Attention over a long sequence in blocks of queries, so that its memory is linear in the length.

A block's scores are dropped as soon as they have been used, and the backward pass computes them
again. A causal block skips the keys that none of its queries may see.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nbflow import ops
from nbflow.compiler.memory.recomputing import after
from nbflow.ir.graph import Node, Value
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.neural.attention import attention_gradient_op, attention_op
from nbflow.transforms import scan

_BLOCK = 256
"""Queries. No more than this are left as one block, whose weights are kept for the gradient."""

_SECTIONS = 8
"""How many stretches of the queries are written out. A longer stretch is a loop over its blocks."""

_Block = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], tuple[Any, Any]]
"""From operands with a row for each query, the keys and values, and masks: results with a row for
each query, and shares of results with a row for each key."""


def by_blocks(node: Node) -> Sequence[Value] | None:
    """The outputs of an attention or its gradient, if it has more than one block of queries."""
    inputs: Any = node.inputs
    if node.op is attention_op and inputs[0].shape[-2] > _BLOCK:
        q, k, v, *masks = inputs
        (y, lse), _ = _blockwise(_forward, [q], [k, v], masks, node.attrs["causal"])
        return y, lse[..., 0]
    if node.op is attention_gradient_op and inputs[0].shape[-2] > _BLOCK:
        g, _, _, q, k, v, *masks = inputs
        (of_q,), rest = _blockwise(_backward, [after(q, g), g], [k, v], masks, node.attrs["causal"])
        return of_q, *rest
    return None


def _forward(rows: Any, shared: Any, masks: Any) -> tuple[Any, Any]:
    y, lse = attention_op.outputs(*rows, *shared, *masks, causal=False)
    return [y, lse[..., None]], []


def _backward(rows: Any, shared: Any, masks: Any) -> tuple[Any, Any]:
    q, g = rows  # the expansion reads neither the result nor the log-sum-exp
    of_q, *rest = attention_gradient_op.outputs(g, g, g, q, *shared, *masks, causal=False)
    return [of_q], rest


def _blockwise(
    block: _Block, rows: list[Tensor], shared: list[Tensor], masks: list[Tensor], causal: bool
) -> tuple[list[Tensor], list[Tensor]]:
    queries, keys = rows[0].sizes[-2], shared[0].sizes[-2]
    masks = [ops.broadcast_to(m, (*m.shape[:-2], queries, keys)) for m in masks]
    results, shares = [], []
    for start, stop in _sections(queries):
        seen = min(stop, keys) if causal else keys
        own = [x[..., start:stop, :] for x in rows] + [m[..., start:stop, :seen] for m in masks]
        places = [ops.arange(start, stop)[:, None]] if causal else []

        def one(parts: list[Tensor], seen: int = seen) -> tuple[Any, Any]:
            allowed = parts[len(rows) : len(rows) + len(masks)]
            allowed += [ops.arange(seen) <= parts[-1]] if causal else []
            return block(parts[: len(rows)], [x[..., :seen, :] for x in shared], allowed)

        result, share = _looped(one, own + places)
        results.append(result)
        border = [*[(0, 0)] * (rows[0].ndim - 2), (0, keys - seen), (0, 0)]
        shares.append([ops.pad(x, border) for x in share])
    joined = [ops.concatenate(parts, -2) for parts in zip(*results, strict=True)]
    return joined, [functools.reduce(operator.add, parts) for parts in zip(*shares, strict=True)]


def _sections(queries: int) -> Iterator[tuple[int, int]]:
    """Stretches that are each some whole blocks, or less than one."""
    whole = queries - queries % _BLOCK
    length = -(-whole // (_BLOCK * _SECTIONS)) * _BLOCK
    yield from ((start, min(start + length, whole)) for start in range(0, whole, length))
    if whole < queries:
        yield whole, queries


def _looped(one: Callable[[list[Tensor]], Any], parts: list[Tensor]) -> tuple[Any, Any]:
    blocks = parts[0].sizes[-2] // _BLOCK
    if blocks < 2:
        return one(parts)  # type: ignore[no-any-return, unused-ignore]
    stacked = [ops.moveaxis(x.reshape((*x.shape[:-2], blocks, _BLOCK, -1)), -3, 0) for x in parts]

    def step(totals: list[Tensor], own: list[Tensor]) -> tuple[Any, Any]:
        results, shares = one(own)
        return list(map(operator.add, totals, shares)), results

    totals, results = scan(
        step, [ops.zeros_like(x) for x in one([x[0] for x in stacked])[1]], stacked
    )
    merged = (ops.moveaxis(y, 0, -3) for y in results)
    return [y.reshape((*y.shape[:-3], blocks * _BLOCK, y.shape[-1])) for y in merged], totals
