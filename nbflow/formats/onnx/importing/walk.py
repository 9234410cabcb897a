"""Building the nodes of an ONNX graph one after the other, with its subgraphs and functions."""

from __future__ import annotations

import functools
import inspect
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import onnx
from onnx import AttributeProto, checker, helper

from nbflow.formats.onnx.importing import support
from nbflow.formats.onnx.importing.converters import CONVERTERS
from nbflow.formats.onnx.importing.scopes import Scopes
from nbflow.formats.onnx.importing.weights import Weights, array_of
from nbflow.formats.onnx.protocol import UnsupportedError
from nbflow.ir import origin
from nbflow.ir.errors import FormatError, NbflowError
from nbflow.ir.graph import next_serial
from nbflow.ops.core.tensor import Tensor

Values = MutableMapping[str, Tensor]

_MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)
"""What a converter raises when a node breaks the rules of its op."""


class _Located:
    """Marks an error that already says which part of the model it is about."""


class _InvalidPartError(_Located, FormatError):
    pass


class _UnsupportedPartError(_Located, UnsupportedError):
    pass


@contextmanager
def importing(part: str, model: str) -> Iterator[None]:
    """Say in each error, and in the origin of each node, which part of the model is at hand."""
    try:
        with origin.within(source=f"{part} of {model}"):
            yield
    except (NbflowError, checker.ValidationError, *_MISFITS) as error:
        if isinstance(error, _Located):
            raise
        kind = _UnsupportedPartError if isinstance(error, UnsupportedError) else _InvalidPartError
        raise kind(f"Cannot import {part} of {model}: {str(error).rstrip('.')}.") from error


@dataclass(frozen=True)
class Walk:
    """What is in force while the nodes of a graph, or of one call of a function, are built."""

    name: str
    producer: str
    opsets: support.Opsets
    functions: support.Functions
    scopes: Scopes
    stored: dict[str, dict[str, Tensor]]
    """The initializers of each graph, by its unique name. All walks of a graph share one set."""
    arguments: Mapping[str, AttributeProto] | None = None
    """Inside a function, the attributes of the call."""

    def graph(self, graph: onnx.GraphProto, outer: Values, *inputs: Tensor) -> list[Tensor]:
        """The outputs of `graph`. It sees the values in `outer` as well as its own."""
        own = self.initializers(graph)
        names = [value.name for value in graph.input if value.name not in own]
        values = ChainMap(dict(zip(names, inputs, strict=True)) | own, outer)
        for node in graph.node:
            if own.keys().isdisjoint(node.output):
                self._node(node, values)
        return [_find(values, value.name) for value in graph.output]

    def initializers(self, graph: onnx.GraphProto) -> dict[str, Tensor]:
        """The stored tensors of `graph`, by name."""
        if graph.name not in self.stored:
            if graph.sparse_initializer:
                raise UnsupportedError("sparse initializers are unsupported")
            weights, tensors = Weights(graph, self.producer), dict[str, Tensor]()
            for tensor in graph.initializer:
                with importing(f"the initializer {tensor.name!r}", self.name):
                    tensors |= weights.tensors(tensor)
            self.stored[graph.name] = tensors
        return self.stored[graph.name]

    def _node(self, node: onnx.NodeProto, values: Values) -> None:
        if self.arguments is not None:
            # What goes wrong inside a function is reported for the call, which the user can find.
            self._apply(_with_arguments(node, self.arguments), values)
            return
        part = f"the {node.op_type} node {node.name or next(iter(node.output), '')!r}"
        with importing(part, self.name), origin.within(scope=self.scopes.of(node)):
            first = next_serial()
            self._check(node)
            self._apply(node, values)
            for name in filter(None, node.output):
                if values[name].node.serial > first:
                    values[name].label = self.scopes.label(name)
            if node.output and node.output[0]:
                self.scopes.note_result(node, values[node.output[0]])

    def _apply(self, node: onnx.NodeProto, values: Values) -> None:
        inputs = [_find(values, name) if name else None for name in node.input]
        function = self.functions.get(support.called_by(node))
        if function is None and support.has_converter(node):
            results = self._convert(node, inputs, values)
        else:
            function = function or support.definition(node, self.opsets, inputs)
            results = self._call(function, node, inputs)
        for position, name in enumerate(node.output):
            if name and position >= len(results):
                raise UnsupportedError(f"its output {position}, {name!r}, is unsupported")
            if name:
                values[name] = results[position]

    def _check(self, node: onnx.NodeProto) -> None:
        """Have onnx check a node's counts and types. It cannot for a node with a body."""
        if support.has_converter(node) and not any(a.HasField("g") for a in node.attribute):
            context = checker.C.CheckerContext()
            context.ir_version = onnx.IR_VERSION
            context.opset_imports = {node.domain: self.opsets[""]}
            checker.check_node(node, context)

    def _convert(
        self, node: onnx.NodeProto, inputs: Sequence[Tensor | None], values: Values
    ) -> Sequence[Tensor]:
        converter = CONVERTERS[node.op_type]
        accepted = inspect.signature(converter).parameters
        options = {}
        for attribute in node.attribute:
            keyword = re.sub("(?=[A-Z])", "_", attribute.name).lower()
            if keyword not in accepted:
                raise UnsupportedError(f"the attribute {attribute.name} is unsupported")
            options[keyword] = self._attribute(attribute, values)
        if "outputs" in accepted:
            options["outputs"] = len(node.output)
        result = converter(*inputs, **options)
        return [result] if isinstance(result, Tensor) else result

    def _attribute(self, attribute: AttributeProto, values: Values) -> Any:
        """An attribute as Python would write it. A graph is a function from tensors to tensors."""
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.GRAPH:
                return functools.partial(self.graph, value, values)
            case AttributeProto.TENSOR:
                return array_of(value)
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in value]
        return value

    def _call(
        self, function: onnx.FunctionProto, node: onnx.NodeProto, inputs: Sequence[Tensor | None]
    ) -> list[Tensor]:
        arguments = {a.name: a for a in [*function.attribute_proto, *node.attribute]}
        opsets = {**self.opsets, **support.opsets_of(function)}
        inner = replace(self, opsets=opsets, arguments=arguments)
        values: dict[str, Any] = dict.fromkeys(function.input)
        values.update(zip(function.input, inputs, strict=False))
        with origin.within(scope=(*origin.context().scope, origin.Scope(node.op_type))):
            for step in function.node:
                inner._node(step, values)
        return [values.get(name) for name in function.output]  # type: ignore[misc]


def _find(values: Values, name: str) -> Tensor:
    if name not in values:
        raise FormatError(f"nothing before it produces the value {name!r}")
    return values[name]


def _with_arguments(
    node: onnx.NodeProto, arguments: Mapping[str, AttributeProto]
) -> onnx.NodeProto:
    """A node of a function, with the attributes that it takes from the call filled in."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    filled = onnx.NodeProto()
    filled.CopyFrom(node)
    del filled.attribute[:]
    for attribute in node.attribute:
        given = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if given is not None:
            filled.attribute.append(given)
            filled.attribute[-1].name = attribute.name
    return filled
