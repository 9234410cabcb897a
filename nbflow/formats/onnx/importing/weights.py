"""Which of a model's stored tensors become variables, and which of those are trained."""

from __future__ import annotations

from collections import Counter

import numpy as np
import onnx
from onnx import external_data_helper, numpy_helper

from nbflow import ops
from nbflow.formats.onnx.protocol import TRAINABLE, dtype_of
from nbflow.ir.errors import FormatError
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor

_TORCH_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"


def array_of(tensor: onnx.TensorProto) -> Array:
    """The numbers in a stored tensor."""
    dtype_of(tensor.data_type)
    if external_data_helper.uses_external_data(tensor):
        # The library would look for the file in the working folder, which is not the model's.
        raise FormatError(
            "its values are in another file; pass import_onnx the model's path, so that it "
            "knows the folder"
        )
    return numpy_helper.to_array(tensor)


class Weights:
    """Makes the tensors for the initializers of one graph."""

    def __init__(self, graph: onnx.GraphProto, producer: str) -> None:
        self._producer = producer
        self._torch_kinds = {
            value.name: entry.value
            for value in graph.value_info
            for entry in value.metadata_props
            if entry.key == _TORCH_KIND
        }
        self._copies = self._merged_by_exporter(graph)
        uses = Counter(name for node in graph.node for name in node.input)
        as_statistic = Counter(
            name
            for node in graph.node
            if node.op_type == "BatchNormalization"
            for name in node.input[3:]
        )
        self._statistics = {name for name, count in as_statistic.items() if count == uses[name]}

    def tensors(self, stored: onnx.TensorProto) -> dict[str, Tensor]:
        """The tensor for an initializer, and one for each weight that was merged into it."""
        array = array_of(stored)
        marks = {entry.key: entry.value for entry in stored.metadata_props}
        if marks.get(TRAINABLE) == "constant":
            return {stored.name: ops.constant(array, array.dtype)}
        if TRAINABLE in marks:
            trainable = marks[TRAINABLE] == "True"
            return {stored.name: ops.variable(array, array.dtype, stored.name, trainable)}
        names = [stored.name, *self._copies.get(stored.name, [])]
        return {name: self._tensor(name, array) for name in names}

    def _tensor(self, name: str, array: Array) -> Tensor:
        kind = self._torch_kinds.get(name)
        # PyTorch stores the numbers in its formulas, such as a scale, among the weights.
        in_formula = self._torch_kinds and kind is None and array.size == 1
        if array.dtype.kind != "f" or in_formula:
            return ops.constant(array, array.dtype, name)
        trainable = (
            kind in (None, "PARAMETER")
            and name not in self._statistics
            and (array.ndim > 0 or self._producer == "pytorch")
            and bool(np.isfinite(array).all())
        )
        return ops.variable(array, array.dtype, name, trainable)

    def _merged_by_exporter(self, graph: onnx.GraphProto) -> dict[str, list[str]]:
        """The names of the equal weights that PyTorch stored once, such as biases of zero.

        It names the others with Identity nodes. They have to be trained apart.
        """
        results = {value.name for value in graph.output}
        copies: dict[str, list[str]] = {}
        for node in graph.node if self._producer == "pytorch" else ():
            if node.op_type == "Identity" and results.isdisjoint(node.output):
                copies.setdefault(node.input[0], []).extend(node.output)
        return copies
