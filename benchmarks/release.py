"""Small workloads' start, step, `run`, `evaluate` and `fit`, over the release's in git history."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.layouts import LAYOUTS
from benchmarks.problems import MAIN
from benchmarks.report import check

RELEASE, ROUNDS = "426073a", 7
ROOT = Path(__file__).parents[1]
WORKLOADS = *MAIN, "lstm", "odd", *LAYOUTS

MEASURE = """
import json, sys, time, timeit
import numpy as np
import nbflow as nf
from benchmarks.layouts import LAYOUTS
from benchmarks.problems import problem
from benchmarks.workloads import graph

name, device = sys.argv[1:]
given = np.random.default_rng(0) if name in LAYOUTS else problem(name)
nf.Session(device).put([0.0])
start = time.perf_counter()
session = nf.Session(device)
loss, arrays = LAYOUTS[name](given) if name in LAYOUTS else graph(name, given)
feeds = {tensor: session.put(array) for tensor, array in arrays.items()}
step = session.compile([], updates=nf.optim.Adam(1e-3).updates(loss))
step(feeds)
session.synchronize()
seconds = {"start": time.perf_counter() - start}

def each(function, *args):
    def calls(count):
        for _ in range(count):
            function(*args)
        session.synchronize()

    calls(1)
    count = max(1, int(0.5 / timeit.timeit(lambda: calls(10), number=1)))
    return sorted(timeit.repeat(lambda: calls(count), number=1))[2] / count

seconds["step"] = each(step, feeds)
seconds["run"] = each(session.run, loss, arrays)
if name not in LAYOUTS:  # a trainer takes rows
    trainer = nf.Trainer(loss, nf.optim.Adam(), session=session, quiet=True)
    seconds["evaluate"] = each(trainer.evaluate, arrays)
    batches = {"tiny": 2000, "mlp": 64, "odd": 64, "pinn": 64}.get(name, 4)
    data = {x: np.concatenate([array] * batches)[:-1] for x, array in arrays.items()}
    fit = lambda: trainer.fit(data, batch_size=len(given.x), epochs=2)
    seconds["fit"] = sorted(timeit.repeat(fit, number=1, repeat=6)[1:])[2]
print(json.dumps(seconds))
"""
"""It runs in either tree, so it uses only what both have."""


def _seconds(tree, name, device):
    """Of a step, to the first step with an empty cache, of `run` and `evaluate`, and of a fit."""
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-c", MEASURE, name, device]
        environment = os.environ | {"NBFLOW_CACHE": empty}
        return json.loads(subprocess.check_output(command, cwd=tree, env=environment, timeout=120))


def run(device, names=WORKLOADS):
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", RELEASE, "nbflow"], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=old, check=True)
        shutil.copytree(ROOT / "benchmarks", Path(old, "benchmarks"))
        for name in names:
            rounds = [[_seconds(tree, name, device) for tree in (ROOT, old)] for _ in range(ROUNDS)]
            for what in rounds[0][0]:
                now, then = np.transpose([[each[what] for each in turn] for turn in rounds])
                detail = f"{np.median(now):.3g} s against {np.median(then):.3g} s"
                # A shared host changes its speed, so each turn is compared with the one beside it.
                check(f"{name}, {what} over the release's", np.median(now / then), 1, detail)
