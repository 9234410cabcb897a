"""Element types, and the type of a tensor."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from nbflow.ir.dims import Shape
from nbflow.ir.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
UINT8: DType = np.dtype("uint8")
BOOL: DType = np.dtype("bool")
DTYPES = (FLOAT32, FLOAT64, INT32, INT64, UINT8, BOOL)

UINT32: DType = np.dtype("uint32")
"""Exists only inside kernels, for hashing."""


class Type(NamedTuple):
    """What is known about a tensor before it has a value."""

    shape: Shape
    dtype: DType

    def __call__(self, *dtype: Any) -> NoReturn:
        raise DTypeError('x.type only describes a tensor. To convert, write x.astype("float32").')


_default_float = FLOAT32


def default_float() -> DType:
    """The type of floats that are given without one."""
    return _default_float


def set_default_float(dtype: Any) -> None:
    """Make "float32" or "float64" the float type of everything built from now on.

    >>> nf.set_default_float("float64")
    >>> nf.ones(2).dtype
    dtype('float64')
    >>> nf.set_default_float("float32")
    """
    global _default_float
    chosen = as_dtype(dtype)
    if chosen.kind != "f":
        raise DTypeError(f'The default float is "float32" or "float64", not {chosen}.')
    _default_float = chosen


def as_dtype(dtype: Any) -> DType:
    """One of nbflow's element types. `None` and Python's `float` mean the default float."""
    if dtype is None or dtype is float:
        return _default_float
    try:
        return DTYPES[DTYPES.index(np.dtype(dtype).newbyteorder("="))]
    except (TypeError, ValueError):
        known = ", ".join(map(str, DTYPES))
        shape = " A shape is one tuple, such as (2, 3)." if isinstance(dtype, int) else ""
        raise DTypeError(f"{dtype!r} is not an element type. Use one of {known}.{shape}") from None


def nearest_dtype(dtype: DType) -> DType:
    """The element type for NumPy data that was given without one."""
    if dtype.kind == "f":
        return _default_float
    if dtype.kind not in "biu":
        raise DTypeError(f"A tensor holds real numbers or bools, but this data is {dtype}.")
    return next((t for t in (BOOL, UINT8, INT32) if np.can_cast(dtype, t)), INT64)
