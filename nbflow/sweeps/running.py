"""`nf.sweep`: handing trials to Dask, and taking in what comes back."""

from __future__ import annotations

import os
import pickle
import queue
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeAlias

import distributed

from nbflow.ir.errors import DTypeError, GraphError
from nbflow.ir.messages import warn
from nbflow.ir.types import default_float
from nbflow.runtime.config.device_config import whole_number
from nbflow.runtime.setup import PRECISIONS
from nbflow.support.interrupts import uninterrupted
from nbflow.sweeps.cluster import local_client, local_share
from nbflow.sweeps.displays import Display, new_display
from nbflow.sweeps.grid import expand
from nbflow.sweeps.result import SweepResult
from nbflow.sweeps.serialisation import pack
from nbflow.sweeps.table import tally
from nbflow.sweeps.trial_store import TrialStore
from nbflow.sweeps.trials import Trial
from nbflow.sweeps.worker import SweepSettings, run_trial

Future: TypeAlias = "distributed.Future[bytes]"

_POLL_SECONDS = 0.2


def sweep(
    trial: Callable[..., Any],
    grid: Any,
    client: distributed.Client | None = None,
    *,
    folder: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    seed: int = 0,
    precision: str = "float32",
) -> SweepResult:
    """Call `trial(**params)`, which returns a `Trainer` or a dict, for each point of `grid`.

    `grid` is a dict of lists or a list of dicts. Each trial starts with a fresh default session and
    `nf.seed(seed)`. Without a `client`, the trials run on `workers` local processes. Finished
    trials are kept in `folder`, and skipped the next time. An interrupt returns what is finished.
    `precision` is that of the trials' sessions.

    >>> result = nf.sweep(lambda lr: {"loss": lr**2}, {"lr": [0.5, 0.1]}, workers=1)
    >>> result.best("loss")
    <Trial lr=0.1: finished>
    """
    trials = [Trial(params) for params in expand(trial, grid)]
    if client is not None and not isinstance(client, distributed.Client):
        raise DTypeError(f"client is a distributed.Client, not a {type(client).__name__}.")
    if client is not None and workers is not None:
        raise GraphError("workers= sizes the local cluster. With a client, scale its own cluster.")
    share = local_share(len(trials), workers) if client is None else None
    seed = whole_number("seed", seed, 0, 2**63 - 1)
    if precision not in PRECISIONS:
        raise GraphError(f"precision is one of {', '.join(PRECISIONS)}, not {precision!r}.")
    function = pack(trial, "The trial function")
    settings = SweepSettings(
        f"nbflow-sweep-{uuid.uuid4().hex}", function, seed, str(default_float()), precision, share
    )
    store = None
    if folder is not None:
        deciding = [seed, settings.default_float, *[precision] * (precision != "float32")]
        store = TrialStore(Path(folder).expanduser(), trial, trials, *deciding)
        store.restore()
    run = _Run(trials, settings, store)
    display = new_display(trials)
    try:
        display.show()
        with ExitStack() as stack:
            if run.waiting():
                run.finish(stack.enter_context(local_client(share)) if share else client, display)
    except KeyboardInterrupt:
        run.cancel_the_rest()
        print(f"The sweep was interrupted: {tally(trials)}.")
    finally:
        display.show(last=True)
    if lacks := next((t.report["lacks"] for t in trials if t.report.get("lacks")), None):
        warn(f"{lacks} has no {precision}, so the trials ran in float32.")
    return SweepResult(trials)


class _Run:
    """One sweep in progress: it submits the trials that are missing, and collects them."""

    def __init__(
        self, trials: list[Trial], settings: SweepSettings, store: TrialStore | None
    ) -> None:
        self._trials, self._settings, self._store = trials, settings, store
        self._arguments = {n: _arguments(trials[n]) for n in self.waiting()}
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        """Reports, and futures that are done."""
        self._open: dict[Future, int] = {}

    def waiting(self) -> list[int]:
        return [n for n, trial in enumerate(self._trials) if trial.status in ("waiting", "running")]

    def finish(self, client: Any, display: Display) -> None:
        name = self._settings.name
        client.subscribe_topic(name, lambda event: self._inbox.put(event[1]))
        try:
            client.register_plugin(self._settings, name)
            self._submit(client, self.waiting())
            self._collect(display)
            # Dask also blames the trials that were only queued on a worker when it died.
            blamed = [n for n, t in enumerate(self._trials) if "KilledWorker" in (t.error or "")]
            for number in blamed if len(blamed) > 1 else ():
                self._trials[number].status, self._trials[number].error = "waiting", None
                self._submit(client, [number])
                self._collect(display)
        finally:
            if client.status == "running":
                for future in [future for future in self._open if future.done()]:
                    self._take(future)
                if self._open:
                    distributed.Event(name, client).set()
                client.cancel(list(self._open))
                client.unsubscribe_topic(name)
                with suppress(OSError, ValueError):  # a worker is dying, or never got it
                    client.unregister_worker_plugin(name)

    def cancel_the_rest(self) -> None:
        for number in self.waiting():
            trial = self._trials[number]
            trial.status, trial.error = "cancelled", "CancelledError: the sweep was interrupted"

    def _submit(self, client: Any, numbers: Sequence[int]) -> None:
        group = f"trial-{uuid.uuid4().hex}"
        futures = client.map(
            run_trial,
            numbers,
            *zip(*(self._arguments[number] for number in numbers), strict=True),
            key=[(group, number) for number in numbers],
            sweep=self._settings.name,
        )
        self._open.update(zip(futures, numbers, strict=True))
        for future in futures:
            future.add_done_callback(self._inbox.put)

    def _collect(self, display: Display) -> None:
        while self._open:
            with suppress(queue.Empty):
                message = self._inbox.get(timeout=_POLL_SECONDS)
                if isinstance(message, distributed.Future):
                    self._take(message)
                elif (trial := self._trials[message["number"]]).status in ("waiting", "running"):
                    trial.status, trial.report = "running", message
            display.show()

    def _take(self, future: Future) -> None:
        trial = self._trials[self._open[future]]
        try:
            outcome = vars(pickle.loads(future.result())) | {"params": trial.params}
        except Exception as error:
            outcome = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
        with uninterrupted():
            vars(trial).update(outcome)
            del self._open[future]
            if self._store and trial.status == "finished":
                self._store.save(trial)
        future.release()


def _arguments(trial: Trial) -> tuple[bytes, dict[str, Future]]:
    """A trial's parameters: pickled, or Dask would search them for tasks; and its futures."""
    futures = {k: v for k, v in trial.params.items() if isinstance(v, distributed.Future)}
    local = {name: value for name, value in trial.params.items() if name not in futures}
    return pack(local, f"The parameters {trial.label}"), futures
