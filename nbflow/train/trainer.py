"""`Trainer`, the public face of training: fit, resume, pause, stop, evaluate and predict."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from nbflow.formats.checkpoint import Saved, Snapshot
from nbflow.ir.errors import GraphError
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.optim.optimizer import Optimizer
from nbflow.optim.settings import setting
from nbflow.runtime.session import Session, default_session
from nbflow.support import trees
from nbflow.support.interrupts import uninterrupted
from nbflow.train.arguments import check_resumable, checked_inputs, new_plan, with_totals
from nbflow.train.control.controls import Controls
from nbflow.train.control.signals import PatientInterrupt
from nbflow.train.fit_plan import Position, whole_number
from nbflow.train.loop import Loop
from nbflow.train.monitoring.history import History
from nbflow.train.objective import Objective, checked_metrics
from nbflow.train.parallel import checked_devices
from nbflow.train.saving import read_position, write_position
from nbflow.train.step_cache import FitInputs, StepCache

_NOTHING = FitInputs(None, {}, None, ())
_INFERENCE_BATCH = 256


class Trainer:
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
        self.session = default_session() if session is None else session
        self.optimizer, self.quiet = optimizer, quiet
        self.loss, self.seed = loss, whole_number("seed", seed, 0) or 0
        self._objective = Objective(loss, checked_metrics(metrics), optimizer, variables)
        self._cache = StepCache(self._objective, self.session, checked_devices(devices))
        self.history = History(self._objective.logged)
        self.best_weights: dict[str, Array] = {}
        """What `EarlyStopping` will restore. It is here so that a checkpoint holds it."""
        self.position: Position | None = None
        """The settings of the last fit, and how far it has got."""
        self._inputs, self._controls = _NOTHING, Controls(background=False, status="ready")

    @property
    def step(self) -> int:
        """How many steps have been committed, over all fits."""
        return len(self.history.batch_sizes)

    @property
    def status(self) -> str:
        """One of ready, running, paused, finished, stopped, interrupted and failed."""
        return self._controls.status

    @property
    def learning_rate(self) -> float:
        """The value of `optimizer.lr`, or the one that the next step will set."""
        queued = self._controls.learning_rate
        return float(self.session.read([self.optimizer.lr])[0]) if queued is None else queued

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
            size = whole_number("batch_size", batch_size, 1)
            inputs = checked_inputs(self._objective, data, feeds, validation, callbacks, size)
            plan = new_plan(inputs, epochs, steps, size, bool(shuffle), self.seed)
            self.collect()
            position = Position.at_start(plan, self.history, self.position)
            return self._run(position, inputs, background, interrupt)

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
        if self._controls.unpause():
            return self.history
        with PatientInterrupt() as interrupt:
            self._require_idle("resume")
            if self.position is None:
                raise GraphError("This trainer has no fit to resume. Call fit, or nf.load first.")
            parts = zip((data, feeds, validation, callbacks), self._inputs, strict=True)
            given = FitInputs._make(old if new is None else new for new, old in parts)
            inputs = checked_inputs(self._objective, *given, self.position.plan.batch_size)
            if not self.position.ended:  # a second interrupt may have left epochs unrecorded
                self.collect()
            plan = with_totals(self.position.plan, settings)
            position = dataclasses.replace(self.position, plan=plan, ended=False)
            if self.position.ended and position.is_complete:
                return self.history
            check_resumable(plan, inputs)
            return self._run(position, inputs, background, interrupt, resumed=True)

    def set_learning_rate(self, rate: float) -> None:
        """Change `optimizer.lr` from the next step on, without waiting for the present one."""
        rate = setting("lr", rate)
        if not self._controls.ask(learning_rate=rate):
            self.session.assign(self.optimizer.lr, rate)

    def pause(self, wait: bool = True) -> None:
        """Hold a background fit until `resume()`. With `wait`, return once it is held."""
        self._controls.pause(wait)

    def stop(self, wait: bool = True, *, final: bool = False) -> None:
        """End the fit after the present step. `resume()` can finish it, unless this is `final`."""
        if self._controls.active and self.position:
            self.position.cut_short |= final
            self._controls.stop(wait)

    def wait(self, timeout: float | None = None) -> History:
        """Block until a background fit is over, and raise its error if it failed."""
        self._controls.wait(timeout)
        return self.history

    def evaluate(
        self, data: Any = None, *, batch_size: int | None = None, feeds: Any = None
    ) -> dict[str, float]:
        """The loss and each metric, as means over the examples, with training off.

        `batch_size` and `feeds` are by default those of the last fit.
        """
        values, inputs = self._infer(list(self._objective.logged.values()), data, batch_size, feeds)
        return self._cache.scores(values, inputs.data)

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
        if self.position:
            self._cache.log.copy_to(self.position, self.session)

    def snapshot(self) -> Snapshot:
        """All that `nf.save` writes. The caller holds the session's lock."""
        self.collect()
        weights = self.variables()
        state = {f"optimizer/{k}": v for k, v in self.optimizer.state(weights).items()}
        arrays = {f"history/{k}": array for k, array in self.history.to_arrays().items()}
        arrays |= {f"best/{path}": array for path, array in self.best_weights.items()}
        notes = {"seed": self.seed, "course": self.position and write_position(self.position)}
        return Snapshot(weights | state, arrays, notes)

    def restore(self, saved: Saved) -> None:
        """Take the state that `nf.load` has read and checked: all of it, or none."""
        self._require_idle("nf.load")
        history = History.from_arrays(saved.under("history/"), self._objective.logged)
        seed, note = saved.notes["seed"], saved.notes["course"]
        position = note and read_position(note, history)
        with uninterrupted():
            self.session.write(saved.values | {self._cache.log.clock: len(history.batch_sizes)})
            self.history, self.position, self.seed = history, position, seed
            self.best_weights = saved.under("best/")

    def __repr__(self) -> str:
        return f"<Trainer with {type(self.optimizer).__name__}, {self.status} at step {self.step}>"

    def _require_idle(self, action: str) -> None:
        if self._controls.active:
            raise GraphError(
                f"{action} has to wait: this trainer's fit is {self.status}. Call stop() or wait()."
            )

    def _run(
        self,
        position: Position,
        inputs: FitInputs,
        background: bool,
        interrupt: PatientInterrupt,
        resumed: bool = False,
    ) -> History:
        self._objective.warn_if_stale()
        with uninterrupted():
            self.position, self._inputs = position, inputs
            self.best_weights = self.best_weights if resumed else {}
        controls = Controls(background)
        loop = Loop(self._cache, position, inputs, controls, self)
        loop.reporter.start(resumed)
        self._controls = controls
        controls.run(lambda: loop.run(PatientInterrupt() if background else interrupt))
        return self.history

    def _infer(
        self, tensors: list[Tensor], data: Any, size: int | None, feeds: Any
    ) -> tuple[list[Array], FitInputs]:
        self._objective.warn_if_stale()
        size = whole_number("batch_size", size, 1)
        size = size or (self.position.plan.batch_size if self.position else _INFERENCE_BATCH)
        feeds = self._inputs.feeds if feeds is None else feeds
        inputs = checked_inputs(self._objective, data, feeds, None, (), size)
        return self._cache.infer_once(tensors, inputs, size, self.step), inputs
