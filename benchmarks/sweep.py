"""Eight single-threaded trials on one worker and on two, with the start of the cluster."""

import time

import nbflow as nf
from benchmarks.report import check
from nbflow.sweeps.cluster import Share, local_client
from nbflow.train.monitoring.events import Watcher, watching


def _trial(lr, steps):
    nf.default_session().configure("cpu", nf.DeviceConfig(threads=1))
    data = nf.datasets.digits()
    x, y = nf.placeholder(("batch", 64)), nf.placeholder(("batch",), "int64")
    net = nf.nn.Sequential(nf.nn.Dense(64, 256), nf.tanh, nf.nn.Dense(256, 10))
    trainer = nf.Trainer(nf.softmax_cross_entropy(net(x), y), nf.optim.SGD(lr))
    trainer.fit({x: data.train_x, y: data.train_y}, steps=steps, batch_size=256)
    return trainer


def _steps_that_take(seconds):
    with watching(Watcher):
        _trial(0.01, 10)
        start = time.perf_counter()
        _trial(0.01, 3000)
    return round(3000 * seconds / (time.perf_counter() - start))


def _seconds(workers, steps):
    start = time.perf_counter()
    with local_client(Share(workers, threads=1, cards=0)) as client:
        grid = {"lr": [0.01 * n for n in range(1, 9)], "steps": [steps]}
        trials = nf.sweep(_trial, grid, client).trials
    assert not any(trial.error for trial in trials), [trial.error for trial in trials]
    return time.perf_counter() - start


def run(device, seconds_each=5):
    steps = _steps_that_take(seconds_each)
    one, two = _seconds(1, steps), _seconds(2, steps)
    detail = f"{one / two:.2f} times sooner: {two:.1f} s against {one:.1f} s"
    check("sweep, time on two workers over that on one", two / one, 1 / 1.7, detail)
