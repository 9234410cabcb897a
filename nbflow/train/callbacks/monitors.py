"""Callbacks that act when a number stops improving: `EarlyStopping` and `ReduceOnPlateau`."""

from __future__ import annotations

import math
import re
from typing import Any

from nbflow.ir.errors import GraphError
from nbflow.ir.habits import with_advice
from nbflow.ir.messages import warn
from nbflow.ir.types import Array
from nbflow.optim.settings import setting
from nbflow.train.fit_plan import Position, whole_number
from nbflow.train.monitoring.history import History
from nbflow.train.trainer import Trainer

_LOWER = {"loss", "error", "mse", "mae", "rmse", "perplexity", "brier", "nll", "fid", "wer", "cer"}
_HIGHER = {"accuracy", "acc", "auc", "f1", "precision", "recall", "r2", "dice", "iou", "bleu"}
_TURNING = {"neg", "negative", "minus", "inverse", "gap", "drop", "gain", "diff", "reduction"}
"""Words that may turn the meaning of a name round, as in `neg_mse` and `accuracy_drop`."""


def higher_is_better(name: str, mode: str | None) -> bool:
    """Whether a metric improves upwards: by `mode`, or else by its name."""
    if mode in ("min", "max"):
        return mode == "max"
    words = set(re.split(r"[\W_]+", name.lower())) - {"val", "test", "train"}
    ask = f'Say whether a lower or a higher {name} is better: mode="min" or "max".'
    if words & _TURNING or not words & (_LOWER | _HIGHER | {"score"}):
        raise GraphError(ask)
    if not words & (_LOWER | _HIGHER) and words != {"score"}:
        warn(f"A score may go either way, and this one is taken to be better when higher. {ask}")
    return not words & _LOWER


class Monitor:
    """The base of callbacks that watch one name in the history."""

    def __init__(self, monitor: str | None, mode: str | None, min_delta: float = 0.0) -> None:
        if mode not in (None, "min", "max"):
            raise GraphError(f'mode is "min" or "max", not {mode!r}.')
        if not isinstance(monitor, str | None):
            raise GraphError(f'monitor is a name such as "val_loss", not {monitor!r}.')
        self.monitor, self.mode, self.min_delta = monitor, mode, abs(min_delta)
        self._fit: Position | None = None

    def on_start(self, trainer: Trainer) -> None:
        """Settle what to watch in this fit, so that a mistake is noticed before the first step."""
        assert trainer.position
        history, prefixes = (
            trainer.history,
            ["val_"] * ("validation" in trainer.position.plan.given),
        )
        names = [prefix + name for prefix in ["", *prefixes] for name in history.steps]
        if self.monitor is None and history.losses[1:]:
            raise GraphError(
                f"A trainer with phases has several losses. Tell {type(self).__name__} which of "
                f"{', '.join(names)} to watch."
            )
        self._name = name = self.monitor or "".join([*prefixes, history.losses[0]])
        if name not in names:
            raise GraphError(
                f"{type(self).__name__} watches {name!r}, but the history has {', '.join(names)} "
                "in this fit. Name one of those, or give fit validation data."
            )
        is_loss = self.mode is None and name.removeprefix("val_") in history.losses
        self._sign = -1 if not is_loss and higher_is_better(name, self.mode) else 1
        self._best: int | None = None
        self._scanned, self._fit = trainer.position.first_epoch, trainer.position

    def _join(self, trainer: Trainer) -> None:
        """Start now, if a user's own callback passes on only some of the hooks."""
        if self._fit is not trainer.position:
            self.on_start(trainer)

    def _best_epoch(self, history: History) -> int | None:
        """The last epoch of this fit that improved on all before it by over `min_delta`."""
        values = history.get(self._name, [])
        for epoch in range(self._scanned, len(values)):
            best = math.inf if self._best is None else self._sign * values[self._best]
            if self._sign * values[epoch] < best - self.min_delta:
                self._best = epoch
        self._scanned = max(self._scanned, len(values))
        return self._best

    def _waited(self, trainer: Trainer) -> int:
        """How many epochs in a row have not improved."""
        assert trainer.position
        best, at = self._best_epoch(trainer.history), trainer.position
        since = max(at.first_epoch, at.extended_at, 0 if best is None else best + 1)
        return len(trainer.history.epoch_ends) - since


