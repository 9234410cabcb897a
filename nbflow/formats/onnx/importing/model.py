"""`import_onnx`, and the model that it returns."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from nbflow import ops
from nbflow.formats.onnx.importing import support
from nbflow.formats.onnx.importing.files import read_model
from nbflow.formats.onnx.importing.scopes import Scopes, weight_paths
from nbflow.formats.onnx.importing.walk import Walk, importing
from nbflow.formats.onnx.protocol import UnsupportedError, dtype_of
from nbflow.ir import dims, origin
from nbflow.ir.errors import DTypeError
from nbflow.ir.habits import misfit
from nbflow.ir.messages import explain, shape_error
from nbflow.ir.traversal import ordered
from nbflow.nn.keys import by_path
from nbflow.nn.module import Module
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor, Variable


class _Variables(dict[str, Variable]):
    """Variables by their names in the file. A call gives them by path, as for any module."""

    def __init__(self, by_name: Mapping[str, Variable], by_path: Mapping[str, Variable]) -> None:
        super().__init__(by_name)
        self._by_path = by_path

    def __call__(self) -> dict[str, Variable]:
        return dict(self._by_path)


class ImportedModel(Module):
    """An ONNX model as a module. `inputs`, `outputs` and `variables` are dicts by name."""

    def __init__(self, model: onnx.ModelProto, name: str) -> None:
        """It takes `model` over, and keeps only its nodes: the weights are in the variables."""
        self._name, self._stored = name, dict[str, dict[str, Tensor]]()
        for number, graph in enumerate(support.graphs_in(model.graph, *model.functions)):
            graph.name = str(number)
        self._build_own_graph(model)
        self._weights = _variables_under(self.outputs.values())
        paths = weight_paths(model.graph)
        names = {variable: paths.get(key, key) for key, variable in self._weights.items()}
        self._paths = by_path(names, names)
        del model.graph.initializer[:]
        self._nodes = model.SerializeToString()

    @property
    def variables(self) -> _Variables:
        return _Variables(self._weights, self._paths)

    def __call__(self, /, *in_order: Any, **by_name: Any) -> dict[str, Tensor]:
        """The outputs by name, for other inputs and with the same variables."""
        given = dict(zip(self.inputs, in_order, strict=False))
        if len(in_order) > len(given) or sorted([*given, *by_name]) != sorted(self.inputs):
            got = ", ".join([*["a tensor"] * len(in_order), *by_name]) or "nothing"
            raise misfit(f"{self._name} has the inputs {', '.join(self.inputs)}, but got {got}")
        inputs = [_fitted((given | by_name)[name], x) for name, x in self.inputs.items()]
        for name, variable in self._weights.items():
            variable.label = name.partition("#")[0]  # being called has named it by its path
        return self._walk(onnx.ModelProto.FromString(self._nodes), inputs)

    def __getstate__(self) -> dict[str, Any]:
        """Without its own graph, which is too deep for `copy` and `pickle` and is built again."""
        return {name: x for name, x in vars(self).items() if name not in ("inputs", "outputs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._build_own_graph(onnx.ModelProto.FromString(self._nodes))

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name} {dims.show(x.shape)} {x.dtype}" for name, x in ends.items())
            for ends in (self.inputs, self.outputs)
        )
        return f"<ImportedModel {inputs} -> {outputs}; {len(self._weights)} variables>"

    def _attributes(self) -> Mapping[str, Any]:
        return vars(self).get("_paths", {})

    def _build_own_graph(self, model: onnx.ModelProto) -> None:
        with origin.inheriting(origin.current()), importing("the graph", self._name):
            stored = self._walker(model).initializers(model.graph)
            self.inputs: dict[str, Tensor] = {}
            for value in model.graph.input:
                if value.name not in stored:
                    with importing(f"the input {value.name!r}", self._name):
                        self.inputs[value.name] = _placeholder(value)
        self.outputs = self._walk(model, self.inputs.values())

    def _walk(self, model: onnx.ModelProto, inputs: Iterable[Tensor]) -> dict[str, Tensor]:
        with origin.inheriting(origin.current()), importing("the graph", self._name):
            results = self._walker(model).graph(model.graph, {}, *inputs)
        return {value.name: y for value, y in zip(model.graph.output, results, strict=True)}

    def _walker(self, model: onnx.ModelProto) -> Walk:
        opsets, functions = support.opsets_of(model), support.functions_of(model)
        return Walk(self._name, model.producer_name, opsets, functions, Scopes(), self._stored)


def import_onnx(path_or_proto: Any) -> ImportedModel:
    """An ONNX model as a module, with its weights as variables and its dynamic dims as names.

    The result has `.inputs`, `.outputs` and `.variables`, which are dicts by name. Calling it on
    other tensors gives a dict of outputs for those.

    >>> import onnx
    >>> text = '<opset_import: ["": 18]> g (float[n] x) => (float[n] y) { y = Relu(x) }'
    >>> model = nf.import_onnx(onnx.parser.parse_model(text))
    >>> nf.run(model(x=[-1, 2])["y"]).tolist()
    [0.0, 2.0]
    """
    model, name = read_model(path_or_proto)
    model = support.upgraded(model, name)
    support.require_support(model, name)
    return ImportedModel(copy.deepcopy(model) if model is path_or_proto else model, name)


def _fitted(value: Any, declared: Tensor) -> Tensor:
    """A user's input, with the type and the fixed sizes that the file declares."""
    x = as_tensor(value, declared.dtype)
    if not np.can_cast(x.dtype, declared.dtype, "same_kind"):
        rule = "An input needs the type that the file declares"
        raise DTypeError(explain(rule, [x, declared], "Use nf.cast.", types=True))
    if dims.agree_shapes(x.shape, declared.shape) is None:
        remedy = "To let a size vary, export the model with that dim dynamic."
        raise shape_error("An input needs the shape that the file declares", [x, declared], remedy)
    shape = [b if isinstance(b, int) else a for a, b in zip(x.shape, declared.shape, strict=True)]
    return ops.cast(ops.reshape(x, shape), declared.dtype)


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


def _variables_under(results: Iterable[Tensor]) -> dict[str, Variable]:
    """The variables by name, in the file's order. Two bodies may use the same name."""
    found = [x for node in ordered(results) for x in node.outputs if isinstance(x, Variable)]
    named: dict[str, Variable] = {}
    for variable in sorted(found, key=lambda variable: variable.node.serial):
        name = variable.label or ""
        named[name if name not in named else f"{name}#{len(named)}"] = variable
    return named
