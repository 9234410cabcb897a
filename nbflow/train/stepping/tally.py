"""Adding up, during a fit, the parts from which `totals.py` gives a metric such as F1."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbflow import ops
from nbflow.ir.messages import warn
from nbflow.ir.types import FLOAT64, Array
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.session import Session
from nbflow.train.stepping.inference import CANNOT_JOIN, by_batches
from nbflow.train.stepping.runs import Run
from nbflow.train.stepping.totals import Rows, Total

_MOST_BYTES = 256 << 20
"""Of the parts that are gathered over an epoch."""


class Tally:
    """Totals that the training steps add to, in the same commit as the weights.

    It adds what it needs to the `runs`. It is false if every value is a mean.
    """

    def __init__(self, runs: Sequence[Run], rows: Rows, session: Session) -> None:
        self._session = session
        self._totals: dict[str, Total] = {}
        self._rows = ops.variable(0, FLOAT64, "rows", trainable=False)
        self._variables: dict[str, Variable] = {"rows": self._rows}
        self._bytes = 0
        for run in runs:
            for name, value in run.logged.items():
                if total := _total(value, rows, is_loss=name == run.phase.name):
                    self._totals[name] = total
                    self._variables |= {f"{n}/{name}": v for n, v in enumerate(total.updates)}
                    run.updates.update(total.updates)
                    run.gathered.update({f"{n}/{name}": x for n, x in enumerate(total.gathered)})
        self._chunks: dict[str, list[Array]] = {key: [] for run in runs for key in run.gathered}
        self.owned = set(self._variables.values())
        """Its variables. Like metrics, they may hold NaN."""
        if self._totals:
            runs[0].updates[self._rows] = self._rows + rows.count()

    def __bool__(self) -> bool:
        return bool(self._totals)

    def add(self, gathered: Mapping[str, Array]) -> None:
        """Keep what a committed step has fetched."""
        for key, array in gathered.items():
            self._bytes += array.nbytes
            self._chunks[key].append(array if self._bytes <= _MOST_BYTES else array[:0].copy())

    def scores(self, rows: int, whole: Mapping[Any, Any]) -> dict[str, float]:
        """The values for an epoch of so many `rows`, if all of them have been added."""
        if not self or self._session.read([self._rows])[0] != rows:
            return {}
        scores = {}
        for name, total in self._totals.items():
            chunks = [self._chunks[f"{n}/{name}"] for n in range(len(total.gathered))]
            try:
                if chunks and self._bytes > _MOST_BYTES:
                    raise MemoryError(f"they take more than {_MOST_BYTES >> 20} MiB")
                scores[name] = float(total.finish(self._session, chunks, rows, whole))
            except CANNOT_JOIN as error:
                warn(by_batches(name, error))
        return scores

    def to_arrays(self) -> dict[str, Array]:
        """The epoch so far, in the form that a checkpoint holds."""
        if not self:
            return {}
        values = self._session.read(self._variables.values())
        arrays = {f"totals/{key}": a for key, a in zip(self._variables, values, strict=True)}
        for key, chunks in self._chunks.items():
            arrays |= {f"gathered/{key}/{n}": chunk for n, chunk in enumerate(chunks)}
        return arrays | {"bytes": np.array(self._bytes)}

    def load(self, arrays: Mapping[str, Array]) -> None:
        """The reverse of `to_arrays`. Arrays that are not all of this tally's make it empty."""
        if not self:
            return
        saved = {v: arrays.get(f"totals/{key}") for key, v in self._variables.items()}
        gathered = all(f"gathered/{key}/0" in arrays for key in self._chunks)
        if not (gathered and all(a is not None and a.shape == v.shape for v, a in saved.items())):
            arrays, saved = {}, {variable: variable.initial for variable in saved}
        self._session.write(saved)
        self._bytes = int(arrays.get("bytes", 0))
        for key, chunks in self._chunks.items():
            chunks.clear()
            while (chunk := arrays.get(f"gathered/{key}/{len(chunks)}")) is not None:
                chunks.append(chunk)


def _total(value: Tensor, rows: Rows, is_loss: bool) -> Total | None:
    """A loss that mixes rows is about its batch. A head with weights would see only the last."""
    parts = rows.parts(value, gather=True)
    if is_loss and "gather" in parts.values():
        parts = rows.parts(value, gather=False)  # such as a masked mean behind a batch's statistics
    if rows.is_mean(value, parts):
        return None
    total = Total(value, parts, rows)
    return None if total.runs_the_model() else total
