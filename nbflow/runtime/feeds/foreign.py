"""Other libraries' data as arrays of real numbers: lists, pandas, and anything with DLPack."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbflow.ir.errors import FeedError
from nbflow.ir.graph import Value
from nbflow.ir.messages import lines_of, name_of
from nbflow.ir.types import Array
from nbflow.runtime.feeds.names import note_columns

FILL_OR_DROP = "Fill the missing values in, or drop their rows."

_ENCODE = "Drop the column, or turn it into numbers: pd.to_numeric, pd.factorize, pd.get_dummies."
_CUDA_MEMORY = (2, 13)
"""DLPack's codes for a card's memory and for managed memory."""


def adopt(data: Any, tensor: Value | None = None) -> Array:
    """`data` as a NumPy array, or a CuPy array if it is on a card. Errors name `tensor`."""
    if isinstance(data, Value):
        raise refusal(tensor, "another tensor", "Feed numbers; nf.run fetches those of a tensor.")
    if hasattr(data, "iloc"):
        return _from_pandas(data, tensor)
    if isinstance(data, np.ndarray) and np.any(mask := getattr(data, "mask", False)):
        at = np.argwhere(mask)[0].tolist()
        raise refusal(tensor, f"a missing (masked) value at position {at}", FILL_OR_DROP)
    if hasattr(data, "detach"):  # PyTorch exports nothing that requires a gradient, or is bfloat16
        data = data.detach()
        data = data.float() if data.is_floating_point() and data.itemsize < 4 else data
    exports = hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray)
    if exports and data.__dlpack_device__()[0] in _CUDA_MEMORY:
        import cupy

        array = cupy.from_dlpack(data)
    elif exports and not hasattr(data, "__array__"):
        array = np.from_dlpack(data)
    else:
        array = _from_sequences(data, tensor)
    if array.dtype.kind not in "biuf":
        raise refusal(tensor, f"data of type {array.dtype}", "Feed real numbers.")
    return array


def on_host(array: Any) -> Array:
    """A NumPy or a CuPy array as a NumPy array."""
    return array.get() if hasattr(array, "get") else array


def refusal(tensor: Value | None, what: str, remedy: str) -> FeedError:
    """The error for data that `tensor` cannot hold."""
    if tensor is None:
        return FeedError(f"A feed holds real numbers, but was given {what}.\n{remedy}")
    return FeedError(
        f"{name_of(tensor)} holds {tensor.dtype}, but was given {what}.\n"
        f"{lines_of([tensor])}\n{remedy}"
    )


def _from_sequences(data: Any, tensor: Value | None) -> Array:
    try:
        array = np.asarray(data)
        if array.dtype == object:
            array = np.array(array.tolist())
    except ValueError:
        raise refusal(tensor, _uneven(data), "Pad the rows to one length.") from None
    if array.dtype.kind not in "OUS":
        return _with_all_digits(array, lambda: data) if isinstance(data, list | tuple) else array
    if not array.ndim and not isinstance(data, str):
        what = "None" if data is None else f"a {type(data).__name__}"
        sparse = hasattr(data, "toarray")
        raise refusal(tensor, what, "Use its .toarray()." if sparse else "Feed an array.")
    for at, element in np.ndenumerate(np.array(data, object)):
        where = f" at position {list(at)}" if at else ""
        if element is None:
            raise refusal(tensor, f"a missing value (None){where}", FILL_OR_DROP)
        if not _is_number(element):
            raise refusal(tensor, f"{_shown(element)}{where}", "Feed real numbers.")
    return _with_all_digits(array.astype(np.float64), lambda: data)  # such as a database's Decimal


def _with_all_digits(array: Array, originals: Callable[[], Any]) -> Array:
    """Mixed numbers as int64 if all are whole, and float64 would round some."""
    if array.dtype != np.float64 or not 2**53 <= np.abs(array).max(initial=0) <= 2**63:
        return array
    elements = np.array(originals(), object)
    whole = [int(element) for element in elements.flat]
    fits = all(n == x and -(2**63) <= n < 2**63 for n, x in zip(whole, elements.flat, strict=True))
    return np.array(whole, np.int64).reshape(array.shape) if fits else array


def _uneven(rows: Any) -> str:
    sizes = [len(row) if hasattr(row, "__len__") else 1 for row in rows]
    for number, size in enumerate(sizes):
        if size != sizes[0]:
            return f"rows of unequal length: {sizes[0]} in row 0, and {size} in row {number}"
    return "rows that differ in shape"


def _from_pandas(table: Any, tensor: Value | None) -> Array:
    """Column by column, since a frame of mixed types would otherwise become Python objects."""
    if table.ndim == 1:
        return _from_column(table, tensor)
    if tensor is not None:
        note_columns(tensor, table)
    columns = [_from_column(column, tensor) for _, column in table.items()]
    if not columns:
        return np.empty(table.shape)
    return _with_all_digits(np.stack(columns, 1), lambda: np.stack(columns, 1, dtype=object))


def _from_column(column: Any, tensor: Value | None) -> Array:
    def place(row: int) -> str:
        label = str(column.index[row])
        named = "" if column.name is None else f"column {column.name!r}, "
        return f"in {named}row {row}" + ("" if label == str(row) else f" (index {label})")

    if len(missing := np.flatnonzero(column.isna())):
        others = f", and {len(missing) - 1} more below it" if len(missing) > 1 else ""
        remedy = "Fill the missing values in with .fillna(), or drop their rows with .dropna()."
        raise refusal(tensor, f"a missing value {place(missing[0])}{others}", remedy)
    array = column.to_numpy()
    if array.dtype.kind in "biuf":
        return array
    if len(array) and isinstance(array[0], list | tuple | np.ndarray):
        return adopt(array.tolist(), tensor)
    # One stray word makes pandas read a whole column as text, so that word is the one to show.
    if (row := next(_odd_rows(array), None)) is not None:
        raise refusal(tensor, f"{_shown(column.iloc[row])} {place(row)}", _ENCODE)
    return adopt(array.tolist(), tensor)


def _odd_rows(array: Array) -> Iterator[int]:
    import pandas as pd

    if array.dtype == object:
        yield from np.flatnonzero(pd.isna(pd.to_numeric(array, errors="coerce"))).tolist()
    yield from (row for row, element in enumerate(array) if not _is_number(element))


def _is_number(element: Any) -> bool:
    real = isinstance(element, numbers.Number | np.bool_) and not isinstance(element, complex)
    return real and not isinstance(element, np.timedelta64)


def _shown(element: Any) -> str:
    if isinstance(element, str | bytes):
        return f"the text {element[:40]!r}"
    return f"the {type(element).__name__} {str(element)[:40]}"
