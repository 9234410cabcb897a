"""`Checkpoint`: the callback that saves a trainer as it goes, and at its best."""

from __future__ import annotations

import math
import os
from pathlib import Path

from nbflow.formats.checkpoint import save
from nbflow.formats.files import require_writable
from nbflow.ir.errors import FormatError
from nbflow.ir.messages import warn
from nbflow.support.interrupts import uninterrupted
from nbflow.train.callbacks.monitors import WeightKeeper, read_weights, write_weights
from nbflow.train.fit_plan import whole_number
from nbflow.train.monitoring.history import History
from nbflow.train.monitoring.log_files import is_same_run, read_history
from nbflow.train.trainer import Trainer


class Checkpoint(WeightKeeper):
    """Keeps the trainer in `folder`: as `last.safetensors`, and at its best as `best.safetensors`.

    It saves after each epoch, after a stop or an interrupt, and with `every_steps` also within an
    epoch. The best file gives way only to a better one. With phases, it needs a `monitor`.

    >>> import tempfile
    >>> keep = nf.Checkpoint(tempfile.mkdtemp())
    >>> trainer = nf.Trainer(nf.variable(1.0) ** 2, nf.optim.SGD(0.1), quiet=True)
    >>> history = trainer.fit(epochs=3, callbacks=[keep])
    >>> nf.load(keep.best, trainer)
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        monitor: str | None = None,
        *,
        mode: str | None = None,
        every_steps: int | None = None,
        trainable_only: bool = False,
    ) -> None:
        super().__init__(monitor, mode)
        folder = Path(folder).expanduser()
        require_writable(folder)
        self.last, self.best = folder / "last.safetensors", folder / "best.safetensors"
        self.every_steps = whole_number("every_steps", every_steps, 1)
        self.trainable_only = trainable_only
        self._earlier_best: History | None = None
        if self.every_steps:  # only then, since on_step makes the loop wait for every step
            self.on_step = self._save_if_due

    def on_start(self, trainer: Trainer) -> None:
        self._ranks = ranks = self.monitor is not None or not trainer.history.losses[1:]
        if ranks:
            super().on_start(trainer)
        self._fit = None
        require_writable(self.last.parent)
        last, best = _history_in(self.last), _history_in(self.best)
        self._other_last = last is not None and not is_same_run(last, trainer.history)
        self._earlier_best = best
        self._score = self._score_of(best.results) if ranks and best is not None else math.nan
        """Of the best file, where lower is better. NaN if it has none to compare."""
        self._fit = trainer.position

    def before_epoch(self, trainer: Trainer) -> None:
        self._join(trainer)
        if self._ranks:
            self._keep_start(trainer)

    def on_epoch(self, trainer: Trainer) -> None:
        self._join(trainer)
        score = self._sign * trainer.history[self._name][-1] if self._ranks else math.nan
        if not math.isnan(score) and not score >= self._score:
            if math.isnan(self._score) and self.best.exists():
                _set_aside(self.best, f"was not chosen by {self._name}", trainer)
            self._save_best(trainer)
            self._score, self._earlier_best = score, None
        self._save_last(trainer)

    def on_end(self, trainer: Trainer) -> None:
        self._join(trainer)
        assert trainer.position
        if not trainer.position.is_complete:
            self._save_last(trainer)
        best = self._earlier_best
        if best and not math.isnan(self._score) and not is_same_run(best, trainer.history):
            warn(
                f"{self.best} is still that of another run, whose {self._name} of "
                f"{self._sign * self._score:.4g} this one has not beaten. Give each run a folder."
            )

    def on_interrupt(self, trainer: Trainer) -> None:
        if self._fit is trainer.position:
            self._save_last(trainer)

    def _score_of(self, results: dict[str, float]) -> float:
        """By default a file with validation values was chosen by those, and not by its loss."""
        validated = not math.isnan(results.get(f"val_{self._name}", math.nan))
        unlike = validated and self.monitor is None
        return math.nan if unlike else self._sign * results.get(self._name, math.nan)

    def _save_if_due(self, trainer: Trainer) -> None:
        self._join(trainer)
        if self.every_steps and trainer.step % self.every_steps == 0:
            self._save_last(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        if self._other_last:
            _set_aside(self.last, "is of another run", trainer)
            self._other_last = False
        save(self.last, trainer, trainable_only=self.trainable_only)

    def _save_best(self, trainer: Trainer) -> None:
        if not (scored := self._scored_weights(trainer)):
            return save(self.best, trainer, trainable_only=self.trainable_only)
        with trainer.session.lock, uninterrupted():
            present = read_weights(trainer)
            try:
                write_weights(trainer, scored)
                save(self.best, trainer, trainable_only=self.trainable_only)
            finally:
                write_weights(trainer, present)


def _history_in(path: Path) -> History | None:
    """That of a checkpoint: empty if it cannot be read, and `None` if there is no such file."""
    try:
        return read_history(path)
    except FileNotFoundError:
        return None
    except FormatError:
        return History(())


def _set_aside(path: Path, reason: str, trainer: Trainer) -> None:
    aside = path.replace(path.with_stem(f"{path.stem}.previous"))
    trainer.display.note(f"{path} {reason}, so it is kept as {aside.name}.")
