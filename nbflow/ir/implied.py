"""Remembering tensors whose shape alone is used, as by `zeros_like`, so that it is checked.

The gradient of `sum(a + b)` is made of ones, and does not refer to the addition. But sizes of `a`
and `b` that cannot be added are as wrong for it as for the sum.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from nbflow.ir.graph import Node, Value

_models: weakref.WeakKeyDictionary[Node, Value] = weakref.WeakKeyDictionary()


def note_shaped_like(result: Value, model: Value) -> None:
    """Remember that `result`, which is newly built, has its shape from `model`."""
    if model.node.inputs and result.node.serial > model.node.serial:
        _models[result.node] = model


def models_of(nodes: Iterable[Node]) -> list[Value]:
    """The values that these nodes have their shapes from."""
    return [model for node in nodes if (model := _models.get(node)) is not None]
