"""Finding out how each node of a model will be imported, before anything is built."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import defs, helper, shape_inference, version_converter

from nbflow.formats.onnx.importing.converters import CONVERTERS
from nbflow.formats.onnx.importing.converters.resampling import OLD_ROUNDING
from nbflow.formats.onnx.importing.scopes import name_the_unnamed
from nbflow.formats.onnx.protocol import ELEMENT_TYPES, TRAINABLE, UnsupportedError
from nbflow.ir.graph import Value

OLDEST_OPSET = 13
_OLD_RESIZE = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": OLD_ROUNDING}
"""What Resize did before opset 11. The onnx library's upgrade does not always keep it."""
Schema: TypeAlias = Any
"""`defs.OpSchema`, whose type stub lacks what concerns functions."""

Opsets = Mapping[str, int]
Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """The version of each domain. ONNX's own is called ""."""
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def functions_of(model: onnx.ModelProto) -> Functions:
    """The functions that a model defines itself, by the key that `called_by` gives."""
    return {(f.domain, f.name, f.overload): f for f in model.functions}


def graphs_in(*owners: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.GraphProto]:
    """The graphs among `owners`, and the bodies inside them."""
    for owner in owners:
        if isinstance(owner, onnx.GraphProto):
            yield owner
        yield from graphs_in(
            *(a.g for node in owner.node for a in node.attribute if a.HasField("g"))
        )


def called_by(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def has_converter(node: onnx.NodeProto) -> bool:
    return not _domain(node.domain) and node.op_type in CONVERTERS


def schema_of(node: onnx.NodeProto, opsets: Opsets) -> Schema | None:
    """The definition of a node's op that is in force, if the onnx library has one."""
    domain = _domain(node.domain)
    found = domain in opsets and defs.has(node.op_type, opsets[domain], domain)
    return defs.get_schema(node.op_type, opsets[domain], domain) if found else None


def definition(
    node: onnx.NodeProto, opsets: Opsets, inputs: Sequence[Value | None]
) -> onnx.FunctionProto:
    """An op in terms of other ops, as the onnx library writes it for this node and these types."""
    schema = schema_of(node, opsets)
    if schema is None or not is_function(schema):
        raise UnsupportedError(f"it is made with the unsupported op {node.op_type}")
    if schema.has_context_dependent_function:
        types = [_type_proto(x).SerializeToString() for x in inputs]
        version = max(schema.context_dependent_function_opset_versions)
        data = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    else:
        data = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise UnsupportedError("it is unsupported with these attributes and shapes")
    function.attribute_proto.extend(
        helper.make_attribute(name, helper.get_attribute_value(attribute.default_value))
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    )
    return function


def upgraded(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """The model in an opset that the converters read. The onnx library rewrites an older one."""
    opsets = opsets_of(model)
    version = opsets.get("", OLDEST_OPSET)
    if version >= OLDEST_OPSET:
        return model
    if not any(_unsupported(model.graph.node, opsets, functions_of(model), set())):
        return model
    try:
        new = version_converter.convert_version(model, OLDEST_OPSET)
        if _input_ranks(new).items() - _input_ranks(model).items():
            raise RuntimeError("It would change the shapes of the inputs, as for an old Scan.")
    except (RuntimeError, version_converter.ConvertError, shape_inference.InferenceError) as error:
        raise UnsupportedError(
            f"{name} has opset {version}, and the onnx library cannot upgrade it to "
            f"{OLDEST_OPSET}:\n  {error}\nExport the model again, with a newer opset."
        ) from None
    name_the_unnamed(new.graph)
    weights = {tensor.name for tensor in model.graph.initializer}
    for tensor in new.graph.initializer:
        if tensor.name not in weights:  # it was an attribute
            tensor.metadata_props.add(key=TRAINABLE, value="constant")
    for node in (node for graph in graphs_in(new.graph) for node in graph.node):
        if node.op_type == "Resize" and version < 11:
            kept = [attribute for attribute in node.attribute if attribute.name == "mode"]
            added = [helper.make_attribute(*setting) for setting in _OLD_RESIZE.items()]
            del node.attribute[:]
            node.attribute.extend([*kept, *added])
    return new


def _input_ranks(model: onnx.ModelProto) -> dict[str, int]:
    stored = {tensor.name for tensor in model.graph.initializer}
    return {
        x.name: len(x.type.tensor_type.shape.dim) for x in model.graph.input if x.name not in stored
    }


def require_support(model: onnx.ModelProto, name: str) -> None:
    """Raise one error that lists every op of the model that cannot be imported."""
    opsets, functions = opsets_of(model), functions_of(model)
    if (version := opsets.get("", 0)) > defs.onnx_opset_version():
        raise UnsupportedError(
            f"Opset {version} of {name} is unsupported: the installed onnx library knows opsets up "
            f"to {defs.onnx_opset_version()}.\nUpgrade it, or export with an older opset."
        )
    missing = Counter(_unsupported(model.graph.node, opsets, functions, set()))
    if missing:
        rows = [f"  {op}: {n} node{'s' * (n > 1)}" for op, n in sorted(missing.items())]
        remedy = "Export the model without them, or cut it short with onnx.utils.extract_model."
        raise UnsupportedError("\n".join([f"These ops of {name} are unsupported:", *rows, remedy]))


def _unsupported(
    nodes: Iterable[onnx.NodeProto], opsets: Opsets, functions: Functions, seen: set[object]
) -> Iterator[str]:
    for node in nodes:
        for attribute in node.attribute:
            yield from _unsupported(attribute.g.node, opsets, functions, seen)
        if (key := called_by(node)) in functions:
            if key not in seen:
                seen.add(key)
                inner = {**opsets, **opsets_of(functions[key])}
                yield from _unsupported(functions[key].node, inner, functions, seen)
            continue
        schema = schema_of(node, opsets)
        if schema is None or not (has_converter(node) or is_function(schema)):
            yield ".".join(filter(None, [_domain(node.domain), node.op_type]))
        elif _is_outdated(schema):
            yield f"{node.op_type} as it was in opset {schema.since_version}"


def is_function(schema: Schema) -> bool:
    """Whether the onnx library can write an op in terms of others."""
    return bool(schema.has_function or schema.has_context_dependent_function)


def _is_outdated(schema: Schema) -> bool:
    """Whether an op has changed between its opset and the oldest that the converters read."""
    if schema.domain or schema.since_version >= OLDEST_OPSET:
        return False
    return bool(defs.get_schema(schema.name, OLDEST_OPSET).since_version > schema.since_version)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _type_proto(x: Value | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else str(dim) for dim in x.shape]
    return helper.make_tensor_type_proto(ELEMENT_TYPES[x.dtype], shape)
