"""The forms of data that `fit` accepts: arrays of equal length, data sets, and iterables."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np

from nbflow.ir import dims, origin
from nbflow.ir.errors import FedShapeError, FeedError
from nbflow.ir.messages import lines_of, name_of
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor
from nbflow.runtime.feeds.conversion import adopt, as_feed, bind_sizes
from nbflow.runtime.feeds.foreign import FILL_OR_DROP, on_host, refusal
from nbflow.runtime.feeds.names import warn_if_misaligned
from nbflow.runtime.feeds.resident import Resident
from nbflow.train.data.names import ColumnNames, Fields

Columns = dict[Tensor, Any]
"""For each fed tensor, a NumPy array, a CuPy array or a `Resident`."""


class Table:
    """Arrays with one example in each row. They stay the caller's, and are only read.

    A `ready` batch is never cut, so its examples may lie along another axis, called "batch".
    """

    lazy = False
    """Whether `columns` only have the right shapes, and the rows are made when they are taken."""

    def __init__(
        self, data: Mapping[Any, Any], names: ColumnNames | None = None, *, ready: bool = False
    ) -> None:
        self.columns = as_columns(data, names)
        shapes = [x.shape for x in self.columns]
        axes = dims.batch_axes(shapes) if ready else [0] * len(shapes)
        self.rows = _common_length(self.columns, axes)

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
        first, last = min(batch_size, self.rows), self.rows % batch_size or batch_size
        for size in dict.fromkeys((first, last)):
            for x, column in self.columns.items():
                if dims.agree_shapes(x.shape[1:], column.shape[1:]) is None or not x.ndim:
                    bind_sizes([x], [column.shape])  # its error has the shape of the whole array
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


class Examples(Table):
    """A data set that gives one example for each index, such as PyTorch's or Hugging Face's."""

    lazy = True

    def __init__(self, dataset: Any, fields: Fields, first: Columns) -> None:
        self._dataset, self._fields, self.rows = dataset, fields, len(dataset)
        self.columns = {x: np.broadcast_to(0, (self.rows, *a.shape)) for x, a in first.items()}

    def take(self, rows: Array | slice) -> Columns:
        numbers = list(range(self.rows)[rows]) if isinstance(rows, slice) else rows.tolist()
        several = getattr(self._dataset, "__getitems__", None)
        examples = several(numbers) if several else [self._dataset[n] for n in numbers]
        columns = _stacked([self._fields.by_tensor(example) for example in examples])
        return {x: as_feed(x, column) for x, column in columns.items()}


class Batches:
    """An iterable of batches. If it gives single examples, they are put in batches of `size`."""

    def __init__(
        self, iterable: Iterable[Any], fields: Fields, size: int | None, names: ColumnNames
    ) -> None:
        self.iterable, self._fields, self._size, self._names = iterable, fields, size, names
        self.once = isinstance(iterable, Iterator)
        """Whether going through it uses it up."""
        self.length = _length_of(iterable)
        self._returned: list[Table] = []
        self._broken_by: str | None = None

    def starting_at(self, first: int) -> Iterator[Table]:
        """The batches from the one numbered `first`. A generator goes on where it was left."""
        while self._returned:
            yield self._returned.pop(0)
        yield from itertools.islice(self._tables(), 0 if self.once else first, None)

    def put_back(self, tables: list[Table]) -> None:
        """Keep batches that were taken and not used, if they could not be made again."""
        if self.once:
            self._returned[:0] = tables

    def _tables(self) -> Iterator[Table]:
        items = self._items()
        for number, item in enumerate(items):
            try:
                data = self._fields.by_tensor(item)
                if _is_example(data):
                    rest = itertools.islice(items, self._size and self._size - 1)
                    data = _stacked([data, *map(self._fields.by_tensor, rest)])
                    count = _length_of(self.iterable)
                    self.length = count and math.ceil(count / (self._size or count))
                table = Table(data, self._names, ready=True)
            except FeedError as error:
                raise type(error)(f"In batch {number}: {error}") from None
            yield table

    def _items(self) -> Iterator[Any]:
        items = iter(self.iterable)
        while True:
            try:
                item = next(items)
            except StopIteration:
                break
            except BaseException as error:
                self._broken_by = type(error).__name__ if self.once else None
                raise
            self._broken_by = None
            yield item
        if self._broken_by:
            raise FeedError(
                f"The generator was ended by a {self._broken_by}, and cannot go on. Nothing else "
                "is lost: pass resume a new generator for the batches that are left."
            )


def exhausted() -> FeedError:
    """The error for an iterable that has nothing left to give."""
    return FeedError(
        "The data is empty or exhausted, or would be after one epoch: a generator can be gone "
        "through only once.\nPass a list of batches, a DataLoader, or an object whose __iter__ "
        "starts afresh. For an endless generator, give steps= instead of epochs=."
    )


def as_data(
    data: Any, needed: Callable[[], Sequence[Tensor]], size: int | None, names: ColumnNames
) -> Table | Batches:
    """A user's data, for a model with the placeholders `needed()` and batches of `size`."""
    if isinstance(data, Mapping):
        if splits := [key for key, part in data.items() if hasattr(part, "column_names")]:
            raise FeedError(f"This data has several splits. Pass one, such as data[{splits[0]!r}].")
        warn_if_misaligned(data)
        return Table(data, names)
    listed, fields = isinstance(data, tuple | list), Fields(inputs := needed())
    first = data[0] if listed and data else data
    is_array = hasattr(first, "shape") and not hasattr(first, "column_names")
    indexed = hasattr(data, "__getitem__")
    if is_array or isinstance(data, str) or not (indexed or isinstance(data, Iterable)):
        raise FeedError(
            f"Data is a dict with placeholders as keys, a data set, or an iterable of batches, but "
            f"this is a {type(data).__name__}.\n  {origin.current()}\nWrite {usage(inputs)}."
        )
    by_index = listed or hasattr(data, "__getitems__") or not isinstance(data, Iterable)
    if indexed and by_index and _length_of(data):
        with suppress(FeedError):  # `Batches` raises it again, with its place
            if _is_example(example := fields.by_tensor(data[0])):
                return Examples(data, fields, as_columns(example))
    return Batches(data, fields, size, names)


