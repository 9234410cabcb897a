"""Notes that tell a device where a product or an attention may skip the padding.

They change no true element, so a device is free to ignore them.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, cast

from nbflow.compiler.padding.masks import TrueSizes
from nbflow.ir import dims
from nbflow.ir.dims import Dim, Size
from nbflow.ir.graph import Kind, Node, Rule, Value
from nbflow.ir.traversal import rebuild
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

_noted_op = TensorOp(
    "noted", Kind.ELEMENTWISE, like_first, reference=lambda x, note: x, simplify=lambda x, note: x
)
"""`x`, with a tensor that a device may use when it claims a reader. It falls away after that."""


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
    """`x`, with the true size of its last axis but one as a note, if `symbols` pad that."""
    rows = x.shape[-2]
    return x if _place(rows, true, symbols) is None else _noted_op(x, true.of(cast(Size, rows)))


def with_given_mask(mask: Value, given: Sequence[Value], keys: Value) -> Value:
    """`mask`, which also hides padded `keys`. If those have their note, it gets `given` as its."""
    return mask if note_of(keys) is None else _noted_op(mask, *given or [constant([[True]])])


def note_of(x: Value, otherwise: Any = None) -> Any:
    """The tensor that `with_true_rows` or `with_given_mask` has added to `x`, or `otherwise`."""
    return x.node.inputs[1] if x.node.op is _noted_op else otherwise


def _place(dim: Dim, true: TrueSizes, symbols: Container[str]) -> int | None:
    if isinstance(dim, Size) and any(name in symbols for name in dims.symbols(dim)):
        return true.place(dim)
    return None
