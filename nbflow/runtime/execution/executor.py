"""The worker threads that run submitted steps, and steps on several devices.

Only they run pieces, so an interrupt never lands in the middle of one: it marks the job as stopped,
as an error does, and the pieces that are left pass through the schedule without doing anything.
They never take the session's lock, so whoever holds it can wait for them.
"""

from __future__ import annotations

import concurrent.futures as futures
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbflow.ir.errors import DeviceError
from nbflow.runtime.execution.schedule import Piece, Ready, Schedule
from nbflow.support.interrupts import stopping_when, uninterrupted

_MOST_THREADS = 4096
"""Threads start on demand. The schedule limits the work, and a callback must not hold it up."""


class _Working(threading.local):
    job: Job | None = None


_working = _Working()


class Job(futures.Future[Any]):
    """The future of one run of a program. Interrupting a wait for it stops the run."""

    def __init__(self, run: Any, feeds: Any, nest: Callable[[Any], Any], *, awaited: bool) -> None:
        super().__init__()
        self._run, self._nest = run, nest
        self._feeds = dict(feeds or {})  # data from `put` is freed when its handle goes
        self.awaited = awaited
        """Whether the thread that called the step is waiting for it."""
        self.failure: BaseException | None = None
        self._outcome: list[Any] = []
        # An interrupt can leave a future's own condition locked, and with it the worker stuck.
        self._unfinished, self._finished, self._process = threading.Lock(), False, os.getpid()
        self._unfinished.acquire()
        self.add_done_callback(Job._wake)  # type: ignore[arg-type]

    def _wake(self) -> None:
        self._finished = True
        self._unfinished.release()

    def join(self) -> None:
        while not self._finished:
            if os.getpid() != self._process:
                raise DeviceError("This step was submitted before a fork. Only the parent runs it.")
            if self._unfinished.acquire(timeout=0.1):  # on Windows, Ctrl-C ends no longer wait
                self._unfinished.release()

    def stop(self, error: BaseException | None = None) -> None:
        """Skip whatever has not begun. The first reason is the one reported."""
        if self.failure is None:
            self.failure = error or futures.CancelledError("The step was stopped.")

    def result(self, timeout: float | None = None) -> Any:
        try:
            if timeout is None:
                self.join()
            return super().result(timeout)
        except KeyboardInterrupt:
            self.stop()
            raise

    def perform(self, entry: Ready) -> None:
        if not entry.position and not self.set_running_or_notify_cancel():
            self.stop()
        if self.failure is None:
            _working.job = self
            try:
                with stopping_when(lambda: self.failure is not None):
                    value = entry.piece.action(self._run)
                self._outcome = [self._nest(value)] if entry.last else []
            except BaseException as error:
                self.stop(error)
            finally:
                _working.job = None

    def conclude(self) -> None:
        self._run, self._nest, self._feeds = None, list, {}
        if self._outcome:  # it has committed, whatever has tried to stop it since
            self.set_result(self._outcome.pop())
        elif not self.cancelled():
            self.set_exception(self.failure)


class Executor:
    """Runs the pieces of jobs on threads, as the schedule lets them start."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.renew_threads()
        self.claimed = schedule.queues.keys()
        """The devices that have unfinished jobs."""

    def renew_threads(self) -> None:
        """Start with no threads and no jobs, as a forked child has to."""
        self._jobs: dict[Job, set[str]] = {}
        self._lock = threading.Lock()
        self._threads = futures.ThreadPoolExecutor(_MOST_THREADS, "nbflow-executor")

    def submit(self, job: Job, pieces: Sequence[Piece]) -> None:
        """Start `job` when its devices are free. Its first piece comes before all others."""
        _refuse_nesting()
        with uninterrupted(), self._lock:
            self._jobs[job] = {piece.device for piece in pieces}
            self._hand_over(self._schedule.add(job, pieces))

    def wait(self, devices: Iterable[str] | None = None) -> None:
        """Wait for the jobs of some devices, or of all. Their errors stay with their futures."""
        if not self._jobs:
            return
        _refuse_nesting()
        names = None if devices is None else set(devices)
        jobs = [job for job, used in self._jobs.copy().items() if names is None or used & names]
        try:
            for job in jobs:
                job.join()
        except KeyboardInterrupt:
            for job in jobs:
                if not job.awaited:
                    job.stop()
            raise

    def close(self) -> None:
        self.wait()
        self._threads.shutdown(wait=False)

    def _hand_over(self, entries: Iterable[Ready]) -> None:
        for entry in entries:
            self._threads.submit(self._work, [entry])

    def _work(self, mine: list[Ready]) -> None:
        """Keep the quick pieces and one other, and hand the rest to other threads."""
        while mine:
            entry = mine.pop(0)
            job: Job = entry.progress.job
            job.perform(entry)
            with self._lock:
                mine += self._schedule.finish(entry)
            if entry.last:  # its callbacks may block, or wait for other jobs
                self._hand_over(mine)
                job.conclude()
                del self._jobs[job]
                return
            slow = [each for each in mine if not each.piece.quick]
            self._hand_over(slow[1:])
            mine = [each for each in mine if each.piece.quick] + slow[:1]


def _refuse_nesting() -> None:
    if _working.job:
        raise DeviceError(
            "A NumPy op cannot wait for a session while a step is running it on a worker thread. "
            "Make what it needs an input of the op."
        )
