"""Padding around ops that run in NumPy: their operands are cut back to the true sizes first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbflow.compiler.padding.masks import TrueSizes, corner, with_zeros_to
from nbflow.compiler.sizes import dynamic_dims
from nbflow.ir.dims import Shape, Size
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.types import Array, Type
from nbflow.ops.core.record import TensorOp


def on_true_elements(node: Node, inputs: Sequence[Value], true: TrueSizes) -> Sequence[Value]:
    """The outputs of `node`, whose operands are trimmed before it runs, and its results padded."""
    places = {dim: true.place(dim) for dim in dynamic_dims(node)}

    def infer(*xs: Value, shapes: Sequence[Shape]) -> list[Type]:
        return [Type(shape, y.dtype) for shape, y in zip(shapes, node.outputs, strict=True)]

    def reference(sizes: Array, *arrays: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
        def filled(attr: Any) -> Any:
            if type(attr) is tuple:
                return tuple(map(filled, attr))
            return int(sizes[places[attr]]) if type(attr) is Size else attr

        assert node.op.reference
        pairs = zip(arrays, node.inputs, strict=True)
        trimmed = [array[corner(filled(x.shape))].copy() for array, x in pairs]
        found = node.op.reference(*trimmed, **{k: filled(attr) for k, attr in node.attrs.items()})
        results = map(np.asarray, found if node.op.many else [found])
        return list(map(with_zeros_to, results, shapes))

    op = TensorOp(node.op.name, Kind.HOST, infer, reference, many=True)
    return op.outputs(true.vector, *inputs, shapes=tuple(y.shape for y in node.outputs))
