"""The step cache: a trainer's compiled steps and copies of data, kept from one fit to the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from nbflow.ir import origin
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor
from nbflow.runtime.session import Session
from nbflow.support.lru import recall
from nbflow.train.data.forms import Batches, Columns, Table
from nbflow.train.data.sources import OnDevice, Source, drop_idle, open_source, put_all
from nbflow.train.objective import Objective
from nbflow.train.parallel import spread_rows
from nbflow.train.step_log import GPU_RING, RING, StepLog
from nbflow.train.steps import Inference, Training

_T = TypeVar("_T")
_MOST_KEPT = 6


class FitInputs(NamedTuple):
    """The data, feeds, validation data and callbacks of a fit, once checked."""

    data: Table | Batches | None
    feeds: Columns
    validation: Table | Batches | None
    callbacks: Sequence[Any]


class StepCache:
    """Opens the data of a fit, and builds the steps that read it."""

    def __init__(self, objective: Objective, session: Session, devices: Sequence[str]) -> None:
        self.objective, self.session, self.devices = objective, session, devices
        self._origin = origin.current()._replace(scope=(), device=None, role="update")
        ring = GPU_RING if session.backend == "gpu" else RING
        with origin.inheriting(self._origin):
            self.log = StepLog(len(objective.logged), ring)
        self.sources: dict[str, Source] = {}
        """For "data", and perhaps for "validation"."""
        self._built: dict[Hashable, Any] = {}

    def open(self, inputs: FitInputs, size: int | None, copy: bool) -> Training:
        """Make `sources` ready. With `copy`, data that fits is copied to the device."""
        whole = put_all(self.session, inputs.feeds)
        wanted = {"data": inputs.data}
        if inputs.validation is not None:
            wanted["validation"] = inputs.validation
        self.sources = {
            role: source
            for role, source in self.sources.items()
            if isinstance(source, OnDevice) and isinstance(table := wanted.get(role), Table)
            if copy and size and source.refill(table, whole, size)
        }
        drop_idle(self.session)
        with origin.inheriting(self._origin):
            for role, data in wanted.items():
                if role not in self.sources:
                    self.sources[role] = open_source(self.session, data, whole, size, copy)
        return self._kept("training", self.sources["data"], self._training)

    def close(self, keep: bool) -> None:
        """Let go of the user's data. With `keep`, a copy on the device waits for the next fit."""
        for source in self.sources.values():
            source.close(keep)

    def infer(self, fetches: Sequence[Tensor], source: Source, step: int) -> list[Array]:
        """The values of `fetches` over all of `source`."""
        inference = self._kept(tuple(fetches), source, lambda s: Inference(fetches, s))
        return inference.run(source, step)

    def infer_once(
        self, fetches: Sequence[Tensor], inputs: FitInputs, size: int | None, step: int
    ) -> list[Array]:
        """`infer` for data that is gone through once, and so is not worth copying."""
        with origin.inheriting(self._origin):
            source = open_source(self.session, inputs.data, inputs.feeds, size, copy=False)
        try:
            return self.infer(fetches, source, step)
        finally:
            source.close(keep=False)

    def scores(self, values: Sequence[Array], data: Table | Batches | None) -> dict[str, float]:
        """The loss and the metrics by name. A NaN loss is an error if the data explains it."""
        if math.isnan(values[0]) and isinstance(data, Table):
            data.refuse_missing()
        return dict(zip(self.objective.logged, map(float, values), strict=True))

    def _training(self, source: Source) -> Training:
        objective = self.objective
        if self.devices:
            batched = source.batched or objective.inputs(source.whole)
            results = [objective.loss, *objective.metrics.values()]
            loss, *metrics = spread_rows(results, batched, source.whole, self.devices)
            named = dict(zip(objective.metrics, metrics, strict=True))
            objective = Objective(loss, named, objective.optimizer, list(objective.gradients))
        return Training(objective, self.log, source)

    def _kept(self, purpose: Hashable, source: Source, build: Callable[[Source], _T]) -> _T:
        key = purpose, source.layout, tuple(source.batched), tuple(source.whole)
        with origin.inheriting(self._origin):
            return recall(self._built, key, lambda: build(source), _MOST_KEPT)
