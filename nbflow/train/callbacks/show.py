"""`Show`: a callback that puts a figure, images or text in the live display."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbflow.ir.habits import misfit
from nbflow.train.fit_plan import whole_number
from nbflow.train.trainer import Trainer


class Show:
    """Shows what `fn(trainer)` gives every `every_epochs` epochs.

    In a notebook, each result takes the place of the one before. Elsewhere, only text is printed.

    >>> w = nf.variable(0.0)
    >>> show = nf.Show(lambda trainer: f"w is {nf.run(w)}", every_epochs=2)
    >>> history = nf.Trainer(-w, nf.optim.SGD(1.0), quiet=True).fit(epochs=4, callbacks=[show])
    """

    def __init__(self, fn: Callable[[Trainer], Any], every_epochs: int = 1) -> None:
        if not callable(fn):
            raise misfit(
                f"Show takes a function of the trainer, not a {type(fn).__name__}",
                "Write nf.Show(lambda trainer: nf.run(samples)).",
            )
        self.fn, self.every_epochs = fn, whole_number("every_epochs", every_epochs, 1) or 1

    def on_epoch(self, trainer: Trainer) -> None:
        if self._is_due(trainer):
            trainer.display.show(id(self), self.fn(trainer))

    def _is_due(self, trainer: Trainer) -> bool:
        assert trainer.position
        epochs = len(trainer.history.epoch_ends) - trainer.position.first_epoch
        return epochs % self.every_epochs == 0
