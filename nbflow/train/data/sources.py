"""The sources of batches: whole arrays, streamed rows, a copy on the device, or an iterable."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Generator, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from nbflow import ops
from nbflow.compiler.padding.masks import zero_padded
from nbflow.ir import origin
from nbflow.ir.graph import Value
from nbflow.ir.messages import name_of
from nbflow.ir.traversal import RewriteRule, rebuild, rewrite
from nbflow.ir.types import INT64, Array, DType
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.ops.shapes.gather_scatter import gather_op
from nbflow.ops.shapes.slicing import slice_along
from nbflow.runtime.feeds.conversion import as_array, as_feed, deliver
from nbflow.runtime.feeds.resident import Resident
from nbflow.runtime.session import Session
from nbflow.runtime.size_history import FitHistory
from nbflow.runtime.step import Step
from nbflow.support import trees
from nbflow.train.data.forms import Batches, Columns, Table, exhausted

_PREFETCH_BYTES = 4 << 20
_MOST_TO_COPY = 1 << 30
"""A copy is converted in the host's memory, which a larger memory map should be kept out of."""

_FEW_ROWS = 1 << 14
"""A copy with room for more is not used for under a quarter of them: each pass orders them all."""


class Batch(NamedTuple):
    """The feeds of a step, which hold `size` rows."""

    size: int
    feeds: Columns
    steps: float = 1
    """How many steps in a row take these same feeds."""
    parts: Sequence[Batch] = ()
    """For a step that accumulates, the batches that it is made of."""


class Source:
    """Gives the feeds of each step of a pass. This base class gives all its data in one batch.

    With `copy`, that batch is put on the device for the passes to come.
    """

    length: int | None = 1
    """How many batches a pass has."""
    usual_size = 0
    """A smaller batch is the short last one."""
    layout: Hashable = None
    """Sources with equal layouts can share compiled steps."""
    iterated = False
    """Whether the user makes the batches."""
    block = 1
    """How many steps the loop has found that it may queue. A source that is kept remembers it."""

    def __init__(
        self, session: Session, table: Table | None, whole: Columns, copy: bool = False
    ) -> None:
        self.session, self.table, self.whole, self._copy = session, table, whole, copy
        self.replacements: dict[Value, Value] = {}
        """What a step's graph reads in the place of each fed tensor."""
        self.updates: dict[Variable, Tensor] = {}
        self._batch: Batch | None = None

    @property
    def batched(self) -> list[Tensor]:
        """The tensors that are fed rows. An iterable's are not known beforehand."""
        return list(self.table.columns) if self.table else []

    def batches(self, order: Array | None, first: int) -> Generator[Batch, None, None]:
        """A pass through the rows in `order`, or as they are, from the batch numbered `first`."""
        if self._batch is None:
            columns = self.table.columns if self.table else {}
            columns = {**put_all(self.session, columns)} if self._copy else columns
            self._batch = Batch(self.table.rows if self.table else 1, self.whole | columns)
        yield from [self._batch][first:]

    def compile(
        self,
        fetches: Any,
        updates: dict[Variable, Tensor],
        clock: Variable | None,
        training: bool,
        rule: RewriteRule = rebuild,
    ) -> Step:
        """A step that reads from this source, and moves it on unless it leaves `clock` as it is."""
        leaves, structure = trees.flatten((fetches, updates))
        kept: dict[Value, Value] = {x: x for x in [*self.whole, *self.batched]}
        fetches, updates = trees.unflatten(
            structure, rewrite(leaves, rule, kept | self.replacements)
        )
        if clock is None or updates.get(clock) is not clock:
            updates |= self.updates
        step = self.session.compile(fetches, updates=updates, training=training, clock=clock)
        step.warns_if_stale = False  # the trainer does, once a call
        return step

    def sizes(self, fed: Sequence[Tensor], saved: Any = None) -> FitHistory:
        """A record of the sizes of `fed`, by which a short batch needs no plan of its own."""
        if not (self.table and self.usual_size):
            return FitHistory(fed, short=self.iterated, saved=saved)
        last = self.table.rows % self.usual_size
        return FitHistory(fed, short=last > 0, rows=self.usual_size, last=last)

    def replay(self, rows: Array | slice, feeds: Columns) -> dict[Tensor, Array]:
        """On the host, the data of a step that took these `rows` and had these `feeds`."""
        return {x: _on_host(self.session, x, data) for x, data in feeds.items()}

    def put_back(self, batches: Sequence[Batch]) -> None:
        """These were taken, but no step on them was committed."""

    def close(self, keep: bool) -> None:
        """Let go of the data. With `keep`, what is cheap to hold may wait for the next fit."""
        self.table, self.whole, self._batch = None, {}, None


