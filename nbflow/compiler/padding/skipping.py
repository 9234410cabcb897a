"""Notes that tell a device where a product or an attention may skip the padding.

They change no true element, so a device is free to ignore them.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from nbflow.compiler.padding.masks import TrueSizes
from nbflow.ir import dims
from nbflow.ir.dims import Dim, Size
from nbflow.ir.graph import Kind, Node, Rule, Value
from nbflow.ir.traversal import rebuild
from nbflow.ir.types import INT64
from nbflow.ops.algebra.products import Subscripts, contract_op
from nbflow.ops.core.record import TensorOp, like_first
from nbflow.ops.core.sources import constant


def _unpadded(rule: Rule | None) -> Rule:
    def ignoring(a: Any, b: Any, sizes: Any, *, subscripts: Subscripts, padded: Any) -> Any:
        return rule and rule(a, b, subscripts=subscripts)

    return ignoring


padded_contract_op = TensorOp(
    "contract",
    Kind.CONTRACTION,
    infer=_unpadded(contract_op.infer),
    reference=_unpadded(contract_op.reference),
    simplify=_unpadded(contract_op.simplify),
)
"""A contraction of `(a, b, sizes)`. `padded` pairs letters with the places of their true sizes."""

true_rows_op = TensorOp(
    "true_rows",
    Kind.ELEMENTWISE,
    infer=like_first,
    reference=lambda x, sizes, place: x,
    simplify=lambda x, sizes, place: x,
)
"""`x`, whose last axis but one has the true size `sizes[place]`. It falls away after the claims."""


def with_true_letters(
    node: Node, factors: tuple[Value, ...], true: TrueSizes, symbols: Container[str]
) -> Sequence[Value]:
    """A contraction of new `factors`, which knows where `symbols` pad it."""
    subscripts = node.attrs["subscripts"]
    letters = zip(subscripts.a + subscripts.b, factors[0].shape + factors[1].shape, strict=True)
    places = {k: _place(dim, true, symbols) for k, dim in letters}
    if padded := tuple((k, place) for k, place in places.items() if place is not None):
        return padded_contract_op.outputs(
            *factors, true.vector, subscripts=subscripts, padded=padded
        )
    return rebuild(node, factors)


def with_true_rows(x: Value, true: TrueSizes, symbols: Container[str]) -> Value:
    """`x`, with a note for `true_rows_of` if `symbols` pad its rows."""
    place = _place(x.shape[-2], true, symbols)
    return x if place is None else true_rows_op(x, true.vector, place=place)


def true_rows_of(*operands: Value) -> tuple[Value, tuple[int, ...]]:
    """The vector of true sizes, and the place in it of each operand's rows, or -1 if none."""
    notes = {x: x.node for x in operands if x.node.op is true_rows_op}
    vector = next((note.inputs[1] for note in notes.values()), None)
    places = tuple(notes[x].attrs["place"] if x in notes else -1 for x in operands)
    return constant(np.zeros(1, INT64)) if vector is None else vector, places


def _place(dim: Dim, true: TrueSizes, symbols: Container[str]) -> int | None:
    if isinstance(dim, Size) and any(name in symbols for name in dims.symbols(dim)):
        return true.place(dim)
    return None
