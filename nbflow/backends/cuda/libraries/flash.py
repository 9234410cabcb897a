"""Attention and its gradient on float32 operands, by the kernels in `attention.cuh`.

cuDNN has no repeatable gradient for those. The scores are never stored, and no sum is atomic: one
kernel makes the gradient of the queries, and another those of the keys and the values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbflow import ops
from nbflow.backends.cuda.codegen.c_text import Template, ceil_div, instance
from nbflow.backends.cuda.codegen.routines import written_call
from nbflow.backends.cuda.libraries.function import CudaFunction, Handles, Hardware
from nbflow.backends.cuda.libraries.heads import Operands, by_heads, by_time, from_time
from nbflow.compiler.buffers import Strided
from nbflow.compiler.libraries import Form
from nbflow.compiler.padding.estimates import DEEPEST_FUSED
from nbflow.compiler.padding.skipping import note_of
from nbflow.compiler.tasks import LibraryCall, Task
from nbflow.ir.graph import Node, Value
from nbflow.ir.types import FLOAT32, INT64, Type

_BLOCK_ROWS, _TILE_ROWS = 128, 16
"""As in `attention.cuh`."""

_SHORTEST = 256
"""For shorter sequences, cuBLAS is faster."""

_HEADS, _PLAIN = Form(gaps=True), Form()


def by_flash(node: Node, hardware: Hardware) -> Sequence[Value] | None:
    """The outputs of an attention or of its gradient, if it has enough blocks for half the card."""
    found = Operands.of(node)
    if found is None or found.q.dtype != FLOAT32 or hardware.capability < (8, 0):
        return None
    heads = [by_heads(x) for x in (found.q, found.k, found.v)]
    rows, shorter = heads[0].sizes[:-1], min(x.sizes[2] for x in heads)
    fills = 2 * math.prod(rows[:2]) * shorter >= _BLOCK_ROWS * hardware.multiprocessors
    if not fills or shorter < _SHORTEST or max(x.sizes[3] for x in heads) > DEEPEST_FUSED:
        return None
    given = [note_of(mask, mask) for mask in found.masks] or [ops.constant([[True]])]
    mask = found._replace(masks=given).mask_by_heads()
    lengths = [note_of(x, x.sizes[-2]) for x in (found.q, found.k)]
    padded = any(isinstance(length, Value) for length in lengths)
    true_sizes = ops.stack(lengths) if padded else ops.constant(lengths, INT64)
    ragged = padded or any(length % _TILE_ROWS for length in lengths)
    settings = found.causal, hardware.precision == "float32", ragged
    if found.forward:
        function = Flash((*[_HEADS] * 3, *[_PLAIN] * 2), (_PLAIN,) * 2, 4 * found.work, *settings)
        results = [by_time(by_heads(node.outputs[0])), Type(rows, FLOAT32)]
        y, lse = function.of(*heads, mask, true_sizes, results=results)
        return from_time(y, node.outputs[0]), lse.reshape(found.q.shape[:-1])
    inputs: Any = node.inputs
    g, y, lse = inputs[:3]
    sums = (x.reshape(rows) for x in (lse, ops.sum(g * y, -1)))
    forms = *[_HEADS] * 4, *[_PLAIN] * 4
    function = FlashGradient(forms, (_PLAIN,) * 3, 14 * found.work, *settings)
    operands = *heads, by_heads(g), *sums, mask, true_sizes
    shares = function.of(*operands, results=list(map(by_time, heads)))
    return list(map(from_time, shares, node.outputs))


@dataclass(frozen=True)
class Flash(CudaFunction):
    """`(q, k, v, mask, true_sizes)` to the result and each query's log-sum-exp."""

    name, library = "attention", "nbflow"

    causal: bool
    exact: bool
    """Whether products keep 22 bits of their operands. If not, they keep the 11 of tf32."""
    ragged: bool
    """Whether the true numbers of queries and keys may end inside a tile. They are then read from
    `true_sizes`, and the code is the same at every length, with or without padding."""

    def tasks(self, call: LibraryCall, handles: Handles | None) -> Sequence[Task]:
        return [self._task(call, "attend", call.inputs[:3], [], call.outputs)]

    def _task(
        self,
        call: LibraryCall,
        kernel: str,
        heads: list[Strided],
        sums: list[Strided],
        outputs: list[Strided],
    ) -> Task:
        """One kernel, whose blocks share out the rows of `heads[0]`."""
        q, _, v, *_, mask, true_sizes = call.inputs
        count, pitch = math.prod(q.shape[:2]), (q.shape[3] | 8) + (v.shape[3] | 8)
        settings = q.shape[3], v.shape[3], self.causal, self.exact, self.ragged
        layouts = [count, *(number for x in (mask, *heads) for number in _layout(x, q))]
        blocks = count * ceil_div(heads[0].shape[2], _BLOCK_ROWS)
        inputs = [*heads, *sums, mask, true_sizes]
        two_tiles = 2 * _TILE_ROWS * pitch * 2 * FLOAT32.itemsize  # each number in two parts
        task = written_call(
            Template("attention", 26_000 + 7_000 * (len(outputs) if sums else 0)),
            call,
            kernel,
            [instance("Attending", *settings)],
            inputs,
            outputs,
            blocks,
            two_tiles,
            layouts,
            any_bound=self.ragged,
        )
        task.operations = self.work * len(outputs) // len(call.outputs)
        return task


@dataclass(frozen=True)
class FlashGradient(Flash):
    """`(q, k, v, g, log-sum-exp, sum(g * result), mask, true_sizes)` to three gradients."""

    name = "attention_gradient"

    def tasks(self, call: LibraryCall, handles: Handles | None) -> Sequence[Task]:
        q, k, v, g, *sums, _, _ = call.inputs
        return [
            self._task(call, "attend_back", [k, v, q, g], sums, call.outputs[1:]),
            self._task(call, "attend_back", [q, g, k, v], sums, call.outputs[:1]),
        ]


def _layout(x: Strided, q: Strided) -> tuple[int, ...]:
    strides = (stride * (size > 1) for size, stride in zip(x.shape, x.strides[:3], strict=False))
    return q.shape[1], *x.shape[2:], *strides