class Streamed(Source):
    """Rows are gathered on the host, a few megabytes ahead, by another thread."""

    def __init__(self, session: Session, table: Table, whole: Columns, size: int) -> None:
        super().__init__(session, table, whole)
        self.length, self.usual_size = math.ceil(table.rows / size), size

    def batches(self, order: Array | None, first: int) -> Generator[Batch, None, None]:
        table, size = self.table, self.usual_size
        assert table
        fitting = _PREFETCH_BYTES * table.rows // (size * table.nbytes or 1)
        span = size * (1 if table.lazy else max(1, fitting))

        def read(start: int) -> Columns:
            part = slice(start, start + span)
            return table.take(part if order is None else order[part])

        with ThreadPoolExecutor(1, "nbflow-prefetch") as reader:
            ahead = None
            for start in range(first * size, table.rows, span):
                chunk = ahead.result() if ahead else read(start)
                ahead = reader.submit(read, start + span) if start + span < table.rows else None
                count = min(span, table.rows - start)
                for at in range(0, count, size):
                    feeds = {x: rows[at : at + size] for x, rows in chunk.items()}
                    yield Batch(min(size, count - at), self.whole | feeds)


class OnDevice(Source):
    """Batches are gathered from a copy on the device, so the host has nothing to send.

    A batch is a variable that the step before it has filled, as are the row numbers of the next.
    That keeps both gathers off a GPU's critical path, and an aborted step does not move on.
    A short batch is filled up with the row number -1, which gives zeros. The copy has room for
    `capacity` rows, so that the data of a later fit may be longer.
    """

    def __init__(
        self, session: Session, table: Table, whole: Columns, size: int, capacity: int
    ) -> None:
        super().__init__(session, table, whole)
        self.length, length = math.ceil(table.rows / size), math.ceil(capacity / size)
        self.usual_size, self.layout, self.capacity = size, object(), capacity
        self._made_here = not any(isinstance(c, Resident) for c in table.columns.values())
        if capacity == table.rows:
            self._stores = put_all(session, table.columns)
        else:
            shapes = {x: (capacity, *column.shape[1:]) for x, column in table.columns.items()}
            self._stores = put_all(session, {x: np.zeros(s, x.dtype) for x, s in shapes.items()})
            self.refill(table, whole, size)
        self._order, self._rows, self._next = (
            ops.variable(np.zeros(shape, INT64), INT64, name, trainable=False)
            for name, shape in (("order", (length + 2, size)), ("rows", size), ("next_batch", ()))
        )
        self.updates = {self._rows: gather_op(self._order, self._next), self._next: self._next + 1}
        for x, store in self._stores.items():
            with origin.within(device=store.variable.node.origin.device):
                empty = np.zeros((size, *store.shape[1:]), x.dtype)
                batch = ops.variable(empty, x.dtype, "batch", trainable=False)
                batch.label = f"a batch of {name_of(x)}"
                is_row = ops.expand_dims(self._rows >= 0, range(1, batch.ndim))
                rows = gather_op(store.variable, self._rows)
                self.updates[batch] = ops.where(is_row, rows, ops.zeros((), x.dtype))
                self.replacements[x] = zero_padded(slice_along(batch, 0, 0, x.shape[0]))
                self.replacements[x].label = x.label or batch.label
        self._advance = session.compile([], updates=self.updates)
        self._advance.warns_if_stale = False

    def refill(self, table: Table, whole: Columns, size: int) -> bool:
        """Take other data with rows of the same shapes, so that nothing is compiled again."""
        stores, columns, rows = self._stores, table.columns, table.rows
        shapes = [[(x, data.shape[1:]) for x, data in part.items()] for part in (stores, columns)]
        fits = size < rows <= self.capacity <= max(4 * rows, _FEW_ROWS)
        if size != self.usual_size or shapes[0] != shapes[1] or table.lazy or not fits:
            return False
        for x, data in columns.items():
            if data is not stores[x] and (isinstance(data, Resident) or not self._made_here):
                return False
        _idle.discard(self)
        with self.session.lock:
            self.session.synchronize()
            for x, store in stores.items() if self._made_here else ():
                home = self.session.buffer_of(store)
                deliver(home.device.backend, home.array[:rows], as_feed(x, columns[x]))
        self.table, self.whole, self.length = table, whole, math.ceil(rows / size)
        return True

    def batches(self, order: Array | None, first: int) -> Generator[Batch, None, None]:
        assert self.table and self.length
        rows, size = self.table.rows, self.usual_size
        numbers = np.full(self._order.sizes, -1, INT64)
        numbers.reshape(-1)[:rows] = np.arange(rows) if order is None else order
        self.session.write(
            {self._order: numbers, self._rows: numbers[first], self._next: first + 1}
        )
        self._advance()
        if first < rows // size:
            yield self._sized(size)._replace(steps=rows // size - first)
        if rows % size and first < self.length:
            yield self._sized(rows % size)

    def replay(self, rows: Array | slice, feeds: Columns) -> dict[Tensor, Array]:
        assert self.table
        columns = self.table.columns.items()
        batch = {x: _on_host(self.session, x, data, rows) for x, data in columns}
        return super().replay(rows, self.whole) | batch

    def close(self, keep: bool) -> None:
        super().close(keep)
        limit = self.session.devices[0].memory_limit_bytes if keep else 0
        if sum(store.nbytes for store in self._stores.values()) < limit // 8:
            _idle.add(self)
        else:
            _idle.discard(self)
            self._stores = {}

    def _sized(self, size: int) -> Batch:
        """The graph no longer reads the fed tensors. These feeds only give their dims a size."""
        shapes = {x: _blank((size, *data.shape[1:]), x.dtype) for x, data in self._stores.items()}
        return Batch(size, self.whole | shapes)


class Iterated(Source):
    """The user's own batches, made in the thread that called `fit` or that trains."""

    iterated = True

    def __init__(self, session: Session, batches: Batches, whole: Columns) -> None:
        super().__init__(session, None, whole)
        self.length, self._batches = batches.length, batches

    def batches(self, order: Array | None, first: int) -> Generator[Batch, None, None]:
        empty = not first
        for table in self._batches.starting_at(first):
            self.length, empty = self._batches.length, False
            yield Batch(table.rows, self.whole | table.columns)
        if empty:
            raise exhausted()

    def put_back(self, batches: Sequence[Batch]) -> None:
        own = ({x: data for x, data in b.feeds.items() if x not in self.whole} for b in batches)
        self._batches.put_back([Table(columns, ready=True) for columns in own])


class Grouped(Source):
    """Batches in groups of `count`, for steps that accumulate. A pass may end in a short one."""

    def __init__(
        self,
        session: Session,
        data: Table | Batches | None,
        whole: Columns,
        size: int | None,
        count: int,
    ) -> None:
        if isinstance(data, Table) and any(isinstance(c, Resident) for c in data.columns.values()):
            data = Table({x: _on_host(session, x, column) for x, column in data.columns.items()})
        single = not (isinstance(data, Table) and size and size < data.rows)
        self._source, self._count = open_source(session, data, whole, size, copy=single), count
        super().__init__(session, self._source.table, whole)
        self.iterated, self.usual_size = self._source.iterated, self._source.usual_size
        self._note_length()

    def batches(self, order: Array | None, first: int) -> Generator[Batch, None, None]:
        with closing(self._source.batches(order, first * self._count)) as batches:
            while parts := [self._kept(batch) for batch in itertools.islice(batches, self._count)]:
                self._note_length()
                size = sum(part.size for part in parts)
                if not (self.table or self.iterated):  # without data, only the random draws differ
                    parts *= self._count
                yield Batch(size, {}, parts=parts)

    def put_back(self, batches: Sequence[Batch]) -> None:
        self._source.put_back([part for batch in batches for part in batch.parts])

    def close(self, keep: bool) -> None:
        super().close(keep)
        self._source.close(keep)

    def _note_length(self) -> None:
        self.length = self._source.length and math.ceil(self._source.length / self._count)

    def _kept(self, batch: Batch) -> Batch:
        """An iterable may fill the same arrays again for its next batch."""
        if not self.iterated:
            return batch
        feeds = batch.feeds.items()
        return batch._replace(
            feeds={x: a if isinstance(a, Resident) else a.copy() for x, a in feeds}
        )


_idle: weakref.WeakSet[OnDevice] = weakref.WeakSet()
"""The sources whose copies wait on a device, until their trainer or another starts a fit."""


def open_source(
    session: Session,
    data: Table | Batches | None,
    whole: Columns,
    size: int | None,
    copy: bool,
    capacity: int = 0,
) -> Source:
    """A source of batches of `size` rows. With `copy`, the data goes to the device if it fits.

    `capacity` is that of the copy which it replaces. If the data has outgrown it, it doubles.
    """
    if isinstance(data, Batches):
        return Iterated(session, data, whole)
    if data is None or size is None or size >= data.rows:
        table = Table(data.take(slice(None))) if data and data.lazy else data
        return Source(session, table, whole, copy)
    if any(isinstance(column, Resident) for column in data.columns.values()):
        return OnDevice(session, data, whole, size, data.rows)
    room = min(session.devices[0].room // 3, _MOST_TO_COPY) if copy and not data.lazy else -1
    if data.nbytes > room:
        return Streamed(session, data, whole, size)
    doubles = capacity < data.rows < 2 * capacity and 2 * data.nbytes <= room
    return OnDevice(session, data, whole, size, 2 * capacity if doubles else data.rows)


def drop_idle(session: Session) -> None:
    """Free the copies that earlier fits have left on this session's devices."""
    for source in [source for source in _idle if source.session is session]:
        source.close(keep=False)


@functools.lru_cache(64)
def _blank(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros that take no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _on_host(session: Session, x: Tensor, data: Any, rows: Array | slice = slice(None)) -> Array:
    array = session.read([data.variable])[0] if isinstance(data, Resident) else data
    return as_array(x, array[rows] if array.ndim else array)


def put_all(session: Session, columns: Columns) -> dict[Tensor, Resident]:
    """The same data on the device, in the types of its tensors."""
    return {
        x: session.converted(c, x) if isinstance(c, Resident) else session.put(as_feed(x, c))
        for x, c in columns.items()
    }
