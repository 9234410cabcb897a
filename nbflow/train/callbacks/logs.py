"""Callbacks that write the history to files: `CSVLog` and `TensorBoardLog`.

Each writes its file afresh from the history when a fit starts or resumes, and then appends. So
however a fit was interrupted, or from whichever checkpoint it goes on, no row is missing or twice.
"""

from __future__ import annotations

import io
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nbflow.formats.files import require_writable, write_whole
from nbflow.ir.errors import FormatError
from nbflow.train.monitoring.history import History
from nbflow.train.monitoring.log_files import csv_text, is_same_run, read_history
from nbflow.train.trainer import Trainer

_STEPS_APART = 50


class _Log:
    def __init__(self, path: Path) -> None:
        require_writable(path.parent)
        self.path = path
        self._names: list[str] | None = None

    def on_start(self, trainer: Trainer) -> None:
        if self.path.exists() and not self._is_own(trainer.history):
            aside = next(path for path in self._places_aside() if not path.exists())
            aside.parent.mkdir(exist_ok=True)
            self.path.replace(aside)
            trainer.display.note(f"{self.path} is of another run, so it is kept as {aside}.")
        self._names = None
        self.on_epoch(trainer)

    def on_epoch(self, trainer: Trainer) -> None:
        history = trainer.history
        if self._names != list(history):
            write_whole(self.path, self._encoded(history, 0))
        elif self._written < len(history.epoch_ends):
            with self.path.open("ab") as file:
                file.write(self._encoded(history, self._written))
        self._written: int = len(history.epoch_ends)
        self._names = list(history) if self._written else None

    def on_interrupt(self, trainer: Trainer) -> None:
        if self._names:
            self.on_epoch(trainer)

    def _encoded(self, history: History, first: int) -> bytes:
        raise NotImplementedError

    def _is_own(self, history: History) -> bool:
        raise NotImplementedError

    def _places_aside(self) -> Iterator[Path]:
        raise NotImplementedError


class CSVLog(_Log):
    """Writes a row for each epoch to `path`: `epoch`, `step`, and the values in the history.

    >>> import tempfile
    >>> log = nf.CSVLog(f"{tempfile.mkdtemp()}/run.csv")
    >>> trainer = nf.Trainer(-nf.variable(1.0), nf.optim.SGD(1.0), quiet=True)
    >>> history = trainer.fit(epochs=2, callbacks=[log])
    >>> log.path.read_text().split()
    ['epoch,step,loss', '1,1,-1.0', '2,2,-2.0']
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if (path := Path(path).expanduser()).is_dir():
            raise IsADirectoryError(
                f'{path} is a folder. Name a file, such as "{path / "log.csv"}".'
            )
        super().__init__(path)

    def _encoded(self, history: History, first: int) -> bytes:
        return csv_text(history, first).encode()

    def _is_own(self, history: History) -> bool:
        try:
            logged = read_history(self.path)
        except FormatError:
            return not self.path.stat().st_size
        header = csv_text(logged, 0).partition("\n")[0]
        unedited = self.path.read_text("utf-8").partition("\n")[0] == header
        return unedited and (not logged.epoch_ends or is_same_run(logged, history))

    def _places_aside(self) -> Iterator[Path]:
        return (self.path.with_stem(f"{self.path.stem}.{n}") for n in itertools.count(1))


class TensorBoardLog(_Log):
    """Writes each epoch's values for TensorBoard, and those of every 50th step under `steps/`.

    It needs the `tensorboard` extra.

    >>> log = nf.TensorBoardLog("runs/first")  # doctest: +SKIP
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            import tensorboard  # noqa: F401
        except ModuleNotFoundError as error:
            error.add_note('Install the tensorboard extra: pip install ".[tensorboard]".')
            raise
        super().__init__(Path(folder).expanduser() / "events.out.tfevents.nbflow")

    def _encoded(self, history: History, first: int) -> bytes:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        buffer = io.BytesIO()
        writer = RecordWriter(buffer)
        if not first:
            writer.write(
                Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
            )
        for step, values in _points(history, first):
            event = Event(wall_time=time.time(), step=step)
            for tag, value in values.items():
                event.summary.value.add(tag=tag, simple_value=value)
            writer.write(event.SerializeToString())
        return buffer.getvalue()

    def _is_own(self, history: History) -> bool:
        """A run is known by its first point."""
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        events = (e for e in LegacyEventFileLoader(str(self.path)).Load() if e.summary.value)
        if (event := next(events, None)) is None:
            return True
        step, values = next(_points(history, 0), (None, {}))
        first = event.summary.value[0]
        return (
            event.step == step
            and float(np.float32(values.get(first.tag, np.nan))) == first.simple_value
        )

    def _places_aside(self) -> Iterator[Path]:
        return (self.path.parent / f"earlier-{n}" / self.path.name for n in itertools.count(1))


def _points(history: History, first: int) -> Iterator[tuple[int, dict[str, float]]]:
    """Steps and their values, from the epoch numbered `first`."""
    ends = history.epoch_ends
    for epoch in range(first, len(ends)):
        start = ends[epoch - 1] if epoch else 0
        for step in range(start + -start % _STEPS_APART, ends[epoch], _STEPS_APART):
            yield step, {f"steps/{name}": values[step] for name, values in history.steps.items()}
        row = {name: values[epoch] for name, values in history.items()}
        yield ends[epoch], {name: value for name, value in row.items() if not np.isnan(value)}
