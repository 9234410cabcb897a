"""Adding many rows into a table: sort their ids, and then sum each segment of equal ones.

Each row of the table adds its updates in their original order, so the bits are those of a plain
loop. A sort is shared by all the scatters with the same ids. The kernels are in `segments.cuh`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbflow.backends.cuda.codegen.c_text import THREADS, WARP, Template, ceil_div
from nbflow.backends.cuda.codegen.routines import written_call
from nbflow.backends.cuda.libraries.function import CudaFunction, Handles, Hardware
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.libraries import Form
from nbflow.compiler.tasks import LibraryCall, Task
from nbflow.ir.graph import Node, Value
from nbflow.ir.types import BOOL, INT32, INT64, Type
from nbflow.ops.core.sources import uniform_value
from nbflow.ops.shapes.gather_scatter import gather_op, scatter_op
from nbflow.ops.shapes.views import reshape_op

_FROM = 4096
"""Ids. For fewer, one launch in which every warp looks through all of them is quicker."""

_DIGIT_BITS, _CHUNK = 8, 512
"""As in `segments.cuh`: a pass of the sort orders by one digit, and a warp takes a chunk of ids."""

_PLAIN, _EITHER = Form(), Form(narrow=None)

_call = functools.partial(written_call, Template("segments", 2_400))


def by_sorting(node: Node, hardware: Hardware) -> Sequence[Value] | None:
    """The result of a scatter that adds, if it has many ids."""
    if node.op is not scatter_op or not node.attrs["add"] or node.outputs[0].dtype == BOOL:
        return None
    table, rows, updates = node.inputs
    (height, width), (count,) = table.sizes, rows.sizes
    if not _FROM <= count < 2**31 - _CHUNK or height >= 2**31 - 1:
        return None
    sort = SortRows((_PLAIN,), (_PLAIN, _PLAIN), 30 * count)
    order, starts = sort.of(rows, results=[Type((count,), INT64), Type((height + 1,), INT32)])
    source, picks = _rows_behind(updates, order)
    tables = [] if uniform_value(table) == 0 else [table]
    forms = (_EITHER, _PLAIN, _PLAIN, *[_EITHER] * len(tables))
    total = SegmentSum(forms, (_PLAIN,), (count + height) * width)
    return total.of(source, picks, starts, *tables, results=[table.type])


def _rows_behind(updates: Any, order: Any) -> tuple[Value, Value]:
    """A matrix and its rows that are `updates[order]`. Messages along edges are never stored."""
    made = updates.node
    while made.op is reshape_op:
        made = made.inputs[0].node
    if (
        made.op is gather_op
        and len(made.inputs) == 2
        and made.inputs[0].shape[1:] == updates.shape[1:]
    ):
        source, ids = made.inputs
        return source, gather_op(ids.reshape(-1), order)
    return updates, order


@dataclass(frozen=True)
class SortRows(CudaFunction):
    """Ids to their stable order, and to where each row's ids start in it. It is a radix sort."""

    name, library = "sort_rows", "nbflow"

    def tasks(self, call: LibraryCall, handles: Handles | None) -> Sequence[Task]:
        (keys,), (order, starts) = call.inputs, call.outputs
        (count,), height = keys.shape, starts.shape[0] - 1
        chunks, digits = ceil_div(count, _CHUNK), 1 << _DIGIT_BITS
        blocks, shared = ceil_div(chunks * WARP, THREADS), 4 * digits * THREADS // WARP
        shifts = range(0, max(height - 1, 1).bit_length(), _DIGIT_BITS)

        def scratch(size: int) -> Any:
            return Buffer((size,), INT32, call.device)

        tasks: list[Task] = []
        places: Any = keys
        for shift in shifts:
            sizes = count, height, shift
            counts, before = scratch(digits * chunks), scratch(digits * chunks)
            totals, new_keys = scratch(digits), scratch(count)
            new_places = order if shift == shifts[-1] else scratch(count)
            tasks += [
                _call(call, "count_digits", sizes, [keys], [counts], blocks, shared),
                _call(
                    call,
                    "sum_counts",
                    [count],
                    [counts],
                    [before, totals],
                    digits * WARP // THREADS,
                ),
                _call(
                    call,
                    "place_by_digit",
                    sizes,
                    [keys, places, before, totals],
                    [new_keys, new_places],
                    blocks,
                    shared,
                ),
            ]
            keys, places = new_keys, new_places
        blocks = ceil_div(height + 1, THREADS)
        return [
            *tasks,
            _call(call, "find_starts", [count, height], [keys], [starts], blocks),
        ]


@dataclass(frozen=True)
class SegmentSum(CudaFunction):
    """`(source, picks, starts, table?)` to the table plus each row's sum of `source[picks]`."""

    name, library = "segment_sum", "nbflow"

    def tasks(self, call: LibraryCall, handles: Handles | None) -> Sequence[Task]:
        height, width = call.outputs[0].shape
        together = 4 if width % 4 == 0 else 1
        sizes = height, width, call.inputs[0].shape[0], together
        blocks = ceil_div(height * width // together, THREADS)
        return [_call(call, "sum_segments", sizes, call.inputs, call.outputs, blocks)]
