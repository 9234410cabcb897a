"""Writing a translated graph as ONNX's messages."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nbflow.formats.onnx.exporting.natives import integers_op, native_op
from nbflow.formats.onnx.protocol import ELEMENT_TYPES, TRAINABLE, UnsupportedError
from nbflow.ir import dims
from nbflow.ir.dims import Dim, Size
from nbflow.ir.graph import Function, Kind, Node, Rule, Value
from nbflow.ir.traversal import ordered
from nbflow.ir.types import BOOL, INT64, Array, Type

Names = dict[Value, str]


class Writer:
    """Builds an ONNX graph. Constants and sizes go into the outermost, for every body to see."""

    def __init__(self, inputs: Names, taken: Sequence[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._inputs, self._taken, self._counts = inputs, set(taken), Counter[str]()
        self._made: dict[Hashable, str] = {}

    def fresh(self, stem: str) -> str:
        """A name that is not in use: `stem` itself, if possible."""
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def store(self, name: str, array: Array, trainable: bool | None = None) -> str:
        """Add an initializer. `trainable` is given for a variable."""
        self.initializers.append(tensor := numpy_helper.from_array(array, name))
        tensor.metadata_props.add(
            key=TRAINABLE, value="constant" if trainable is None else str(trainable)
        )
        return name

    def write(self, values: Sequence[Value], names: Names, into: list[onnx.NodeProto]) -> list[str]:
        """The names of `values`, after adding the nodes that they need."""
        for node in ordered(values, names):
            inputs = [names[x] for x in node.inputs]
            names.update(zip(node.outputs, self._node(node, inputs, into), strict=True))
        return [names[value] for value in values]

    def _node(self, node: Node, inputs: list[str], into: list[onnx.NodeProto]) -> list[str]:
        if node.op is integers_op:
            return [self._integers(node.attrs["dims"])]
        if not node.inputs and node.op.kind in (Kind.INPUT, Kind.FORMULA):
            y = node.outputs[0]
            array = np.asarray(node.attrs["value"], y.dtype)
            return [self.store(self.fresh(y.label), array) if y.label else self._constant(array)]
        if node.op is native_op:
            op_type, attributes = node.attrs["op_type"], node.attrs["attributes"]
        else:
            control: dict[Kind, Rule] = {
                Kind.COND: self._if,
                Kind.SCAN: self._scan,
                Kind.WHILE: self._loop,
            }
            op_type, inputs, attributes = control[node.op.kind](inputs, into, **node.attrs)
        path = self.fresh("/".join(["", *node.origin.scope, op_type]))
        outputs = [self.fresh(y.label or f"{path}_output_{y.position}") for y in node.outputs]
        unused = [self.fresh(f"{path}_values")] if op_type == "TopK" else []  # it gives positions
        into.append(helper.make_node(op_type, inputs, unused + outputs, path, **attributes))
        return outputs

    def _if(self, inputs: list[str], into: Any, *, if_true: Function, if_false: Function) -> Any:
        branches = {"then_branch": if_true, "else_branch": if_false}
        return "If", inputs[:1], {k: self._body(f, 0, inputs[1:]) for k, f in branches.items()}

    def _scan(
        self,
        inputs: list[str],
        into: Any,
        *,
        body: Function,
        carries: int,
        sequences: int,
        length: Dim,
        reverse: bool,
    ) -> Any:
        own = carries + sequences
        graph, inputs = self._body(body, own, inputs[own:]), inputs[:own]
        if not sequences:  # Scan takes its length from a sequence
            graph.input.append(declared(self.fresh("unused"), Type((), np.dtype("float32"))))
            inputs, sequences = [*inputs, self._outer("ConstantOfShape", self._dim(length))], 1
        attributes: dict[str, Any] = {"body": graph, "num_scan_inputs": sequences}
        if reverse:
            attributes["scan_input_directions"] = [1] * sequences
        if reverse and (stacks := len(body.results) - carries):
            attributes["scan_output_directions"] = [1] * stacks
        return "Scan", inputs, attributes

    def _loop(
        self, inputs: list[str], into: list[onnx.NodeProto], *, test: Function, body: Function
    ) -> Any:
        """Write a Loop. ONNX wants the test once before it, and then after each iteration."""

        def tested(arguments: Sequence[str], nodes: list[onnx.NodeProto]) -> str:
            names = dict(zip(test.parameters, arguments, strict=True))
            return self.write(test.results, names, nodes)[0]

        own = len(body.results)
        graph, nodes = self._body(body, own, inputs[own:]), list[onnx.NodeProto]()
        going = tested([*(value.name for value in graph.output), *inputs[own:]], nodes)
        graph.output.insert(0, self._result(going, Type((), BOOL), nodes))
        graph.node.extend(nodes)
        graph.input.insert(0, declared(self.fresh("going"), Type((), BOOL)))
        graph.input.insert(0, declared(self.fresh("iteration"), Type((), INT64)))
        return "Loop", ["", tested(inputs, into), *inputs[:own]], {"body": graph}

    def _body(self, body: Function, own: int, captured: Sequence[str]) -> onnx.GraphProto:
        """A subgraph. The first `own` parameters are inputs, the rest values from around it."""
        inputs = [declared(self.fresh("state"), x.type) for x in body.parameters[:own]]
        names = dict(zip(body.parameters, [*(x.name for x in inputs), *captured], strict=True))
        nodes: list[onnx.NodeProto] = []
        written = zip(self.write(body.results, names, nodes), body.results, strict=True)
        outputs = [self._result(name, y.type, nodes) for name, y in written]
        return helper.make_graph(nodes, self.fresh("body"), inputs, outputs)

    def _result(self, name: str, type_: Type, nodes: list[onnx.NodeProto]) -> onnx.ValueInfoProto:
        nodes.append(helper.make_node("Identity", [name], [copy := self.fresh("result")]))
        return declared(copy, type_)

    def _constant(self, array: Array) -> str:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._made:
            self._made[key] = self.store(self.fresh("constant"), array)
        return self._made[key]

    def _outer(self, op_type: str, *inputs: str, **attributes: int) -> str:
        key = op_type, inputs, *attributes.items()
        if key not in self._made:
            self._made[key] = self.fresh("size")
            self.nodes.append(helper.make_node(op_type, inputs, [self._made[key]], **attributes))  # type: ignore[arg-type]
        return self._made[key]

    def _integers(self, sizes: Sequence[Dim]) -> str:
        if all(isinstance(size, int) for size in sizes):
            return self._constant(np.array(sizes, INT64))
        parts = list(map(self._dim, sizes))
        return self._outer("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def _dim(self, dim: Dim) -> str:
        """The name of a tensor of one element, which holds a dim."""
        if isinstance(dim, int):
            return self._integers([dim])
        terms = []
        for factors, times in dim.terms.items():
            parts = [*map(self._factor, factors), *[self._dim(times)] * (times != 1 or not factors)]
            terms.append(functools.reduce(functools.partial(self._outer, "Mul"), parts))
        return functools.reduce(functools.partial(self._outer, "Add"), terms)

    def _factor(self, factor: Any) -> str:
        if isinstance(factor, str):
            return self._symbol(factor)
        left, right = self._dim(factor.left), self._dim(factor.right)
        if factor.name != "//":
            return self._outer(factor.name.title(), left, right)
        if isinstance(factor.right, Size):  # nothing is divided by zero but an empty reshape
            right = self._outer("Max", right, self._dim(1))
        return self._outer("Div", self._outer("Sub", left, self._outer("Mod", left, right)), right)

    def _symbol(self, symbol: str) -> str:
        for x, name in self._inputs.items():
            for axis, dim in enumerate(x.shape):
                if isinstance(dim, Size) and dim.symbol == symbol:
                    return self._outer("Shape", name, start=axis, end=axis + 1)
        raise UnsupportedError(
            f"The outputs depend on the size {dims.as_dim(symbol)}, but not on a placeholder that "
            "has it. Add that placeholder to the outputs."
        )


def declared(name: str, type_: Type) -> onnx.ValueInfoProto:
    """The type of an input or an output. A dim that involves `None` is left open."""
    shape = [d if isinstance(d, int) else None if "None" in str(d) else str(d) for d in type_.shape]
    return helper.make_tensor_value_info(name, ELEMENT_TYPES[type_.dtype], shape)
