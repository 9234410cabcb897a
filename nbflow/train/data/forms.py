"""The forms of data that `fit` accepts: arrays of equal length, and iterables of batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from nbflow.ir.errors import FedShapeError, FeedError
from nbflow.ir.messages import lines_of, name_of
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor
from nbflow.runtime.feeds.conversion import adopt, as_feed, bind_sizes
from nbflow.runtime.feeds.foreign import FILL_OR_DROP, on_host, refusal
from nbflow.runtime.feeds.resident import Resident

Columns = dict[Tensor, Any]
"""For each fed tensor, a NumPy array, a CuPy array or a `Resident`."""


class Table:
    """Arrays with one example in each row. They stay the caller's, and are only read."""

    def __init__(self, data: Mapping[Any, Any]) -> None:
        self.columns = as_columns(data)
        self.rows = _common_length(self.columns)

    @property
    def nbytes(self) -> int:
        """What it would take on a device."""
        absent = ((x, c) for x, c in self.columns.items() if not isinstance(c, Resident))
        return sum(column.size * x.dtype.itemsize for x, column in absent)

    def take(self, rows: Array | slice) -> Columns:
        """Some rows, in the types of their tensors."""
        return {x: as_feed(x, column[rows]) for x, column in self.columns.items()}

    def check(self, batch_size: int) -> None:
        """Refuse now what would fail at the first batch or at the last."""
        for size in (min(batch_size, self.rows), self.rows % batch_size or batch_size):
            for x, column in self.columns.items():
                if x.ndim != len(column.shape):
                    bind_sizes([x], [column.shape])
                if isinstance(fixed := x.shape[0], int) and fixed != size:
                    raise FedShapeError(
                        f"{name_of(x)} takes exactly {fixed} rows, but {self.rows} rows in batches "
                        f"of {batch_size} give one of {size}.\n{lines_of([x])}\n"
                        'Name its first dim, as in nf.placeholder(("batch", ...)).'
                    )
            bind_sizes(list(self.columns), [(size, *c.shape[1:]) for c in self.columns.values()])

    def refuse_missing(self) -> None:
        """Raise if an array holds NaN. That takes a pass over it, so it waits for a symptom."""
        for x, column in self.columns.items():
            for start in range(0, 0 if isinstance(column, Resident) else self.rows, 4096):
                if len(found := np.argwhere(np.isnan(on_host(column[start : start + 4096])))):
                    where = place_in_rows(start + found[0][0], found[0][1:])
                    raise refusal(x, f"a missing value (NaN) in {where}", FILL_OR_DROP)


class Batches:
    """An iterable of dicts, by tensor or by name, or of tuples in the order of `inputs`."""

    def __init__(self, iterable: Iterable[Any], inputs: Sequence[Tensor]) -> None:
        self._iterable, self._inputs = iterable, inputs
        self.once = isinstance(iterable, Iterator)
        """Whether going through it uses it up."""
        try:
            self.length = len(iterable) if isinstance(iterable, Sized) else None
        except TypeError:  # a DataLoader has a __len__ even if its data set has none
            self.length = None

    def __iter__(self) -> Iterator[Table]:
        for number, batch in enumerate(self._iterable):
            try:
                table = Table(self._by_tensor(batch))
            except FeedError as error:
                raise type(error)(f"In batch {number}: {error}") from None
            yield table

    def _by_tensor(self, batch: Any) -> Mapping[Any, Any]:
        if isinstance(batch, Mapping):
            if all(isinstance(key, Tensor) for key in batch):
                return batch
            named = {x: batch[name_of(x)] for x in self._inputs if name_of(x) in batch}
            return named or batch
        parts = batch if isinstance(batch, tuple | list) else [batch]
        if len(parts) > len(self._inputs):
            raise FeedError(
                f"There are {len(parts)} arrays for {len(self._inputs)} placeholders.\n"
                f"{lines_of(self._inputs)}\nYield dicts such as {{x: images, y: labels}}."
            )
        return dict(zip(self._inputs, parts, strict=False))


def exhausted() -> FeedError:
    """The error for an iterable that has nothing left to give."""
    return FeedError(
        "The data is empty or exhausted, or would be after one epoch: a generator can be gone "
        "through only once.\nPass a list of batches, a DataLoader, or an object whose __iter__ "
        "starts afresh. For an endless generator, give steps= instead of epochs=."
    )


def as_data(data: Any, inputs: Sequence[Tensor]) -> Table | Batches:
    """What a user gave as data, for a model with these placeholders."""
    if isinstance(data, Mapping):
        return Table(data)
    first = data[0] if isinstance(data, tuple | list) and data else data
    iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if hasattr(first, "shape") or isinstance(data, str) or not iterable:
        raise FeedError(
            f"Data is a dict such as {{x: inputs, y: targets}} with placeholders as keys, or an "
            f"iterable of such batches, but this is a {type(data).__name__}."
        )
    return Batches(data, inputs)


def as_columns(data: Mapping[Any, Any]) -> Columns:
    """Checked arrays. A conversion that cannot fail waits, so a memory map is not read whole."""
    if not isinstance(data, Mapping):
        raise FeedError(f"Feeds are a dict such as {{x: array}}, not a {type(data).__name__}.")
    columns: Columns = {}
    for x, given in data.items():
        if not isinstance(x, Tensor):
            raise FeedError(
                f"The keys of the data are tensors, but one is {x!r}. Write {{x: array}}, with the "
                "placeholder itself as the key."
            )
        if isinstance(given, Resident):
            columns[x] = given
            continue
        array = adopt(given, x)
        safe = x.dtype.kind == "f" or np.can_cast(array.dtype, x.dtype)
        columns[x] = array if safe else as_feed(x, array)
    return columns


def place_in_rows(row: int, rest: Array) -> str:
    """Such as `row 7, column 2`."""
    if len(rest) == 1:
        return f"row {row}, column {rest[0]}"
    return f"row {row}" + (f", at {rest.tolist()}" if len(rest) else "")


def _common_length(columns: Columns) -> int:
    if not columns:
        raise FeedError("The data is an empty dict. Give {x: array}, or leave the data out.")
    lengths = {x: column.shape[0] if column.shape else None for x, column in columns.items()}
    rows, *others = set(lengths.values())
    if others or rows is None:
        facts = (
            f"{name_of(x)} " + ("is one number" if n is None else f"has {n} rows")
            for x, n in lengths.items()
        )
        raise FedShapeError(
            f"The arrays of the data need the same length, but {' and '.join(facts)}.\n"
            f"{lines_of(list(columns))}\nGive one row for each example. What goes whole into "
            "every step belongs in feeds=."
        )
    if not rows:
        raise FeedError("The data has no rows.")
    return rows
