"""`import_onnx`, and the model that it returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx

from nbflow import ops
from nbflow.formats.onnx.importing import support
from nbflow.formats.onnx.importing.files import read_model
from nbflow.formats.onnx.importing.scopes import Scopes
from nbflow.formats.onnx.importing.walk import Walk, importing
from nbflow.formats.onnx.protocol import UnsupportedError, dtype_of
from nbflow.ir import dims, origin
from nbflow.ir.traversal import ordered
from nbflow.ops.core.tensor import Tensor, Variable


@dataclass(frozen=True, eq=False, repr=False)
class ImportedModel:
    """The inputs, outputs and variables of an ONNX model, each under its name in the file."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    variables: dict[str, Variable]

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name} {dims.show(x.shape)} {x.dtype}" for name, x in ends.items())
            for ends in (self.inputs, self.outputs)
        )
        return f"<ImportedModel {inputs} -> {outputs}; {len(self.variables)} variables>"


def import_onnx(path_or_proto: Any) -> ImportedModel:
    """An ONNX model as ordinary nodes, with its weights as variables and its dynamic dims as names.

    The result has `.inputs`, `.outputs` and `.variables`, which are dicts by name.
    """
    model, name = read_model(path_or_proto)
    graph = model.graph
    support.require_support(model, name)
    opsets, functions = support.opsets_of(model), support.functions_of(model)
    walk = Walk(name, model.producer_name, opsets, functions, Scopes(), {})
    with origin.inheriting(origin.current()), importing("the graph", name):
        stored = walk.initializers(graph)
        inputs = {}
        for value in graph.input:
            if value.name not in stored:
                with importing(f"the input {value.name!r}", name):
                    inputs[value.name] = _placeholder(value)
        results = walk.graph(graph, {}, *inputs.values())
    outputs = {value.name: result for value, result in zip(graph.output, results, strict=True)}
    return ImportedModel(inputs, outputs, _variables_under(results))


def _placeholder(value: onnx.ValueInfoProto) -> Tensor:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError("sequences, maps and optional values are unsupported")
    declared = value.type.tensor_type
    if not declared.HasField("shape"):
        raise UnsupportedError("an input whose number of axes is not given is unsupported")
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in declared.shape.dim
    ]
    return ops.placeholder(shape, dtype_of(declared.elem_type), value.name)


def _variables_under(results: list[Tensor]) -> dict[str, Variable]:
    """The variables by name, in the file's order. Two bodies may use the same name."""
    found = [x for node in ordered(results) for x in node.outputs if isinstance(x, Variable)]
    named: dict[str, Variable] = {}
    for variable in sorted(found, key=lambda variable: variable.node.serial):
        name = variable.label or ""
        named[name if name not in named else f"{name}#{len(named)}"] = variable
    return named
