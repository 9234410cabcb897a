"""The modules of the original model, recovered as scopes so that a picture can fold them."""

from __future__ import annotations

import itertools
import re

import onnx

from nbflow.ir import origin
from nbflow.ir.graph import Value

_TORCH_SCOPES = "pkg.torch.onnx.name_scopes"
_MADE_UP_BY_EXPORTER = re.compile(
    r".*_output_\d+(_intermediate)?|(val_|_v_)?\d+|onnx::.*", re.DOTALL
)


class Scopes:
    """Hands out one `Scope` object for each path, because a picture groups nodes by identity."""

    def __init__(self) -> None:
        self._paths: dict[tuple[str, ...], tuple[origin.Scope, ...]] = {(): origin.context().scope}

    def of(self, node: onnx.NodeProto) -> tuple[origin.Scope, ...]:
        """The scopes of a node: for `/layer1/conv/Conv`, `layer1` and `conv`."""
        path = _module_path(node)
        for depth in range(1, len(path) + 1):
            if path[:depth] not in self._paths:
                outer = self._paths[path[: depth - 1]]
                self._paths[path[:depth]] = (*outer, origin.Scope(path[depth - 1]))
        return self._paths[path] if path else origin.context().scope

    def note_result(self, node: onnx.NodeProto, value: Value) -> None:
        """The last node of a module gives its result, which `nf.inspect` lists."""
        path = _module_path(node)
        for depth in range(1, len(path) + 1):
            self._paths[path[:depth]][-1].result = value

    @staticmethod
    def label(name: str) -> str | None:
        """The name of a value, unless it says less than the name of its op."""
        return None if _MADE_UP_BY_EXPORTER.fullmatch(name) else name


def name_the_unnamed(graph: onnx.GraphProto) -> None:
    """Put the nodes that an upgrade inserted into the module of the node before them."""
    modules, module = dict[str, str](), ""
    for node in graph.node:
        if not node.name:
            module = modules.get(node.input[0], module) if node.input else module
            node.name = f"{module}/{node.op_type}" if module else ""
        module = node.name.rpartition("/")[0]
        modules.update(dict.fromkeys(node.output, module))


def weight_paths(graph: onnx.GraphProto) -> dict[str, str]:
    """Paths for the weights whose names an exporter made up, from the modules that use them."""
    stored = {tensor.name for tensor in graph.initializer}
    stored.update(y for node in graph.node if node.op_type == "Identity" for y in node.output)
    paths: dict[str, str] = {}
    for node in graph.node:
        for position, name in enumerate(node.input):
            if name in stored and not Scopes.label(name) and (path := _module_path(node)):
                role = "bias" if position == 2 or node.op_type == "Add" else "weight"
                roles = dict(enumerate(["x", "input_weight", "hidden_weight", "bias"]))
                role = roles.get(position, role) if node.op_type in ("GRU", "LSTM", "RNN") else role
                # The older exporter repeats a container's name: layer1/layer1.0/conv.
                inner = (b.removeprefix(f"{a}.") for a, b in itertools.pairwise(path))
                paths.setdefault(name, ".".join([path[0], *inner, role]))
    return paths


def _module_path(node: onnx.NodeProto) -> tuple[str, ...]:
    for entry in node.metadata_props:
        if entry.key == _TORCH_SCOPES:
            # Each name holds the one before it: ['', 'layers.0', 'layers.0.linear', 'add'].
            full = re.findall("'([^']*)'", entry.value)[:-1]
            pairs = itertools.pairwise(full)
            return tuple(inner.removeprefix(f"{outer}.") for outer, inner in pairs)
    return tuple(filter(None, node.name.split("/")[:-1]))
