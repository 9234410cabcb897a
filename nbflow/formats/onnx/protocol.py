"""What import and export share: the element types, and the error for what does not carry over."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from onnx import TensorProto, helper

from nbflow.ir.errors import FormatError
from nbflow.ir.types import DTYPES, DType

T = TypeVar("T")

ELEMENT_TYPES: dict[DType, int] = {d: helper.np_dtype_to_tensor_dtype(d) for d in DTYPES}
_DTYPES = {number: dtype for dtype, number in ELEMENT_TYPES.items()}

TRAINABLE = "nbflow.trainable"
"""The metadata key under which an exported tensor says "True", "False" or "constant"."""


class UnsupportedError(FormatError, NotImplementedError):
    """A model or a graph is sound, but the other side has no way to say it."""


def dtype_of(element_type: int) -> DType:
    """The nbflow type for one of ONNX's `TensorProto.DataType`."""
    if element_type not in _DTYPES:
        raise UnsupportedError(
            f"the element type {TensorProto.DataType.Name(element_type).lower()} is unsupported; "
            f"nbflow has {', '.join(map(str, DTYPES))}"
        )
    return _DTYPES[element_type]


def chosen(what: str, name: str, choices: Mapping[str, T]) -> T:
    """What `choices` has under `name`. Later opsets add names, so another one is unsupported."""
    if name not in choices:
        raise UnsupportedError(
            f"the {what} {name!r} is unsupported; nbflow has {', '.join(choices)}"
        )
    return choices[name]
