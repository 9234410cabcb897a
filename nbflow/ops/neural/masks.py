"""Reading a user's attention mask: which of its axes is the batch."""

from __future__ import annotations

from typing import Any

from nbflow.ir import dims
from nbflow.ir.errors import DTypeError
from nbflow.ir.graph import Kind
from nbflow.ir.messages import explain, shape_error, warn
from nbflow.ir.traversal import ordered
from nbflow.ops.core.promotion import broadcast_shape
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.views import expand_dims


def attention_mask(op: str, mask: Any, scores: dims.Shape) -> Tensor:
    """A user's mask, with axes that line up with the shape (..., queries, keys) of the `scores`.

    Broadcasting lines up the last axes. A mask that has too few axes and starts with the batch's
    dim, such as (batch, keys), is lined up at that dim instead.
    """
    allowed = as_tensor(mask)
    if allowed.dtype.kind == "f":
        remedy = "Write mask > 0 for a mask of 0 and 1, or nf.equal(mask, 0) for one of 0 and -inf."
        raise DTypeError(explain(f"{op} needs a mask of bools", [allowed], remedy, types=True))
    missing = len(scores) - allowed.ndim
    if allowed.ndim > 1 and missing > 0 and allowed.shape[0] != 1:
        first, batch, usual = allowed.shape[0], scores[0], scores[missing]
        doubtful = first == batch or (isinstance(first, dims.Size) and first != usual)
        if first == batch and first != usual:
            allowed = expand_dims(allowed, range(1, missing + 1))
        elif doubtful and _holds_data(allowed):
            rule = f"{op} cannot tell whether the mask starts with the batch, and takes it not to"
            remedy = (
                "Give it all its axes: mask[None] if examples share it, and mask[:, None] if each "
                "has its own."
            )
            warn(explain(rule, [allowed], remedy).replace(", but ", ": ", 1))
    if broadcast_shape([allowed.shape, scores]) is None:
        rule = f"{op} needs a mask that broadcasts to the scores {dims.show(scores)}"
        raise shape_error(rule, [as_tensor(mask)], "For padding, give it as (batch, keys).")
    return allowed


def _holds_data(mask: Tensor) -> bool:
    """A mask that is made of positions alone, as a causal one is, cannot belong to an example."""
    return any(node.op.kind is Kind.INPUT for node in ordered([mask]))
