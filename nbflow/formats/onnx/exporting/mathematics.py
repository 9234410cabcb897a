"""Rules for sorting, linear algebra, segments and special functions, where ONNX has the op."""

from __future__ import annotations

from nbflow.ir.graph import Rule

RULES: dict[str, Rule] = {
    "out_of_steps": lambda y, flag, report: flag,  # a model has no way to warn
}
