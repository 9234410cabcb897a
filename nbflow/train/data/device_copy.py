"""A copy of a fit's arrays on a device, which later fits fill again.

On a GPU, sending a data set can take as long as an epoch of a small model. So the copy can be
filled while its first pass runs: the rows are stored in the order of that pass, and each part is
sent while the card works on the part before.
"""

from __future__ import annotations

import numpy as np

from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor
from nbflow.runtime.feeds.conversion import as_feed, deliver
from nbflow.runtime.feeds.resident import Resident
from nbflow.runtime.session import Session
from nbflow.train.data.forms import Columns, Table

_FIRST_PART, _LARGEST_PART = 4 << 20, 32 << 20
"""Bytes. Parts double from the one to the other. A column within the first is sent whole."""


class DeviceCopy:
    """`stores` holds each column of a table."""

    def __init__(self, session: Session, table: Table) -> None:
        self._session, self._rows = session, table.rows
        self.stores = put_all(session, table.columns)
        self._made_here = not any(isinstance(c, Resident) for c in table.columns.values())
        self._unsent: dict[Tensor, Array] = {}
        self._sent = table.rows
        """How many rows are there, from the start of the stores."""
        self._order: Array | None = None
        """The table's rows as they are stored, unless that is in their own order."""
        self._places: Array | None = None
        """The reverse: where each of the table's rows is stored."""

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self.stores.values())

    def refill(self, table: Table, gradually: bool) -> bool:
        """Take other data, if it has the same shapes. `gradually` leaves its sending to `send`."""
        stores, columns = self.stores, table.columns
        shapes = [[(x, data.shape) for x, data in part.items()] for part in (stores, columns)]
        if shapes[0] != shapes[1]:
            return False
        if not self._made_here or any(isinstance(c, Resident) for c in columns.values()):
            return all(data is stores[x] for x, data in columns.items())
        arrays = {x: as_feed(x, data) for x, data in columns.items()}
        self._session.synchronize()
        self._order = self._places = None
        if gradually and all(isinstance(array, np.ndarray) for array in arrays.values()):
            self._unsent, self._sent = {x: np.ascontiguousarray(a) for x, a in arrays.items()}, 0
        else:
            self._unsent, self._sent = {}, self._rows
            self._deliver(arrays)
        return True

    def places(self, order: Array | None) -> Array:
        """Where the rows of a pass in `order` are stored, or will be once they are sent."""
        numbers = np.arange(self._rows)
        if not self._sent:
            self._order, rows = order, slice(None) if order is None else order
            small = {x: a for x, a in self._unsent.items() if a.nbytes <= _FIRST_PART}
            self._deliver({x: array[rows] for x, array in small.items()})
            self._unsent = {x: a for x, a in self._unsent.items() if x not in small}
            self._sent = 0 if self._unsent else self._rows
            self._places = np.empty_like(numbers)
            self._places[rows] = numbers
        if order is self._order:
            return numbers
        self.send(self._rows)
        rows = numbers if order is None else order
        return rows if self._places is None else self._places[rows]

    def send(self, least: int) -> int:
        """See that the first `least` places are filled. Returns how many are."""
        if self._sent < min(least, self._rows):
            start, width = self._sent, sum(array[0].nbytes for array in self._unsent.values())
            part = min(_FIRST_PART + start * width, _LARGEST_PART) // width
            end = min(max(least, start + part), self._rows)
            rows = np.arange(start, end) if self._order is None else self._order[start:end]
            with self._session.lock:
                for x, array in self._unsent.items():
                    buffer = self._session.buffer_of(self.stores[x])
                    buffer.device.backend.upload_rows(buffer.array[start:end], array, rows)
            self._sent = end
        if self._sent == self._rows:
            self.forget_arrays()
        return self._sent

    def forget_arrays(self) -> None:
        """Let go of the user's arrays. If some rows were not sent, only `refill` may follow."""
        self._unsent = {}

    def _deliver(self, arrays: dict[Tensor, Array]) -> None:
        with self._session.lock:
            for x, array in arrays.items():
                buffer = self._session.buffer_of(self.stores[x])
                deliver(buffer.device.backend, buffer.array, array)


def put_all(session: Session, columns: Columns) -> dict[Tensor, Resident]:
    """The same data on the device, in the types of its tensors."""
    return {
        x: session.converted(c, x) if isinstance(c, Resident) else session.put(as_feed(x, c))
        for x, c in columns.items()
    }
