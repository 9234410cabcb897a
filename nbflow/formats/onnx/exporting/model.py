"""`export_onnx`, which writes a graph and its weights to an ONNX file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx import helper

from nbflow.formats.files import write_whole
from nbflow.formats.onnx.exporting.translation import translate
from nbflow.formats.onnx.exporting.writer import Names, Writer, declared
from nbflow.formats.onnx.protocol import UnsupportedError
from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Value
from nbflow.ir.messages import name_of
from nbflow.ir.traversal import ordered
from nbflow.nn.keys import variables_by_key
from nbflow.ops.core.sources import placeholder_op
from nbflow.ops.core.tensor import Tensor
from nbflow.runtime.session import Session, default_session
from nbflow.support.version import __version__

OPSET, _IR_VERSION = 20, 10
MOST_BYTES = 2_000_000_000
"""Of weights. A protobuf message ends at 2 GiB."""


def export_onnx(
    path: str | os.PathLike[str], outputs: Mapping[str, Tensor], session: Session | None = None
) -> None:
    """Write the graph of `outputs`, with training off and with the weights that `session` has.

    Its inputs are the placeholders that it needs, in the order in which they were made.

    >>> x = nf.placeholder(("batch", 4), name="x")
    >>> nf.export_onnx("net.onnx", {"y": nn.Dense(4, 2)(x)})
    >>> nf.import_onnx("net.onnx")
    <ImportedModel x (batch, 4) float32 -> y (batch, 2) float32; 2 variables>
    """
    _check_arguments(path, outputs)
    results = translate(list(outputs.values()))
    leaves = [node.outputs[0] for node in ordered(results) if not node.inputs]
    variables = variables_by_key(results)
    if (total := sum(int(v.size) * v.dtype.itemsize for v in variables.values())) > MOST_BYTES:
        raise UnsupportedError(
            f"An exported model holds at most 2 GB, but this has {total:,} bytes."
        )
    inputs: Names = {}
    writer = Writer(inputs, list(outputs))
    for x in sorted(leaves, key=lambda x: x.node.serial):
        if x.node.op is placeholder_op:
            inputs[x] = writer.fresh(_input_name(x))
    names = dict(inputs)
    arrays = (default_session() if session is None else session).read(variables.values())
    for (name, variable), array in zip(variables.items(), arrays, strict=True):
        names[variable] = writer.store(writer.fresh(name), array, variable.trainable)
    for name, source in zip(outputs, writer.write(results, names, writer.nodes), strict=True):
        writer.nodes.append(helper.make_node("Identity", [source], [name]))
    graph = helper.make_graph(
        writer.nodes,
        Path(path).stem or "model",
        [declared(name, x.type) for x, name in inputs.items()],
        [declared(name, y.type) for name, y in outputs.items()],
        writer.initializers,
    )
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="nbflow",
        producer_version=__version__,
    )
    write_whole(Path(path).expanduser(), model.SerializeToString())


def _check_arguments(path: Any, outputs: Any) -> None:
    example = 'Write, for example, nf.export_onnx("model.onnx", {"logits": logits}).'
    if not isinstance(path, str | os.PathLike):
        raise GraphError(f"The path comes first. {example}")
    if not isinstance(outputs, Mapping) or not outputs:
        raise GraphError(f"outputs is a dict of tensors by name, not {outputs!r}. {example}")
    for name, y in outputs.items():
        if not (isinstance(name, str) and name and isinstance(y, Tensor)):
            raise GraphError(f"outputs maps names to tensors, not {name!r} to {y!r}. {example}")


def _input_name(x: Value) -> str:
    name = name_of(x)
    return name if x.label or name.isidentifier() else "input"
