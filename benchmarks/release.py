"""The small workloads' step and start, over those of the release. It needs the git history."""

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

MEASURE = """
import sys, time, timeit
import nbflow as nf
from benchmarks.problems import problem
from benchmarks.workloads import Nbflow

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
count = max(1, int(1 / timeit.timeit(lambda: steps(10), number=1)))
print([sorted(timeit.repeat(lambda: steps(count), number=1))[2] / count, start])
"""
"""It runs in either tree, so it uses only what both have."""


def _seconds(tree, name, device):
    """Of a step, and to the first step with an empty cache."""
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
            for what, now, then in zip(("step", "start"), *np.median(rounds, 0), strict=True):
                detail = f"{now:.3g} s against {then:.3g} s"
                check(f"{name}, {what} over the release's", now / then, 1, detail)
