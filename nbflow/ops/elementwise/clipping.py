"""`nf.clip`: limiting values to a range."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow.ir import scalar
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.arithmetic import maximum, minimum
from nbflow.ops.elementwise.logic import where
from nbflow.ops.families import elementwise

clip_op = elementwise(
    "clip",
    takes="number",
    reference=lambda x, low, high: np.minimum(np.maximum(x, low), high),
    scalar=lambda x, low, high: scalar.minimum(scalar.maximum(x, low), high),
    vjp=lambda g, y, x, low, high: (
        where((x >= low) & (x <= high), g, 0),
        where((x < low) & (low <= high), g, 0),
        where((x > high) | (low > high), g, 0),
    ),
)


def clip(x: Any, a_min: Any = None, a_max: Any = None) -> Tensor:
    """`x`, limited to a range. With both bounds, `x` gets the gradient at a bound as well.

    >>> nf.run(nf.clip([-5, 1, 5], 0, 2)).tolist()
    [0, 1, 2]
    """
    if a_min is None:
        return as_tensor(x) if a_max is None else minimum(x, a_max)
    return maximum(x, a_min) if a_max is None else clip_op(x, a_min, a_max)
