"""What live plots, gradient statistics and the NaN guard add to a run of 20 seconds.

The watched run is a new trainer's whole `fit`, with every frame drawn and encoded as for a
notebook. It is compared with the same `fit` without those three, and with as many bare steps, which
also lack its batching and its history. All three compile, and have their data on the device.
"""

import json
import math
from unittest import mock

import numpy as np

import nbflow as nf
from benchmarks.fit import bare_steps, seconds
from benchmarks.problems import problem
from benchmarks.report import check
from benchmarks.workloads import Nbflow, graph
from nbflow.ir.traversal import rebuild
from nbflow.train import loop, steps
from nbflow.train.events import Watcher, watching
from nbflow.viz.plots.live_fit import LiveFit

SECONDS, ROUNDS = 20, 2
WORKLOADS = ("mlp", "gpt")
BATCHES = 256


def _bare(name, given, device, count):
    return seconds(bare_steps, Nbflow(name, given, device), count)


def _fit(name, given, device, count, watcher):
    """Every batch is of the same examples as the bare step's, so that both learn alike."""
    (loss, batch), session = graph(name, given), nf.Session(device)
    data = {x: session.put(np.concatenate([array] * BATCHES)) for x, array in batch.items()}
    trainer = nf.Trainer(loss, nf.optim.Adam(1e-3), session=session)
    with watching(watcher):
        return seconds(trainer.fit, data, steps=count, batch_size=len(given.x))


def _watched(*run):
    return _fit(*run, lambda trainer: LiveFit(trainer, json.dumps))


def _unwatched(*run):
    """Users have no switch for the guard or the statistics, so this reaches inside."""
    with (
        mock.patch.object(steps, "_guarding", lambda values: rebuild),
        mock.patch.object(loop, "next_due", lambda statistics: math.inf),
    ):
        return _fit(*run, Watcher)


def _steps_for(name, given, device):
    model, count = Nbflow(name, given, device), 2
    bare_steps(model, 1)
    while (took := seconds(bare_steps, model, count)) < SECONDS / 40:
        count *= 2
    return round(count * SECONDS / took)


def run(device):
    ways = _bare, _unwatched, _watched
    for name in WORKLOADS:
        given = problem(name)
        count = _steps_for(name, given, device)
        for way in ways:
            way(name, given, device, 1)  # each then finds its kernels in the cache
        rounds = [[way(name, given, device, count) for way in ways] for _ in range(ROUNDS)]
        bare, unwatched, watched = np.min(rounds, 0)
        for baseline, plain in (("an unwatched fit", unwatched), ("bare steps", bare)):
            detail = f"{watched:.1f} s against {plain:.1f} s, {count} steps"
            check(f"{name}, what watching adds to {baseline}", watched / plain - 1, 0.1, detail)
