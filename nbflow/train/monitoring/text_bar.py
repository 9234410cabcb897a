"""The progress of a fit in a terminal or a log."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

from nbflow.train.monitoring.events import Progress, Watcher


class TextBar(Watcher):
    """A bar on stderr with the latest values, and then any flags about the gradients."""

    def start(self, progress: Progress) -> None:
        # Every redraw stays in a log, so there they are rare.
        interval = 0.1 if sys.stderr.isatty() else 5
        self._bar = tqdm(
            total=progress.steps, initial=progress.step, unit="step", mininterval=interval
        )

    def note(self, text: str) -> None:
        tqdm.write(text)

    def show(self, key: int, content: Any) -> None:
        if isinstance(content, str):
            self.note(content)

    def update(self, progress: Progress) -> None:
        history, bar = self.trainer.history, self._bar
        latest = ", ".join(f"{k} {x:.4g}" for k in history.losses for x in history.steps[k][-1:])
        of = "" if progress.epochs is None else f"/{progress.epochs}"
        bar.total = progress.steps
        bar.set_description_str(f"epoch {progress.epoch}{of}", refresh=False)
        bar.set_postfix_str(history.summary() if progress.epoch else latest, refresh=False)
        bar.update(progress.step - bar.n)

    def end(self, progress: Progress) -> None:
        self.update(progress)
        self._bar.close()
        for flag in self.trainer.history.flags:
            self.note(flag)
        if progress.background and progress.error:  # no traceback shows until `wait` is called
            self.note(f"{type(progress.error).__name__}: {progress.error}")
