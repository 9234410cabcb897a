"""What live plots, gradient statistics and the NaN guard add to a run of 20 seconds.

The watched run is a new trainer's whole `fit`, with every frame drawn and encoded as for a
notebook. It is compared with the same `fit` without those three, and with as many bare steps, which
also lack its batching and its history. All three compile, and have their data on the device.
"""

import functools
import json
import math
from unittest import mock

import numpy as np

import nbflow as nf
from benchmarks.fit import bare_steps, seconds
from benchmarks.problems import problem
from benchmarks.relay import TURN_SECONDS, Runner, relay
from benchmarks.report import check
from benchmarks.workloads import Nbflow, graph
from nbflow.ir.traversal import rebuild
from nbflow.train import loop
from nbflow.train.monitoring.events import Watcher, watching
from nbflow.train.stepping import training
from nbflow.viz.plots import live_fit

SECONDS = 20
WORKLOADS = ("mlp", "gpt")
BATCHES = 256


class _Steps(Runner):
    def __init__(self, name, device, count):
        super().__init__()
        self.name, self.given, self.device, self.count = name, problem(name), device, count


class _Bare(_Steps):
    def work(self):
        return seconds(self._steps, Nbflow(self.name, self.given, self.device))

    def _steps(self, model):
        most = math.ceil(self.count * TURN_SECONDS / SECONDS / 2)
        for done in range(0, self.count, most):
            bare_steps(model, min(most, self.count - done))
            self.give_way()


class _Watched(_Steps):
    def __init__(self, *run):
        super().__init__(*run)
        may_go_on, pacer = loop.Loop._may_go_on, functools.partial(live_fit.Pacer, self.clock)

        def between_blocks(running):
            self.give_way()
            return may_go_on(running)

        self.patches += [
            mock.patch.object(loop.Loop, "_may_go_on", between_blocks),
            mock.patch.object(live_fit, "Pacer", pacer),
        ]

    def watcher(self, trainer):
        return live_fit.LiveFit(trainer, json.dumps)

    def work(self):
        """Every batch is of the same examples as the bare step's, so that both learn alike."""
        (loss, batch), session = graph(self.name, self.given), nf.Session(self.device)
        data = {x: session.put(np.concatenate([array] * BATCHES)) for x, array in batch.items()}
        trainer = nf.Trainer(loss, nf.optim.Adam(1e-3), session=session)
        with watching(self.watcher):
            return seconds(trainer.fit, data, steps=self.count, batch_size=len(self.given.x))


class _Unwatched(_Watched):
    """Users have no switch for the guard or the statistics, so this reaches inside."""

    watcher = Watcher

    def __init__(self, *run):
        super().__init__(*run)
        self.patches += [
            mock.patch.object(training, "_guarding", lambda values: rebuild),
            mock.patch.object(loop, "next_due", lambda statistics: math.inf),
        ]


def _steps_for(name, device):
    model, count = Nbflow(name, problem(name), device), 2
    bare_steps(model, 1)
    while (took := seconds(bare_steps, model, count)) < SECONDS / 40:
        count *= 2
    return round(count * SECONDS / took)


def _seconds(name, device, count):
    return relay([way(name, device, count) for way in (_Bare, _Unwatched, _Watched)])


def run(device):
    for name in WORKLOADS:
        count = _steps_for(name, device)
        _seconds(name, device, 1)  # each then finds its kernels in the cache
        bare, unwatched, watched = _seconds(name, device, count)
        for baseline, plain in (("an unwatched fit", unwatched), ("bare steps", bare)):
            detail = f"{watched:.1f} s against {plain:.1f} s, {count} steps"
            check(f"{name}, what watching adds to {baseline}", watched / plain - 1, 0.1, detail)
