"""Whether the device works while an iterable prepares its next batch.

The iterable sleeps for as long as a step takes. The figure is the time of a fit over it, divided by
that of a fit over ready batches: 1 if the two overlap wholly, and 2 if they take turns.
"""

import time

import numpy as np

import nbflow as nf
from benchmarks.report import check

STEPS = 20

FEATURES = 64
"""Few, so that a step is work on the device. The upload of a batch overlaps with nothing."""


def ratio(device, width, accumulate):
    x = nf.placeholder(("batch", FEATURES))
    net = nf.nn.Sequential(
        nf.nn.Dense(FEATURES, width),
        *(part for _ in range(4) for part in (nf.nn.Dense(width, width), nf.tanh)),
    )
    trainer = nf.Trainer(
        nf.mean(net(x) ** 2),
        nf.optim.SGD(),
        accumulate=accumulate,
        session=nf.Session(device),
        quiet=True,
    )
    batch, count = {x: np.ones((width, FEATURES), "float32")}, STEPS * accumulate

    def seconds(pause):
        began = time.perf_counter()
        trainer.fit(time.sleep(pause) or batch for _ in range(count))
        return time.perf_counter() - began

    seconds(0)
    ready = seconds(0)
    return seconds(ready / count) / ready


def run(device):
    for accumulate in (1, 4):
        figure = ratio(device, 4096 if device == "gpu" else 512, accumulate)
        check(f"a slow iterable over ready batches, accumulating {accumulate}", figure, 1.3)