class WeightKeeper(Monitor):
    """The base of callbacks that keep the weights that a watched value belongs to.

    A step's loss is that of the weights before its update. So for an epoch of one step, the
    training values belong to the weights at its start.
    """

    def _keep_start(self, trainer: Trainer) -> None:
        assert trainer.position
        ends, first = trainer.history.epoch_ends, trainer.position.first_epoch
        length = trainer.position.plan.pass_length
        if length is None and len(ends) > first:  # an iterable's is known from its last pass
            length = ends[-1] - (ends[-2] if len(ends) > 1 else 0)
        if self._name in trainer.history.steps and length in (None, 1):
            trainer.start_weights = read_weights(trainer)

    def _scored_weights(self, trainer: Trainer) -> dict[str, Array] | None:
        """Those of the last epoch's value, unless they are the present ones."""
        before, end = [0, *trainer.history.epoch_ends[-2:]][-2:]
        lags = self._name in trainer.history.steps and end - before == 1
        return (lags and trainer.start_weights) or None


class EarlyStopping(WeightKeeper):
    """Ends a fit after `patience` epochs in a row in which `monitor` did not improve.

    `monitor` is by default "val_loss", or "loss" without validation. With `restore_best`, a fit
    that ends, early or not, is left with the weights of its best epoch.

    >>> w = nf.variable(1.0)
    >>> trainer = nf.Trainer(w * w, nf.optim.SGD(1.5), quiet=True)  # this rate diverges
    >>> trainer.fit(epochs=100, callbacks=[nf.EarlyStopping(patience=2)])
    <History of 3 epochs, 3 steps: loss 1>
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
        super().__init__(monitor, mode, min_delta)
        self.patience = whole_number("patience", patience, 0) or 1
        self.restore_best = restore_best

    __init__ = with_advice(__init__, {"restore_best_weights": "Use restore_best=."})

    def before_epoch(self, trainer: Trainer) -> None:
        self._join(trainer)
        if self.restore_best:
            self._keep_start(trainer)

    def on_epoch(self, trainer: Trainer) -> None:
        self._join(trainer)
        history = trainer.history
        if self._best_epoch(history) == len(history.epoch_ends) - 1 and self.restore_best:
            trainer.best_weights = self._scored_weights(trainer) or read_weights(trainer)
        if self._waited(trainer) >= self.patience:
            trainer.stop(final=True)

    def on_end(self, trainer: Trainer) -> None:
        # A fit that was only stopped may be resumed, and needs its weights as they are.
        assert trainer.position
        if self.restore_best and trainer.best_weights and trainer.position.is_complete:
            with trainer.session.lock:
                write_weights(trainer, trainer.best_weights)
                trainer.history.restored_epoch = self._best_epoch(trainer.history)


class ReduceOnPlateau(Monitor):
    """Multiplies the learning rate by `factor` after each `patience` epochs without improvement.

    `monitor` is as for `EarlyStopping`. The rate is not taken below `min_lr`.

    >>> trainer = nf.Trainer(0 * nf.variable(1.0), nf.optim.SGD(1.0), quiet=True)
    >>> history = trainer.fit(epochs=5, callbacks=[nf.ReduceOnPlateau(factor=0.5, patience=2)])
    >>> trainer.learning_rate
    0.25
    """

    def __init__(
        self,
        monitor: str | None = None,
        factor: float = 0.1,
        patience: int = 5,
        *,
        min_delta: float = 0.0,
        min_lr: float = 0.0,
        mode: str | None = None,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.factor = setting("factor", factor, below=1, positive=True)
        self.patience = whole_number("patience", patience, 0) or 1
        self.min_lr = setting("min_lr", min_lr)

    def on_epoch(self, trainer: Trainer) -> None:
        self._join(trainer)
        waited, rate = self._waited(trainer), trainer.learning_rate
        if waited and waited % self.patience == 0 and rate > self.min_lr * (1 + 1e-6):
            trainer.set_learning_rate(max(rate * self.factor, self.min_lr))
            trainer.display.note(
                f"After epoch {len(trainer.history.epoch_ends)}, the learning rate is "
                f"{trainer.learning_rate:.3g}."
            )


def read_weights(trainer: Trainer) -> dict[str, Array]:
    """The values of all that a fit changes in the model, by path."""
    variables = trainer.changing()
    return dict(zip(variables, trainer.session.read(variables.values()), strict=True))


def write_weights(trainer: Trainer, weights: dict[str, Any]) -> None:
    """The reverse of `read_weights`."""
    variables = trainer.variables() | trainer.changing()
    trainer.session.write({variables[path]: value for path, value in weights.items()})
