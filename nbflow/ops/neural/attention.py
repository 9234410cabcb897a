"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from nbflow.ir import dims
from nbflow.ir.errors import DTypeError
from nbflow.ir.messages import explain, shape_error
from nbflow.ops.core.promotion import promote
from nbflow.ops.core.scopes import scope
from nbflow.ops.core.sources import as_tensor, constant
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.elementary import sqrt
from nbflow.ops.elementwise.logic import where
from nbflow.ops.neural.softmax import masked_softmax_op
from nbflow.ops.shapes.ranges import offsets
from nbflow.ops.shapes.views import swapaxes


def attention(q: Any, k: Any, v: Any, mask: Any = None, causal: bool = False) -> Tensor:
    """`softmax(q @ k.T / sqrt(depth)) @ v` for operands of shape (..., time, depth).

    `mask` (..., query time, key time) is true where attending is allowed. With `causal`, query i
    sees the keys up to i. A query that may see nothing gives zeros.
    """
    q, k, v = promote("attention", [q, k, v], "float")
    if min(q.ndim, k.ndim, v.ndim) < 2 or None in (
        dims.agree(q.shape[-1], k.shape[-1]),
        dims.agree(k.shape[-2], v.shape[-2]),
    ):
        rule = "attention needs (..., time, depth), with one depth for queries and keys"
        raise shape_error(f"{rule} and one time for keys and values", [q, k, v])
    allowed = None if mask is None else as_tensor(mask)
    if allowed is not None and allowed.dtype.kind == "f":
        remedy = "Write mask > 0 for a mask of 0 and 1, or nf.equal(mask, 0) for one of 0 and -inf."
        raise DTypeError(explain("attention needs a mask of bools", [allowed], remedy, types=True))
    with scope("attention"):
        depth = q.shape[-1]
        scale = (
            max(depth, 1) ** -0.5 if isinstance(depth, int) else 1 / sqrt(constant(depth, q.dtype))
        )
        scores = q @ swapaxes(k, -1, -2) * scale
        if causal:
            scores = where(offsets(*scores.shape[-2:]) <= 0, scores, -math.inf)
        if allowed is not None:
            scores = where(allowed, scores, -math.inf)
        return masked_softmax_op(scores, axes=(scores.ndim - 1,)) @ v
