"""The scalar primitives as CUDA C expressions."""

from __future__ import annotations

from nbflow.backends.cuda.codegen.c_text import C_TYPES, call, instance, literal
from nbflow.ir.scalar import Scalar
from nbflow.ir.types import FLOAT32, INT32, INT64

_EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "rem": "{} % {}",
    "neg": "-{}",
    "fma": "{} * {} + {}",
    "min": "minimum({}, {})",
    "max": "maximum({}, {})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shl": "{} << {}",
    "shr": "{} >> {}",
    "narrow": "narrow({})",
    "select": "{} ? {} : {}",
}

_SAME_NAME = ("fma", "sqrt", "floor", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")
_FLOAT_FUNCTIONS = {"abs": "fabs", "rem": "fmod", "round": "rint"} | {
    name: name for name in (*_SAME_NAME, "pow", "atan2")
}

# Integers wrap round, as in NumPy. C promises that only for unsigned ones.
_WRAPPING = ("add", "sub", "mul", "neg", "fma", "shl")
_UNSIGNED = {INT32: "uint32", INT64: "uint64"}


def primitive(code: Scalar, args: list[str]) -> str:
    """One primitive on named values. The result still has to be assigned to its type."""
    op, dtype = code.op, code.dtype
    if op == "const":
        return literal(code.payload, dtype)
    if op == "bitcast":
        return call(instance("same_bits", C_TYPES[dtype]), *args)
    if op == "cast":
        # A plain cast of a float out of range would let the compiler drop the clamp on an index.
        truncates = code.args[0].dtype.kind == "f" and dtype.kind != "f"
        return call("whole_part", *args) if truncates else args[0]
    if dtype.kind == "f" and op in _FLOAT_FUNCTIONS:
        return call(_FLOAT_FUNCTIONS[op] + "f" * (dtype == FLOAT32), *args)
    if dtype in _UNSIGNED and op in _WRAPPING:
        args = [f"({_UNSIGNED[dtype]}){arg}" for arg in args]
    return _EXPRESSIONS[op].format(*args)


def accumulated(reduction: Scalar, total: str, args: list[str]) -> str:
    """The running `total` of a `reduce`, with one more element, or another total, taken in."""
    op = {"dot": "fma" if len(args) > 1 else "add"}.get(reduction.payload, reduction.payload)
    return primitive(Scalar(op, reduction.dtype), [*args[:2], total])
