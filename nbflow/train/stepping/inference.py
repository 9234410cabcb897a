"""Running tensors over all batches of some data, for validation, `evaluate` and `predict`."""

from __future__ import annotations

import threading
from collections.abc import Container, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from nbflow import ops
from nbflow.ir.errors import FedShapeError, OutOfMemoryError
from nbflow.ir.messages import lines_of, name_of, warn
from nbflow.ir.types import INT64, Array
from nbflow.ops.core.tensor import Tensor
from nbflow.runtime.size_history import FitHistory
from nbflow.train.data.sources import Source
from nbflow.train.monitoring.history import weighted_mean
from nbflow.train.objective import placeholders
from nbflow.train.stepping.totals import Rows, Total, joined

CANNOT_JOIN = (ValueError, MemoryError, OutOfMemoryError, FedShapeError)


class Inference:
    """Fetches tensors with training off, and gives the values of one run over all the rows.

    The exceptions are a loss that pairs the rows of a batch, such as a contrastive one, and a model
    that mixes the rows of a user's own batches. Those batches count as they are.
    """

    def __init__(
        self, fetches: Sequence[Tensor], source: Source, losses: Container[Tensor], seeded: bool
    ) -> None:
        self._fetches, self._lock = fetches, threading.Lock()
        self._clock = ops.variable(0, INT64, "tick", trainable=False) if seeded else None
        self._batched = batched = source.batched or placeholders(fetches, source.whole)
        single = source.length == 1 and not source.iterated
        self._rows = rows = Rows(fetches, [] if single else batched, source.whole, source.iterated)
        self._totals: dict[Tensor, Total] = {}
        for fetch in fetches:
            if fetch in rows.apart or rows.is_mean(fetch, parts := rows.parts(fetch, gather=True)):
                continue
            total = Total(fetch, parts, rows)
            if fetch in losses and total.pairs_rows():
                continue
            if not (source.iterated and (rows.axes(fetch) or total.runs_the_model())):
                self._totals[fetch] = total
        totals = self._totals.values()
        self._fetched = list(dict.fromkeys([*fetches, *(x for t in totals for x in t.gathered)]))
        updates = {v: new for total in totals for v, new in total.updates.items()}
        self._step = source.compile(self._fetched, updates, self._clock, training=False)
        self._remembered = FitHistory(batched, short=False)

    def run(self, source: Source, tick: int | None, *, remember: bool = False) -> list[Array]:
        """The fetches for all the data. Random draws depend on `tick`, or without one are new.

        Runs that `remember` sizes pad those that change between them. A fit's validation does not,
        because its bits must be the same after resuming.
        """
        session = source.session
        with self._lock:
            start: dict[Any, Any] = {self._clock: tick} if self._clock is not None else {}
            start |= {v: a for t in self._totals.values() for v, a in t.empty().items()}
            if start:
                session.write(start)
            self._step.sizes = sizes_seen = source.sizes(self._batched)
            if remember:
                sizes_seen.follow(self._remembered)
                self._remembered = sizes_seen
            with closing(source.batches(None, 0)) as batches:
                runs = [(b.size, self._step(b.feeds)) for b in batches for _ in range(int(b.steps))]
            sizes, results = zip(*runs, strict=True)
            chunks = dict(zip(self._fetched, zip(*results, strict=True), strict=True))
            return [self._whole(fetch, chunks, list(sizes), source) for fetch in self._fetches]

    def _whole(
        self, fetch: Tensor, chunks: dict[Tensor, Any], sizes: list[int], source: Source
    ) -> Array:
        parts: Sequence[Array] = chunks[fetch]
        if len(parts) == 1:
            return parts[0]
        if total := self._totals.get(fetch):
            try:
                gathered = [chunks[x] for x in total.gathered]
                return total.finish(source.session, gathered, sum(sizes), source.whole)
            except CANNOT_JOIN as error:
                warn(by_batches(name_of(fetch), error))
        axes = [self._rows.apart[fetch]] if fetch in self._rows.apart else self._rows.axes(fetch)
        fixed = not any(map(self._rows.axes, self._rows.batched)) and fetch.shape[:1] == (sizes[0],)
        try:
            if axes or fixed:
                return joined(parts, axes[0] if axes else 0)
            stacked = joined([part[None] for part in parts], 0)
        except ValueError as error:
            raise FedShapeError(
                f"The batches of {name_of(fetch)} cannot be joined: {error}.\n{lines_of([fetch])}\n"
                "Pad the batches to one length, or call predict on each."
            ) from None
        if (stacked == parts[0]).all():
            return parts[0]
        if not fetch.ndim:
            return np.array(weighted_mean([float(part) for part in parts], sizes))
        return np.asarray(
            np.average(stacked, 0, sizes), fetch.dtype if fetch.dtype.kind == "f" else None
        )


def by_batches(name: str, cause: BaseException) -> str:
    """The warning for a value that could not be computed over all the rows together."""
    return (
        f"{name} mixes the rows of a batch, and could not be computed over all rows at once: "
        f"{str(cause).splitlines()[0]}\nIt is taken by batches, so it depends on the batch size."
    )
