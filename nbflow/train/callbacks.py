"""The ready-made callbacks. They decide from the history alone, so a resumed fit agrees."""

from __future__ import annotations

import math
import os
from pathlib import Path

from nbflow.formats.checkpoint import save
from nbflow.ir.errors import GraphError
from nbflow.train.fit_plan import whole_number
from nbflow.train.monitoring.history import History
from nbflow.train.trainer import Trainer


def higher_is_better(name: str, mode: str | None) -> bool:
    """Whether a metric improves upwards: by `mode`, or else by its name."""
    if mode in ("min", "max"):
        return mode == "max"
    words = set(name.lower().replace("-", "_").replace(" ", "_").split("_"))
    if words & {"loss", "error", "mse", "mae", "rmse", "perplexity"}:
        return False
    if words & {"accuracy", "acc", "auc", "f1", "precision", "recall", "r2", "score"}:
        return True
    raise GraphError(f'Say whether a lower or a higher {name} is better: mode="min" or "max".')


class _Monitor:
    def __init__(self, monitor: str | None, mode: str | None) -> None:
        if mode not in (None, "min", "max"):
            raise GraphError(f'mode is "min" or "max", not {mode!r}.')
        self.monitor, self.mode = monitor, mode
        self._scan: tuple[list[float], int, int, int | None] = [], 0, 0, None
        """The values, first epoch, end and result of the last search, where the next goes on."""

    def _best_epoch(self, history: History, first: int = 0, min_delta: float = 0.0) -> int | None:
        """The index of the last epoch that improved on all since `first` by over `min_delta`."""
        name = self.monitor or ("val_loss" if "val_loss" in history else "loss")
        if name not in history:
            raise GraphError(
                f"{type(self).__name__} watches {name!r}, but the history has "
                f"{', '.join(history)}. Name one of those, or give fit validation data."
            )
        values, sign = history[name], -1 if higher_is_better(name, self.mode) else 1
        known = self._scan[0] is values and self._scan[1] == first
        start, best = self._scan[2:] if known else (first, None)
        for epoch in range(start, len(values)):
            if (
                sign * values[epoch]
                < (math.inf if best is None else sign * values[best]) - min_delta
            ):
                best = epoch
        self._scan = values, first, len(values), best
        return best


class EarlyStopping(_Monitor):
    """Ends a fit after `patience` epochs in a row in which `monitor` did not improve.

    `monitor` is by default "val_loss", or "loss" without validation. With `restore_best`, a fit
    that ends, early or not, is left with the weights of its best epoch.
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 5,
        *,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best: bool = True,
    ) -> None:
        super().__init__(monitor, mode)
        self.patience = whole_number("patience", patience, 0) or 1
        self.min_delta, self.restore_best = abs(min_delta), restore_best

    def on_epoch(self, trainer: Trainer) -> None:
        assert trainer.position
        first, last = trainer.position.first_epoch, len(trainer.history.epoch_ends) - 1
        best = self._best_epoch(trainer.history, first, self.min_delta)
        if best == last and self.restore_best:
            weights = trainer.variables()
            values = trainer.session.read(weights.values())
            trainer.best_weights = dict(zip(weights, values, strict=True))
        if last - (first - 1 if best is None else best) >= self.patience:
            trainer.stop(final=True)

    def on_end(self, trainer: Trainer) -> None:
        # A fit that was only stopped may be resumed, and needs its weights as they are.
        if trainer.best_weights and trainer.position and trainer.position.is_complete:
            weights = trainer.variables()
            trainer.session.write({weights[p]: value for p, value in trainer.best_weights.items()})


class Checkpoint(_Monitor):
    """Keeps the trainer in `folder`: as `last.safetensors`, and at its best as `best.safetensors`.

    It saves after each epoch, after a stop, and with `every_steps` also within an epoch.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        monitor: str | None = None,
        *,
        mode: str | None = None,
        every_steps: int | None = None,
    ) -> None:
        super().__init__(monitor, mode)
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        self.last, self.best = folder / "last.safetensors", folder / "best.safetensors"
        self.every_steps = whole_number("every_steps", every_steps, 1)
        if self.every_steps:  # only then, since on_step makes the loop wait for every step
            self.on_step = self._save_if_due

    def on_epoch(self, trainer: Trainer) -> None:
        if self._best_epoch(trainer.history) == len(trainer.history.epoch_ends) - 1:
            save(self.best, trainer)
        save(self.last, trainer)

    def on_end(self, trainer: Trainer) -> None:
        if trainer.position and not trainer.position.is_complete:
            save(self.last, trainer)

    def _save_if_due(self, trainer: Trainer) -> None:
        if self.every_steps and trainer.step % self.every_steps == 0:
            save(self.last, trainer)
