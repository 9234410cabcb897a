"""Long runs that take short turns, so that a host whose speed drifts slows them all alike."""

import threading
from contextlib import ExitStack
from time import perf_counter
from unittest import mock

TURN_SECONDS = 0.25


class Runner:
    """For its `work`, `time.perf_counter` stands still between turns."""

    def __init__(self):
        self.patches = [mock.patch("time.perf_counter", self.clock)]
        """In force during its turns only."""
        self.result, self.over = None, False
        self._go, self._back = threading.Semaphore(0), threading.Semaphore(0)
        self._away = 0.0
        threading.Thread(target=self._main, daemon=True).start()

    def work(self):
        """Returns the result. It calls `give_way` often, at moments when its device is idle."""
        raise NotImplementedError

    def clock(self):
        return perf_counter() - self._away

    def give_way(self):
        left = perf_counter()
        if left - self._turn_began >= TURN_SECONDS:
            self._back.release()
            self._go.acquire()
            self._away += perf_counter() - left

    def take_turn(self):
        with ExitStack() as stack:
            for patch in self.patches:
                stack.enter_context(patch)
            self._turn_began = perf_counter()
            self._go.release()
            self._back.acquire()

    def _main(self):
        self._go.acquire()
        try:
            self.result = self.work()
        finally:
            self.over = True
            self._back.release()


def relay(runners):
    """The result of each runner."""
    while unfinished := [runner for runner in runners if not runner.over]:
        for runner in unfinished:
            runner.take_turn()
    return [runner.result for runner in runners]
