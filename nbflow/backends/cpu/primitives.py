"""Printing the scalar primitives as LLVM instructions, on scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Callable

from nbflow.backends.cpu.llvm_text import FunctionText, Reg, literal, suffix, type_name
from nbflow.backends.cpu.vector_math import EXPANSIONS
from nbflow.compiler.kernels.kernel import in_order
from nbflow.ir.scalar import Scalar
from nbflow.ir.types import FLOAT32, DType

# For floats, for signed integers, and for unsigned integers and bools.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
}

_INTRINSICS = {
    "fma": "fmuladd",
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "round": "rint",
    "sin": "sin",
    "cos": "cos",
    "pow": "pow",
}


def primitive(text: FunctionText, code: Scalar, args: list[Reg]) -> Reg:
    """Print one primitive. If any argument is a vector, the result is one."""
    op, dtype = code.op, code.dtype
    if op == "const":
        return literal(code.payload, dtype)
    if op == "register":
        return code.payload
    if op in EXPANSIONS and (expanded := EXPANSIONS[op](*map(_wrap, args))) is not None:
        return _evaluate(text, expanded)
    lanes = max(arg.lanes for arg in args)
    args = [text.splat(arg, lanes) for arg in args]
    if op in _INSTRUCTIONS:
        instruction = _INSTRUCTIONS[op][{"f": 0, "i": 1}.get(args[0].dtype.kind, 2)]
        expression = f"{instruction} {args[0]}, {args[1].text}"
    elif op in _INTRINSICS:
        expression = text.call(args[0].type, f"llvm.{_INTRINSICS[op]}.{suffix(args[0])}", *args)
    elif op == "neg":
        zero_minus = f"sub {args[0].type} zeroinitializer, {args[0].text}"
        expression = f"fneg {args[0]}" if dtype.kind == "f" else zero_minus
    elif op == "select":
        expression = "select " + ", ".join(map(str, args))
    elif op == "bitcast":
        expression = f"bitcast {args[0]} to {type_name(dtype, lanes)}"
    elif op == "cast":
        return convert(text, args[0], dtype)
    else:
        return _lane_by_lane(text, op + "f" * (dtype == FLOAT32), args)
    return text.value(expression, dtype, lanes)


def calls_library(code: Scalar) -> bool:
    """Whether a primitive is a call of the C library for each lane, and so far slower than most."""
    if code.op in ("sin", "cos", "erf"):
        return code.dtype != FLOAT32
    return code.op in ("pow", "rem", "atan2") and code.dtype.kind == "f"


def compute(text: FunctionText, formula: Callable[..., Scalar], *args: Reg) -> Reg:
    """Print a Python function of scalars, applied to registers."""
    return _evaluate(text, formula(*map(_wrap, args)))


def convert(text: FunctionText, x: Reg, dtype: DType) -> Reg:
    """`x` as the same number in another type, which is not bool."""
    source, target = x.dtype, type_name(dtype, x.lanes)
    if x.type == target:
        return x._replace(dtype=dtype)
    if source.kind == "f" and dtype.kind != "f":
        # Without `freeze`, a float out of range would let LLVM drop the clamp on an index.
        whole = text.pure(f"{'fptosi' if dtype.kind == 'i' else 'fptoui'} {x} to {target}")
        return text.value(f"freeze {target} {whole}", dtype, x.lanes)
    if source.kind == "f":
        instruction = "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
    elif dtype.kind == "f":
        instruction = "sitofp" if source.kind == "i" else "uitofp"
    elif dtype.itemsize < source.itemsize:
        instruction = "trunc"
    else:
        instruction = "sext" if source.kind == "i" else "zext"
    return text.value(f"{instruction} {x} to {target}", dtype, x.lanes)


def _wrap(register: Reg) -> Scalar:
    return Scalar("register", register.dtype, (), register)


def _evaluate(text: FunctionText, root: Scalar) -> Reg:
    values: dict[Scalar, Reg] = {}
    for code in in_order([root]):
        values[code] = primitive(text, code, [values[arg] for arg in code.args])
    return values[root]


def _lane_by_lane(text: FunctionText, function: str, args: list[Reg]) -> Reg:
    """Call the C library."""
    dtype, lanes = args[0].dtype, args[0].lanes
    if lanes == 1:
        return text.value(text.call(type_name(dtype), function, *args), dtype)
    result = Reg("poison", dtype, lanes)
    for lane in range(lanes):
        elements = [text.value(f"extractelement {arg}, i32 {lane}", dtype) for arg in args]
        element = _lane_by_lane(text, function, elements)
        result = text.value(f"insertelement {result}, {element}, i32 {lane}", dtype, lanes)
    return result
