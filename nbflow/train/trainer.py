"""`Trainer`: fitting, resuming, evaluating and predicting."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from nbflow.formats.checkpoint import Saved, Snapshot
from nbflow.ir.errors import GraphError
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.optim.optimizer import Optimizer
from nbflow.runtime.session import Session, default_session
from nbflow.support import trees
from nbflow.support.interrupts import uninterrupted
from nbflow.train import arguments
from nbflow.train.fit_plan import Course, whole_number
from nbflow.train.loop import Loop
from nbflow.train.monitoring.history import History
from nbflow.train.objective import Objective, checked_metrics
from nbflow.train.parallel import checked_devices
from nbflow.train.remote import RemoteControl
from nbflow.train.signals import PatientInterrupt
from nbflow.train.step_cache import Rig, Supplies

_NOTHING = Supplies(None, {}, None, ())
_INFERENCE_BATCH = 256


class Trainer(RemoteControl):
    """Lowers a scalar `loss`, and records it with `metrics`, a dict of tensors by name.

    `variables` narrows what is trained. `devices` splits each batch over several devices. `seed`
    fixes the order of the data. `quiet` shows no progress. A step with NaN or infinity is never
    committed.
    """

    def __init__(
        self,
        loss: Tensor,
        optimizer: Optimizer,
        *,
        metrics: Mapping[str, Tensor] | None = None,
        variables: Any = None,
        session: Session | None = None,
        devices: Sequence[str] | None = None,
        seed: int = 0,
        quiet: bool = False,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise GraphError(f"{optimizer!r} is not an optimiser, such as nf.optim.Adam(1e-3).")
        super().__init__(default_session() if session is None else session, optimizer)
        self.loss, self.seed = loss, whole_number("seed", seed, 0) or 0
        self.quiet = quiet
        self._objective = Objective(loss, checked_metrics(metrics), optimizer, variables)
        self._rig = Rig(self._objective, self.session, checked_devices(devices))
        self.history = History(self._objective.logged)
        self.best_weights: dict[str, Array] = {}
        """What `EarlyStopping` will restore. It is here so that a checkpoint holds it."""
        self.course: Course | None = None
        self._supplies = _NOTHING

    @property
    def step(self) -> int:
        """How many steps have been committed, over all fits."""
        return len(self.history.batch_sizes)

    def variables(self) -> dict[str, Variable]:
        """The variables of the model by path, with frozen ones and running statistics."""
        return self._objective.weights()

    def fit(
        self,
        data: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = 32,
        shuffle: bool = True,
        feeds: Mapping[Tensor, Any] | None = None,
        validation: Any = None,
        callbacks: Any = (),
        background: bool = False,
    ) -> History:
        """Train for `epochs` or `steps` more, whichever ends first; by default, for one epoch.

        `data` and `validation` map placeholders to arrays, or are iterables of such batches.
        `batch_size=None` is the full batch. `feeds` go whole into every step. A callback has any
        of `on_step(trainer)`, `on_epoch(trainer)` and `on_end(trainer)`.
        """
        with PatientInterrupt() as interrupt:
            self._require_idle("fit")
            epochs, steps = whole_number("epochs", epochs, 0), whole_number("steps", steps, 0)
            size = whole_number("batch_size", batch_size, 1)
            supplies = arguments.checked_supplies(
                self._objective, data, feeds, validation, callbacks, size
            )
            arguments.refuse_one_shots(supplies, epochs)
            self.collect()
            course = Course(
                *(1 if epochs is None and steps is None else epochs, steps, size, bool(shuffle)),
                *(self.seed, arguments.rows_of(supplies), arguments.given(supplies)),
                first_step=self.step,
                first_epoch=len(self.history.epoch_ends),
                pass_start=self.step,
            )
            if self.course:
                course.follow(self.course)
            return self._run(course, supplies, background, interrupt)

    def resume(
        self,
        data: Any = None,
        *,
        feeds: Mapping[Tensor, Any] | None = None,
        validation: Any = None,
        callbacks: Any = None,
        background: bool = False,
        **settings: Any,
    ) -> History:
        """Finish a fit that was interrupted, stopped or paused, exactly as it would have gone.

        After `nf.load`, pass its data, feeds, validation and callbacks again. `epochs=` or `steps=`
        sets another total for that fit.
        """
        if self._unpause():
            return self.history
        with PatientInterrupt() as interrupt:
            self._require_idle("resume")
            if self.course is None:
                raise GraphError("This trainer has no fit to resume. Call fit, or nf.load first.")
            parts = zip((data, feeds, validation, callbacks), self._supplies, strict=True)
            given = Supplies._make(old if new is None else new for new, old in parts)
            supplies = arguments.checked_supplies(self._objective, *given, self.course.batch_size)
            if not self.course.ended:  # a second interrupt may have left epochs unrecorded
                self.collect()
            course = arguments.with_settings(self.course, settings)
            if course.ended and course.is_run(self.history):
                return self.history
            arguments.check_resumable(course, supplies)
            course.ended = False
            return self._run(course, supplies, background, interrupt, resumed=True)

    def evaluate(
        self, data: Any = None, *, batch_size: int | None = None, feeds: Any = None
    ) -> dict[str, float]:
        """The loss and each metric, as means over the examples, with training off.

        `batch_size` and `feeds` are by default those of the last fit.
        """
        values, supplies = self._infer(
            list(self._objective.logged.values()), data, batch_size, feeds
        )
        return self._rig.scores(values, supplies.data)

    def predict(
        self, fetches: Any, data: Any = None, *, batch_size: int | None = None, feeds: Any = None
    ) -> Any:
        """Like `Session.run`, in batches whose results are joined, and with training off."""
        tensors, structure = trees.flatten(fetches)
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise GraphError("predict takes the tensors first: predict(logits, {x: inputs}).")
        return trees.unflatten(structure, self._infer(tensors, data, batch_size, feeds)[0])

    def collect(self) -> None:
        """Wait for the steps in flight, and bring `history` up to date."""
        with self.session.lock:
            self._rig.journal.copy_to(self.history, self.session)
            if self.course and self.course.runs_on:
                with uninterrupted():
                    self.course.catch_up(self.history)

    def snapshot(self) -> Snapshot:
        """All that `nf.save` writes. The caller holds the session's lock."""
        self.collect()
        weights = self.variables()
        state = {f"optimizer/{k}": v for k, v in self.optimizer.state(weights).items()}
        arrays = {f"history/{k}": array for k, array in self.history.to_arrays().items()}
        arrays |= {f"best/{path}": array for path, array in self.best_weights.items()}
        course = self.course and dataclasses.asdict(self.course)
        return Snapshot(weights | state, arrays, {"seed": self.seed, "course": course})

    def restore(self, saved: Saved) -> None:
        """Take the state that `nf.load` has read and checked: all of it, or none."""
        self._require_idle("nf.load")
        history = History.from_arrays(saved.under("history/"), self._objective.logged)
        seed, course = saved.notes["seed"], saved.notes["course"]
        course = course and Course(**course)
        with uninterrupted():
            self.session.write(saved.values | {self._rig.journal.clock: len(history.batch_sizes)})
            self.history, self.course, self.seed = history, course, seed
            self.best_weights = saved.under("best/")

    def __repr__(self) -> str:
        return f"<Trainer with {type(self.optimizer).__name__}, {self.status} at step {self.step}>"

    def _run(
        self,
        course: Course,
        supplies: Supplies,
        background: bool,
        interrupt: PatientInterrupt,
        resumed: bool = False,
    ) -> History:
        self._objective.warn_if_stale()
        with uninterrupted():
            self.course, self._supplies = course, supplies
            self.best_weights = self.best_weights if resumed else {}
        loop = Loop(self, self._rig, course, supplies, background)
        loop.reporter.start(resumed)
        self._start(loop, interrupt)
        return self.history

    def _infer(
        self, tensors: list[Tensor], data: Any, size: int | None, feeds: Any
    ) -> tuple[list[Array], Supplies]:
        self._objective.warn_if_stale()
        size = whole_number("batch_size", size, 1)
        size = size or (self.course.batch_size if self.course else _INFERENCE_BATCH)
        feeds = self._supplies.feeds if feeds is None else feeds
        supplies = arguments.checked_supplies(self._objective, data, feeds, None, (), size)
        return self._rig.infer_once(tensors, supplies, size, self.step), supplies
