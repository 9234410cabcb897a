"""The small workloads' step, start, `evaluate` and `run`, over the release's in git's history."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.problems import MAIN
from benchmarks.report import check

RELEASE, ROUNDS = "426073a", 7
ROOT = Path(__file__).parents[1]
MEASURES = "step", "start", "evaluate", "run"

MEASURE = """
import sys, time, timeit
import nbflow as nf
from benchmarks.problems import problem
from benchmarks.workloads import Nbflow, graph

name, device = sys.argv[1:]
given = problem(name)
nf.Session(device).put([0.0])
start = time.perf_counter()
model = Nbflow(name, given, device)

def steps(count):
    for _ in range(count):
        model.step()
    model.wait()

steps(1)
start = time.perf_counter() - start

def each(calls):
    count = max(1, int(1 / timeit.timeit(lambda: calls(10), number=1)))
    return sorted(timeit.repeat(lambda: calls(count), number=1))[2] / count

step = each(steps)
loss, arrays = graph(name, given)
trainer = nf.Trainer(loss, nf.optim.Adam(1e-3), session=model.session)
trainer.evaluate(arrays)
evaluate = each(lambda count: [trainer.evaluate(arrays) for _ in range(count)])
model.session.run(loss, arrays)
run = each(lambda count: [model.session.run(loss, arrays) for _ in range(count)])
print([step, start, evaluate, run])
"""
"""It runs in either tree, so it uses only what both have."""


def _seconds(tree, name, device):
    """Of a step, to the first step with an empty cache, and of `evaluate` and `run` on a batch."""
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-c", MEASURE, name, device]
        environment = os.environ | {"NBFLOW_CACHE": empty}
        return json.loads(subprocess.check_output(command, cwd=tree, env=environment, timeout=120))


def run(device, names=MAIN):
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=old, check=True)
        for name in names:
            rounds = [[_seconds(tree, name, device) for tree in (ROOT, old)] for _ in range(ROUNDS)]
            for what, (now, then) in zip(MEASURES, np.transpose(rounds), strict=True):
                detail = f"{np.median(now):.3g} s against {np.median(then):.3g} s"
                # A shared host changes its speed, so each turn is compared with the one beside it.
                check(f"{name}, {what} over the release's", np.median(now / then), 1, detail)
