"""Training steps at the size of courses and papers, beside PyTorch.

Each contestant has a process of its own and an empty cache. nbflow's first steps are timed one
after the other, PyTorch compiles side by side, and then they take turns to run a block of steps.
"""

import os
import statistics
import tempfile
import time
from contextlib import ExitStack

from benchmarks.large.workloads import NAMES, workload
from benchmarks.report import check, fresh_process

PRECISIONS = {"cpu": ("float32",), "gpu": ("bfloat16", "tf32", "float32")}
BLOCKS, BLOCK_SECONDS = 5, {"cpu": 0.5, "gpu": 0.1}
DISAGREEMENT = {"float32": 1e-3, "tf32": 3e-3, "bfloat16": 1e-2}

_runners = {}


def _start(ours, name, device, precision, cache):
    """The seconds to the first step, and its loss."""
    os.environ["NBFLOW_CACHE"] = os.environ["CUDA_CACHE_PATH"] = cache  # cuDNN compiles too
    import nbflow as nf
    from benchmarks.large import models

    given = workload(name, device)
    if ours:
        nf.Session(device).put([0.0])  # opens the CUDA context
        start = time.perf_counter()
        runner = models.Nbflow(given, device, precision)
    else:
        from benchmarks.large.torch_models import Torch

        nf.seed(0)
        weights = [v.initial for v in models.built(given).variables().values() if v.trainable]
        start = time.perf_counter()
        compiled = precision == "bfloat16" and name != "lstm_lm"
        runner = Torch(given, weights, device, precision, compiled)
    _runners[precision] = runner
    runner.step()
    first = runner.loss()
    return time.perf_counter() - start, first


def _block(precision, seconds):
    """Seconds a step, and the peak of memory so far."""
    runner = _runners[precision]

    def timed(steps):
        start = time.perf_counter()
        for _ in range(steps):
            runner.step()
        runner.wait()
        return (time.perf_counter() - start) / steps

    return timed(max(1, int(seconds / timed(1)))), runner.peak_bytes()


def _race(names, device, precision):
    """The ratio of each workload."""
    with ExitStack() as stack:
        pairs = {n: [stack.enter_context(fresh_process()) for _ in range(2)] for n in names}
        settings = {
            name: (name, device, precision, stack.enter_context(tempfile.TemporaryDirectory()))
            for name in names
        }
        ours = {n: pairs[n][0].submit(_start, True, *settings[n]).result() for n in names}
        building = {n: pairs[n][1].submit(_start, False, *settings[n]) for n in names}
        theirs = {name: future.result() for name, future in building.items()}
        return [_compare(n, device, precision, pairs[n], ours[n], theirs[n]) for n in names]


def _compare(name, device, precision, pair, ours, theirs):
    blocks = [
        [process.submit(_block, precision, BLOCK_SECONDS[device]).result() for process in pair]
        for _ in range(1 + BLOCKS)
    ]
    own, peer = (statistics.median(block[side][0] for block in blocks[1:]) for side in (0, 1))
    title = f"{name} in {precision}"
    spread = abs(ours[1] - theirs[1]) / max(1, abs(theirs[1]))
    check(f"{title}, disagreement of the losses", spread, DISAGREEMENT[precision])
    check(f"{title}, step over PyTorch's", own / peer, 1, f"{1e3 * own:.2f}, {1e3 * peer:.2f} ms")
    if device == "gpu":
        check(f"{title}, seconds to the first step", ours[0], 10, f"PyTorch {theirs[0]:.0f}")
    if precision == "bfloat16":
        own_peak, peer_peak = (peak / 2**20 for _, peak in blocks[-1])
        detail = f"{own_peak:,.0f}, {peer_peak:,.0f} MiB"
        check(f"{title}, peak memory over PyTorch's", own_peak / peer_peak, 1.1, detail)
    return own / peer


def run(device, names=NAMES):
    whole = set(names) == set(NAMES)
    names = [name for name in names if device == "gpu" or name != "gpt2"]
    for precision in PRECISIONS[device]:
        # Two cores cannot hold every process at once. A GPU machine can.
        batches = [names] if device == "gpu" else [[name] for name in names]
        ratios = [ratio for batch in batches for ratio in _race(batch, device, precision)]
        if whole and (precision == "bfloat16" or device == "cpu"):
            most = 0.75 if device == "gpu" else 0.7
            check(f"geometric mean in {precision}", statistics.geometric_mean(ratios), most)
