"""Running one trial on a Dask worker, in a session of its own."""

from __future__ import annotations

import math
import pickle
import threading
import time
import traceback
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import distributed
import threadpoolctl

from nbflow.ir.errors import DTypeError
from nbflow.ir.types import default_float, set_default_float
from nbflow.ops.core import seeds
from nbflow.runtime.session import Session, set_default_session
from nbflow.sweeps.cluster import Share, config_for
from nbflow.sweeps.grid import plain
from nbflow.sweeps.serialisation import pack
from nbflow.sweeps.trials import Trial, thin_curves
from nbflow.train.monitoring.events import Progress, Watcher, watching
from nbflow.train.trainer import Trainer

_REPORT_SECONDS = 0.5
_PATIENCE_SECONDS = 1.0
"""How long a trial waits for the process, before it asks for a worker that may be free."""

_one_at_a_time = threading.Lock()
"""The default session and the seed belong to the process, so it runs one trial at a time."""


@dataclass
class SweepSettings(distributed.WorkerPlugin):
    """What all trials of a sweep have in common.

    As a plugin it is sent once, and reaches workers that join later. As an input of the tasks it
    would draw them all to the one worker that has it.
    """

    name: str
    """Also of the topic for reports, and of the event that calls the sweep off."""
    function: bytes = field(repr=False)
    seed: int
    default_float: str
    precision: str
    share: Share | None


def run_trial(number: int, params: bytes, futures: dict[str, Any], *, sweep: str) -> bytes:
    """A packed `Trial`. `futures` has the parameters that were already on the cluster."""
    if not _one_at_a_time.acquire(timeout=_PATIENCE_SECONDS):
        raise distributed.Reschedule
    record, began = Trial({}), time.perf_counter()
    try:
        settings: Any = distributed.get_worker().plugins[sweep]
        channel = _Channel(number, sweep, record)
        channel.report({})
        with (
            _fresh_defaults(settings, record),
            watching(lambda trainer: _Reporter(trainer, channel)),
        ):
            _record(record, pickle.loads(settings.function)(**pickle.loads(params), **futures))
    except (Exception, SystemExit) as error:
        record.status, record.error = "failed", f"{type(error).__name__}: {error}"
        record.traceback = traceback.format_exc()
    finally:
        _one_at_a_time.release()
    record.seconds = time.perf_counter() - began
    return pack(record, "The result of the trial")


@contextmanager
def _fresh_defaults(settings: SweepSettings, record: Trial) -> Iterator[None]:
    """A new session, seed and float type, for a while: a worker may be the user's thread."""
    config, float_before = config_for(distributed.get_worker(), settings.share), default_float()
    with warnings.catch_warnings():  # the sweep says it once, for all its trials
        warnings.filterwarnings("ignore", ".*bfloat16")
        session = Session(config=config, precision=settings.precision)
    record.report = {"lacks": session.setup.lacks}
    with (
        session,
        seeds.derived(settings.name),
        threadpoolctl.threadpool_limits(config.threads),
    ):
        session_before = set_default_session(session)
        try:
            set_default_float(settings.default_float)
            seeds.seed(settings.seed)
            yield
        finally:
            set_default_float(float_before)
            if last := set_default_session(session_before):
                last.close()


def _record(record: Trial, returned: Any) -> None:
    if not isinstance(returned, Trainer | Mapping):
        raise DTypeError(
            f"A trial returns its Trainer or a dict, but this one returned a "
            f"{type(returned).__name__}."
        )
    parts = returned if isinstance(returned, Mapping) else {"": returned}
    if trainer := next((part for part in parts.values() if isinstance(part, Trainer)), None):
        record.history, variables = trainer.wait(), trainer.variables()
        record.weights = dict(zip(variables, trainer.session.read(variables.values()), strict=True))
        record.results = dict(trainer.history.results)
    record.results |= {name: plain(part) for name, part in parts.items() if part is not trainer}
    record.status = "finished"


class _Channel:
    """The connection to the sweep: curves go out, and the word to stop comes in."""

    def __init__(self, number: int, name: str, record: Trial) -> None:
        self.record, self._number, self._name = record, number, name
        self._worker, self._called_off = distributed.get_worker(), distributed.Event(name)
        self.due = -math.inf

    def report(self, news: dict[str, Any]) -> None:
        if self._called_off.is_set():
            raise CancelledError("the sweep was interrupted")
        self._worker.log_event(self._name, {"number": self._number, **news})
        self.due = time.perf_counter() + _REPORT_SECONDS


class _Reporter(Watcher):
    def __init__(self, trainer: Trainer, channel: _Channel) -> None:
        super().__init__(trainer)
        self._channel, channel.record.history = channel, trainer.history

    def update(self, progress: Progress) -> None:
        if time.perf_counter() >= self._channel.due:
            done = progress.step / progress.steps if progress.steps else 0.0
            self._channel.report({"done": done, "curves": thin_curves(self.trainer.history)})
