"""`Trainer`, the public face of training: fit, resume, pause, stop, evaluate and predict."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from nbflow.formats.checkpoint import Saved, Snapshot
from nbflow.ir.errors import GraphError
from nbflow.ir.habits import misfit, refusing, with_advice
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.optim.averaging import averaged
from nbflow.optim.optimizer import Optimizer
from nbflow.runtime.session import Session, default_session
from nbflow.support import trees
from nbflow.support.interrupts import uninterrupted
from nbflow.train import arguments, saving
from nbflow.train.control.controls import Controls
from nbflow.train.control.rates import Rates
from nbflow.train.control.signals import PatientInterrupt
from nbflow.train.data.forms import Batches, usage
from nbflow.train.data.names import ColumnNames
from nbflow.train.fit_plan import Position, whole_number
from nbflow.train.loop import Loop
from nbflow.train.monitoring.events import Watcher
from nbflow.train.monitoring.history import History
from nbflow.train.objective import Objective, Phase, checked_phases
from nbflow.train.parallel import checked_devices
from nbflow.train.stepping.step_cache import FitInputs, StepCache

_Method = TypeVar("_Method", bound=Callable[..., Any])
_NOTHING = FitInputs(None, {}, None, ())
_INFERENCE_BATCH = 256
_AS_A_DICT = "The data is one dict, with placeholders as keys: {x: inputs, y: targets}."
_KERAS_ARGUMENTS = {
    **dict.fromkeys(["x", "y"], _AS_A_DICT),
    **dict.fromkeys(["sample_weight", "class_weight"], "Build the weights into the loss."),
    "validation_data": "Use validation={x: inputs, y: targets}.",
    "validation_split": "Split with nf.datasets.train_test_split, and pass validation=.",
    "verbose": "Make the trainer with quiet=True to show nothing.",
    "steps_per_epoch": "Give steps= for the length of the fit.",
    "initial_epoch": "A trainer goes on where it was: nf.load it, and call resume.",
    "max_epochs": "Use epochs=.",
}
_A_NEW_ONE = "Make a new nf.Trainer: it goes on from the present weights."
_NOT_SETTABLE = {
    **dict.fromkeys(["loss", "optimizer", "accumulate"], _A_NEW_ONE),
    **dict.fromkeys(["stop_training", "should_stop"], "Call trainer.stop()."),
    "lr": "Call trainer.set_learning_rate(rate).",
}


def _advised(method: _Method) -> _Method:
    return with_advice(method, _KERAS_ARGUMENTS)


@refusing(
    {
        "compile": "The loss, the optimiser and the metrics are the arguments of nf.Trainer.",
        "save save_weights load_weights": "Use nf.save(path, trainer) and nf.load(path, trainer).",
    }
)
class Trainer:
    """Lowers a scalar `loss`, or those of a list of `Phase`s, and records them with `metrics`.

    `variables` narrows what is trained. A step takes `accumulate` batches, and commits the further
    `updates` too. `devices` splits each batch over several devices. `seed` fixes the order of the
    data. `quiet` shows no progress. A step with NaN or infinity is never committed.

    >>> x, y, w = nf.placeholder(("batch",)), nf.placeholder(("batch",)), nf.variable(0.0)
    >>> trainer = nf.Trainer(nf.mean((w * x - y) ** 2), nf.optim.SGD(0.1), quiet=True)
    >>> history = trainer.fit({x: [1, 2, 3], y: [2, 4, 6]}, epochs=20)
    >>> trainer.predict(w * x, {x: [10]}).round(3).tolist()
    [20.0]
    """

    def __init__(
        self,
        loss: Tensor | Sequence[Phase],
        optimizer: Optimizer | None = None,
        *,
        metrics: Mapping[str, Tensor] | None = None,
        variables: Any = None,
        accumulate: int = 1,
        updates: Mapping[Variable, Any] | None = None,
        session: Session | None = None,
        devices: Sequence[str] | None = None,
        seed: int = 0,
        quiet: bool = False,
    ) -> None:
        self.phases = phases = checked_phases(loss, optimizer, variables)
        self.session = default_session() if session is None else session
        self.seed, self.quiet = whole_number("seed", seed, 0) or 0, quiet
        accumulate = whole_number("accumulate", accumulate, 1) or 1
        self._objective = Objective(phases, metrics, updates, accumulate)
        self._cache = StepCache(self._objective, self.session, checked_devices(devices))
        self._rates, self._columns = Rates(phases, self.session), ColumnNames()
        self.history = History(self._objective.logged, [phase.name for phase in phases])
        self.best_weights: dict[str, Array] = {}
        """What `EarlyStopping` will restore. It is here so that a checkpoint holds it."""
        self.start_weights: dict[str, Array] = {}
        """Those from before an epoch of one step, if a callback watches its training values."""
        self.position: Position | None = None
        """The settings of the last fit, and how far it has got."""
        self.display = Watcher(None)
        """What shows the fit that is running."""
        self._inputs, self._controls = _NOTHING, Controls(background=False, status="ready")

    @property
    def loss(self) -> Tensor:
        """That of the first phase."""
        return self.phases[0].loss

    @property
    def optimizer(self) -> Optimizer:
        """That of the first phase."""
        return self.phases[0].optimizer

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _NOT_SETTABLE and type(self) is Trainer:  # a subclass may have a use for it
            raise misfit(f"Setting trainer.{name} would change nothing", _NOT_SETTABLE[name])
        super().__setattr__(name, value)

    def __getstate__(self) -> None:
        raise misfit("A trainer cannot be copied or pickled", "Use nf.save and nf.load.")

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
        """The value of `optimizer.lr` in the next step. With phases, that of the first."""
        return self._rates.get()

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.set_learning_rate(rate)

    def variables(self) -> dict[str, Variable]:
        """The variables of the model by path, with frozen ones and running statistics."""
        return dict(self._objective.weights)

    def changing(self) -> dict[str, Variable]:
        """What a fit changes of the model, by path: all that is not frozen, and its averages."""
        return dict(self._objective.changing)

    @_advised
    def fit(
        self,
        data: Any = None,
        *arrays: Any,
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

        `data` and `validation` map placeholders to arrays, or are data sets or iterables.
        `batch_size=None` is the full batch. `feeds` go whole into every step. A callback has any
        of `on_step(trainer)`, `on_epoch(trainer)` and `on_end(trainer)`.
        """
        with PatientInterrupt() as interrupt:
            self._require_idle("fit")
            size = whole_number("batch_size", batch_size, 1)
            arguments.refuse_arrays(self._objective, "fit", arrays)
            self._columns.learn(data, afresh=not self.step)
            given = FitInputs(data, feeds, validation, callbacks)  # type: ignore[arg-type]
            inputs = arguments.checked_inputs(self._objective, given, size, self._columns)
            accumulate = self._objective.accumulate
            plan = arguments.new_plan(
                inputs, epochs, steps, size, bool(shuffle), self.seed, accumulate
            )
            if self.position is None:
                self._prepare_first_fit()
            elif self.position.ended:
                self.session.synchronize()  # the error of another step is not this fit's
            else:
                self.collect()
            # The last fit keeps its own history.
            history = self.history.copy() if self.position else self.history
            position = Position.at_start(plan, history, self.position)
            if self.position:
                batches = inputs.data.length if isinstance(inputs.data, Batches) else None
                position.inherit_sizes(self.position, batches, _is_same(data, self._inputs.data))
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
        if self._controls.active and self._controls.background and self.position:
            self._replan(self.position, settings)
        if self._controls.unpause():
            return self.history
        with PatientInterrupt() as interrupt:
            self._require_idle("resume")
            if (at := self.position) is None:
                raise GraphError("This trainer has no fit to resume. Call fit, or nf.load first.")
            parts = zip((data, feeds, validation, callbacks), self._inputs, strict=True)
            given = FitInputs._make(old if _is_same(new, old) else new for new, old in parts)
            inputs = arguments.checked_inputs(
                self._objective, given, at.plan.batch_size, self._columns
            )
            if not at.ended:  # a second interrupt may have left epochs unrecorded
                self.collect()
            plan = arguments.with_totals(at.plan, settings)
            position = dataclasses.replace(at, plan=plan, ended=False)
            if at.cut_short and at.ended and plan != at.plan:
                position.cut_short, position.extended_at = False, len(self.history.epoch_ends)
            if at.ended and position.is_complete:
                if at.cut_short and settings and not self.quiet:
                    print("This fit stopped early. Give resume a new total, or call fit, to go on.")
                return self.history
            arguments.check_resumable(plan, inputs, self._objective.accumulate)
            return self._run(position, inputs, background, interrupt, resumed=True)

    def set_learning_rate(self, rate: float, phase: str | None = None) -> None:
        """Change `optimizer.lr` from the next step on, without waiting for the present one.

        With phases, it is that of `phase`. Without one, it is the first's, and the others keep
        their ratio to it.
        """
        self._rates.ask(rate, phase)
        if not self._controls.nudge():
            self._rates.flush()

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

    @_advised
    def evaluate(
        self, data: Any = None, *arrays: Any, batch_size: int | None = None, feeds: Any = None
    ) -> dict[str, float]:
        """The losses and the metrics over all the examples, with training off.

        `batch_size` and `feeds` are by default those of the last fit.
        """
        arguments.refuse_arrays(self._objective, "evaluate", arrays)
        logged = list(self._objective.logged.values())
        values, inputs = self._infer(logged, data, batch_size, feeds, self.step)
        return self._cache.scores(values, inputs.data)

    @_advised
    def predict(
        self, fetches: Any, data: Any = None, *, batch_size: int | None = None, feeds: Any = None
    ) -> Any:
        """What `Session.run` would give on all the data, but in batches where the graph allows."""
        tensors, structure = trees.flatten(fetches)
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            example = usage(self._objective.inputs()[:1])
            raise misfit("predict takes the tensors first", f"Write predict(logits, {example}).")
        return trees.unflatten(structure, self._infer(tensors, data, batch_size, feeds, None)[0])

    def collect(self) -> None:
        """Wait for the steps in flight, and bring `history` up to date."""
        if self.position:
            self._cache.log.copy_to(self.position, self.session)

    def snapshot(self) -> Snapshot:
        """All that `nf.save` writes. The caller holds the session's lock."""
        self.collect()
        self._rates.flush()
        variables, counts = saving.variables_of(self._objective)
        parts = {
            "history": self.history.to_arrays(),
            "best": self.best_weights,
            "start": self.start_weights,
            "tally": self._cache.tally_arrays(),
            "counts": dict(zip(counts, self.session.read(counts.values()), strict=True)),
        }
        arrays = {f"{part}/{key}": x for part, each in parts.items() for key, x in each.items()}
        notes: dict[str, Any] = {
            "seed": self.seed,
            "course": self.position and saving.write_position(self.position),
        }
        further = {
            "stream": self._cache.log.stream,
            "columns": self._columns.to_notes(self._objective.inputs()),
        }
        notes |= {key: note for key, note in further.items() if note}
        return Snapshot(variables, arrays, notes, list(self._objective.logged.values()))

    def restore(self, saved: Saved) -> None:
        """Take the state that `nf.load` has read and checked: all of it, or none."""
        self._require_idle("nf.load")
        history = History.from_arrays(saved.under("history/"), self._objective.logged)
        history.losses = self.history.losses
        seed, note, log = saved.notes["seed"], saved.notes["course"], self._cache.log
        position = note and saving.read_position(note, history)
        counts = saving.read_counts(self._objective, saved)
        with uninterrupted():
            log.claim_stream(self.session, self._objective.nodes, saved.notes.get("stream", 0))
            self.session.write(
                saved.values | counts | {log.clock: log.ticks(len(history.batch_sizes))}
            )
            self.history, self.position, self.seed = history, position, seed
            self.best_weights, self.start_weights = saved.under("best/"), saved.under("start/")
            self._cache.restore_tally(saved.under("tally/"))
            self._columns.from_notes(saved.notes.get("columns", {}), self._objective.inputs())

    def __repr__(self) -> str:
        names = self.history.losses
        what = f"the phases {', '.join(names)}" if names[1:] else type(self.optimizer).__name__
        return f"<Trainer with {what}, {self.status} at step {self.step}>"

    def _require_idle(self, action: str) -> None:
        if self._controls.active:
            raise GraphError(
                f"{action} has to wait: this trainer's fit is {self.status}. Call stop() or wait()."
            )

    def _prepare_first_fit(self) -> None:
        """Take random numbers of its own, and start unused averages at this session's weights."""
        log, session = self._cache.log, self.session
        log.claim_stream(session, self._objective.nodes, None)
        new = [v for v in self._objective.updates if v in averaged and v not in session.state]
        values = dict(zip(new, session.read(averaged[v] for v in new), strict=True))
        session.write({log.clock: log.ticks(self.step), **values})

    def _replan(self, at: Position, settings: dict[str, Any]) -> None:
        """Give a background fit other totals. Its loop notices between two steps."""
        if (plan := arguments.with_totals(at.plan, settings)) != at.plan:
            at.plan = plan
            self._controls.nudge()

    def _run(
        self,
        position: Position,
        inputs: FitInputs,
        background: bool,
        interrupt: PatientInterrupt,
        resumed: bool = False,
    ) -> History:
        self._objective.warn_if_stale()
        self._objective.warn_if_refrozen()
        with uninterrupted():
            self.position, self.history, self._inputs = position, position.history, inputs
            if not resumed:
                self.best_weights, self.start_weights = {}, {}
        controls = Controls(background)
        loop = Loop(self._cache, position, inputs, controls, self._rates, self)
        loop.reporter.start(resumed)
        self._controls = controls

        def run() -> None:
            self.display = loop.reporter.watcher
            try:
                loop.run(PatientInterrupt() if background else interrupt)
            finally:
                if self.display is loop.reporter.watcher:
                    self.display = Watcher(None)  # a cycle would hold on to the device's memory

        controls.run(run)
        return self.history

    def _infer(
        self, tensors: list[Tensor], data: Any, size: int | None, feeds: Any, step: int | None
    ) -> tuple[list[Array], FitInputs]:
        self._objective.warn_if_stale()
        size = whole_number("batch_size", size, 1)
        size = size or (self.position.plan.batch_size if self.position else _INFERENCE_BATCH)
        feeds = self._inputs.feeds if feeds is None else feeds
        given = FitInputs(data, feeds, None, ())
        inputs = arguments.checked_inputs(self._objective, given, size, self._columns)
        return self._cache.infer_once(tensors, inputs, size, step), inputs


def _is_same(new: Any, old: Any) -> bool:
    """Whether an argument leaves what the last fit had."""
    return new is None or (isinstance(old, Batches) and new is old.iterable)
