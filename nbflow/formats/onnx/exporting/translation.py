"""Rewriting a graph until it has only inputs, control flow and ONNX's own ops.

A rule is `rule(y, *inputs, **attrs)`, where `y` is the output to be replaced. What it builds is
translated in turn. If there is no rule, or it returns `None`, the op's own `expand` is used.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbflow import ops
from nbflow.compiler.passes import rewrite_everywhere
from nbflow.formats.onnx.exporting import elementwise, mathematics, structure, windows
from nbflow.formats.onnx.exporting.natives import integers_op, native_op
from nbflow.formats.onnx.protocol import UnsupportedError
from nbflow.ir.graph import Kind, Node, Value, next_serial
from nbflow.ir.traversal import OlderThan, functions, ordered, rebuild, rewrite
from nbflow.ir.types import BOOL, INT32, UINT8
from nbflow.ops.core import modes
from nbflow.ops.core.sources import constant_op, literal_op, placeholder_op, variable_op
from nbflow.transforms.pruning import prune

RULES = elementwise.RULES | mathematics.RULES | structure.RULES | windows.RULES

_WRITTEN = (constant_op, integers_op, literal_op, native_op, placeholder_op, variable_op)
_CONTROL = (Kind.COND, Kind.SCAN, Kind.WHILE)
_COMPUTING = (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.CONTRACTION, Kind.SCATTER)
_FOR_ANY_TYPE = ("bitwise_", "cast", "invert", "logical_")


def translate(values: Sequence[Value]) -> list[Value]:
    """The same values in ONNX's ops, with training off."""
    inference = prune(rewrite_everywhere(values, lambda: _without_training))
    if missing := dict.fromkeys(_untranslatable(inference)):
        raise UnsupportedError(
            "ONNX has no counterpart of these ops:\n"
            + "".join(f"  {line}\n" for line in missing)
            + "Write them with nbflow's ops, or export a tensor that does not need them."
        )
    return rewrite_everywhere(inference, lambda: _translated)


def _without_training(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
    if node.op is modes.if_training:
        return inputs[1:]
    if node.op.many and node.op.expand:  # an op with a custom gradient, of which that can go
        return node.op.expand(*inputs, **node.attrs)
    return inputs[:1] if node.op is modes.track else rebuild(node, inputs)


def _untranslatable(values: Sequence[Value]) -> list[str]:
    lines = []
    for node in ordered(values):
        op, bodies = node.op, functions(node)
        known = (
            op in _WRITTEN or op.kind in (*_CONTROL, Kind.CHECK) or op.expand or op.name in RULES
        )
        if op.kind is Kind.HOST or not known:
            lines.append(f"{op.name}  {node.origin}")
        lines += [line for body in bodies.values() for line in _untranslatable(body.results)]
    return lines


def _translated(node: Node, inputs: tuple[Any, ...]) -> Sequence[Value]:
    op, y = node.op, node.outputs[0]
    if op in _WRITTEN or op.kind in _CONTROL:
        return rebuild(node, inputs)
    if op.kind is Kind.CHECK:
        return inputs
    existing = OlderThan(next_serial())
    result = _widened(node, inputs)
    if result is None and op.name in RULES:
        result = RULES[op.name](y, *inputs, **node.attrs)
    if result is None:
        assert op.expand
        result = op.expand(*inputs, **node.attrs)
    (new,) = rewrite([result], _with_bodies, keep=existing)
    if new not in existing:
        new.label = y.label
    return [new]


def _with_bodies(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
    """Translate the bodies of loops and branches too, since a rule may build one."""
    bodies = {
        name: body._replace(results=tuple(rewrite_everywhere(body.results, lambda: _translated)))
        for name, body in functions(node).items()
    }
    return rebuild(node, inputs, {**node.attrs, **bodies}) if bodies else _translated(node, inputs)


def _widened(node: Node, inputs: tuple[Any, ...]) -> Value | None:
    """Arithmetic on bools and bytes, done in int32, since runtimes have little of it."""
    op, first = node.op, int(node.op.name == "where")
    computes = op.kind in _COMPUTING or op.name == "argmax"
    narrow = [n >= first and x.dtype in (BOOL, UINT8) for n, x in enumerate(inputs)]
    if not (computes and any(narrow)) or op.name.startswith(_FOR_ANY_TYPE):
        return None
    wide = [
        ops.cast(x, INT32) if is_narrow else x for x, is_narrow in zip(inputs, narrow, strict=True)
    ]
    return ops.cast(Node(op, wide, node.attrs).outputs[0], node.outputs[0].dtype)