def usage(inputs: Sequence[Tensor]) -> str:
    """Data for these placeholders, as a user would write it: `{x: inputs, y: targets}`."""
    words = ["inputs", "targets"] if len(inputs) == 2 else ["array"] * len(inputs)
    pairs = (f"{name_of(x).removeprefix('the ')}: {w}" for x, w in zip(inputs, words, strict=True))
    return "{" + ", ".join(pairs) + "}"


def as_columns(data: Mapping[Any, Any], names: ColumnNames | None = None) -> Columns:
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
        array = adopt(given if names is None else names.aligned(x, given), x)
        safe = x.dtype.kind == "f" or np.can_cast(array.dtype, x.dtype)
        columns[x] = array if safe else as_feed(x, array)
    return columns


def place_in_rows(row: int, rest: Array) -> str:
    """Such as `row 7, column 2`."""
    if len(rest) == 1:
        return f"row {row}, column {rest[0]}"
    return f"row {row}" + (f", at {rest.tolist()}" if len(rest) else "")


def _length_of(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # a DataLoader has a __len__ even if its data set has none
        return None


def _is_example(data: Mapping[Any, Any]) -> bool:
    """Whether it lacks the axis of rows."""
    if not data or not all(isinstance(x, Tensor) and x.ndim for x in data):
        return False
    ranks = [len(a.shape if hasattr(a, "shape") else adopt(a, x).shape) for x, a in data.items()]
    return 0 in ranks or ranks == [x.ndim - 1 for x in data]


def _stacked(examples: Sequence[Mapping[Tensor, Any]]) -> Columns:
    return {x: adopt([on_host(adopt(e[x], x)) for e in examples], x) for x in examples[0]}


def _common_length(columns: Columns, axes: Sequence[int]) -> int:
    if not columns:
        raise FeedError("The data is an empty dict. Give {x: array}, or leave the data out.")
    lengths = {
        x: column.shape[min(axis, len(column.shape) - 1)] if column.shape else None
        for (x, column), axis in zip(columns.items(), axes, strict=True)
    }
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
