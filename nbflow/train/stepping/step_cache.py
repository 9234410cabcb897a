"""The step cache: a trainer's compiled steps and copies of data, kept from one fit to the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from nbflow.ir import origin
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor
from nbflow.runtime.run_cache import RunCache
from nbflow.runtime.session import Session
from nbflow.runtime.size_history import FitHistory
from nbflow.support.lru import recall
from nbflow.train.data.forms import Batches, Columns, Table
from nbflow.train.data.sources import Grouped, OnDevice, Source, drop_idle, open_source, put_all
from nbflow.train.fit_plan import Position
from nbflow.train.objective import Objective
from nbflow.train.stepping.accumulation import Accumulating
from nbflow.train.stepping.inference import Inference
from nbflow.train.stepping.step_log import EVALUATION_TICKS, GPU_RING, RING, StepLog
from nbflow.train.stepping.tally import Tally
from nbflow.train.stepping.training import Training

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
        self._fetches = RunCache[Sequence[Tensor]]()
        """For fetches that are built again and again, the equal ones that have a step."""
        self._sizes = FitHistory((), short=False)
        self._settings: list[dict[str, Any]] = []
        self._tally: Tally | dict[str, Array] = {}
        """That of the step in use, or else what a checkpoint held."""

    def open(self, inputs: FitInputs, at: Position, copy: bool) -> None:
        """Make `sources` ready. With `copy`, data that fits is copied to the device."""
        whole, size = put_all(self.session, inputs.feeds), at.plan.batch_size
        wanted = {"data": inputs.data}
        if inputs.validation is not None:
            wanted["validation"] = inputs.validation
        had = {role: s.capacity for role, s in self.sources.items() if isinstance(s, OnDevice)}
        self.sources = {
            role: source
            for role, source in self.sources.items()
            if isinstance(source, OnDevice) and isinstance(table := wanted.get(role), Table)
            if copy and size and source.refill(table, whole, size)
        }
        drop_idle(self.session)
        with origin.inheriting(self._origin):
            for role, data in wanted.items():
                if role == "data" and self.objective.accumulate > 1:
                    self.sources[role] = Grouped(
                        self.session, data, whole, size, self.objective.accumulate
                    )
                elif role not in self.sources:
                    self.sources[role] = open_source(
                        self.session, data, whole, size, copy, had.get(role, 0)
                    )
        source = self.sources["data"]
        fed = sorted(source.batched, key=lambda x: x.node.serial) or self.objective.inputs(whole)
        earlier, self._sizes = self._sizes, source.sizes(fed, at.saved_sizes())
        self._sizes.share_routes(earlier)
        if isinstance(at.sizes, FitHistory):
            self._sizes.count_on(at.sizes)
        at.sizes = self._sizes

    def training(self) -> Training:
        """The training step for the open data, with the optimisers' present settings."""
        objective, kind = (
            self.objective,
            Accumulating if self.objective.accumulate > 1 else Training,
        )
        settings = [optimizer.settings for optimizer in objective.optimizers]
        if settings != self._settings:
            self._built = {key: x for key, x in self._built.items() if isinstance(x, Inference)}
            self._settings = settings
        source = self.sources["data"]
        training = self._kept(kind, source, lambda: kind(objective, self.log, source, self.devices))
        training.use(self._sizes)
        if training.tally is not self._tally:
            with self.session.lock:
                training.tally.load(self.tally_arrays())
                self._tally = training.tally
        return training

    def tally_arrays(self) -> dict[str, Array]:
        """The totals of the present epoch, for a checkpoint."""
        return self._tally if isinstance(self._tally, dict) else self._tally.to_arrays()

    def restore_tally(self, arrays: dict[str, Array]) -> None:
        """The reverse of `tally_arrays`."""
        self._tally = arrays

    def close(self, keep: bool) -> None:
        """Let go of the user's data. With `keep`, a copy on the device waits for the next fit."""
        for source in self.sources.values():
            source.close(keep)

    def infer(
        self, fetches: Sequence[Tensor], source: Source, step: int | None, *, remember: bool = False
    ) -> list[Array]:
        """The values of `fetches` over all of `source`. Without a `step`, random draws are new."""
        losses = {self.objective.logged[phase.name] for phase in self.objective.phases}
        purpose = tuple(fetches), step is None
        inference = self._kept(
            purpose, source, lambda: Inference(fetches, source, losses, seeded=step is not None)
        )
        tick = None if step is None else self.log.ticks(EVALUATION_TICKS + step)
        return inference.run(source, tick, remember=remember)

    def infer_once(
        self, fetches: Sequence[Tensor], inputs: FitInputs, size: int | None, step: int | None
    ) -> list[Array]:
        """`infer` for data that is gone through once, and so is not worth copying."""
        with origin.inheriting(self._origin):
            source = open_source(self.session, inputs.data, inputs.feeds, size, copy=False)
        try:
            if not source.iterated:  # which tensors an iterable feeds is not known yet
                fed = dict.fromkeys([*source.batched, *source.whole])
                fetches = self._fetches.find(None, fetches, fed, lambda: fetches)
            return self.infer(fetches, source, step, remember=True)
        finally:
            source.close(keep=False)

    def scores(self, values: Sequence[Array], data: Table | Batches | None) -> dict[str, float]:
        """The loss and the metrics by name. A NaN loss is an error if the data explains it."""
        if any(map(math.isnan, values[: len(self.objective.phases)])) and isinstance(data, Table):
            data.refuse_missing()
        return dict(zip(self.objective.logged, map(float, values), strict=True))

    def _kept(self, purpose: Hashable, source: Source, build: Callable[[], _T]) -> _T:
        fed = tuple(source.batched), tuple(source.whole)
        key = purpose, source.layout, source.length == 1, source.iterated, fed
        with origin.inheriting(self._origin):
            return recall(self._built, key, build, _MOST_KEPT)
