"""Limiting the size of a step's gradients."""

from __future__ import annotations

import functools
from typing import Any

from nbflow import ops
from nbflow.ops.core.tensor import Tensor
from nbflow.optim.settings import setting
from nbflow.support import trees


def global_norm(gradients: Any) -> Tensor:
    """The length of all the tensors in a list or dict, taken as one vector. It is float64.

    >>> float(nf.run(nf.optim.global_norm([nf.constant(3.0), nf.constant([4.0, 0.0])])))
    5.0
    """
    # Gradients that need clipping may be too large to square in float32.
    squares = (ops.sum(ops.square(ops.cast(g, "float64"))) for g in trees.flatten(gradients)[0])
    return ops.sqrt(functools.reduce(ops.add, squares, ops.constant(0, "float64")))


def clip_by_global_norm(gradients: Any, max_norm: float) -> Any:
    """A list or dict of gradients, scaled down together to a norm of at most `max_norm`.

    >>> (clipped,) = nf.optim.clip_by_global_norm([nf.constant([30.0, 40.0])], max_norm=5)
    >>> nf.run(clipped).round(3).tolist()
    [3.0, 4.0]
    """
    limit = setting("max_norm", max_norm, positive=True)
    leaves, structure = trees.flatten(gradients)
    scale = ops.minimum(limit / (global_norm(leaves) + 1e-6), 1)
    return trees.unflatten(structure, [g * ops.cast(scale, g.dtype) for g in leaves])
