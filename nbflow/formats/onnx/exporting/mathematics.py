"""ONNX export rules for sorting, determinants, segments and `logaddexp`."""

from __future__ import annotations

from nbflow import ops
from nbflow.formats.onnx.exporting.natives import integers, native
from nbflow.ir.dims import Dim
from nbflow.ir.graph import Rule
from nbflow.ir.types import BOOL, INT32, UINT8
from nbflow.ops.algebra.segments import lowest
from nbflow.ops.core.tensor import Tensor


def _logaddexp(y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return ops.maximum(a, b) + ops.log1p(ops.exp(-ops.where(ops.equal(a, b), 0, abs(a - b))))


def _argsort(y: Tensor, x: Tensor) -> Tensor:
    keys = ops.cast(x, INT32) if x.dtype in (BOOL, UINT8) else x
    return native("TopK", y.type, keys, integers(x.shape[-1:]), largest=0)


def _segment_max(y: Tensor, rows: Tensor, ids: Tensor, *, segments: Dim) -> Tensor:
    at = ops.broadcast_to(ops.expand_dims(ids, 1), rows.shape)
    table = ops.full(y.shape, lowest(y.dtype), y.dtype)
    return native("ScatterElements", y.type, table, at, rows, reduction="max")


RULES: dict[str, Rule] = {
    "argsort": _argsort,
    "det": lambda y, a: native("Det", y.type, a),
    "logaddexp": _logaddexp,
    "out_of_steps": lambda y, flag, report: flag,  # a model has no way to warn
    "segment_max": _segment_max,
}
