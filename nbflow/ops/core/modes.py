"""Ops that act on the step: training mode, running averages, the step count, the NaN check."""

from __future__ import annotations

import numpy as np

from nbflow.ir.errors import NonFiniteError
from nbflow.ir.graph import Kind, Node
from nbflow.ir.messages import lines_of, name_of
from nbflow.ir.types import INT64, Type
from nbflow.ops.core.promotion import common_shape
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.sources import zeros_like
from nbflow.ops.families import check, composite

if_training: TensorOp = TensorOp(
    "if_training",
    Kind.COMPOSITE,
    infer=lambda a, b: Type(common_shape("if_training", (a, b)), a.dtype),
    vjp=lambda g, y, a, b: (if_training(g, zeros_like(g)), if_training(zeros_like(g), g)),
)
"""The first operand in a step with `training=True`, else the second. The other is never run."""

track = composite(
    "track",
    reference=lambda x, average, sample, rate: x,
    expand=lambda x, average, sample, rate: x,
    vjp=lambda g, y, x, average, sample, rate: (g, None, None),
)
"""`x`. A training step that needs it also moves the variable `average` towards `sample`."""

tick = TensorOp("tick", Kind.INPUT, infer=lambda: Type((), INT64))
"""A number that each committed step advances. Random draws hash it, so they differ every step."""


def _not_finite(node: Node, element: float) -> NonFiniteError:
    return NonFiniteError(
        f"{name_of(node.inputs[0])} holds {element}, so the step was not committed.\n"
        + lines_of(node.inputs)
    )


require_finite = check(
    "require_finite", reference=np.isfinite, scalar=lambda x: abs(x) < np.inf, fault=_not_finite
)
"""`x`. If it holds NaN or infinity, the step commits nothing and raises `NonFiniteError`."""
