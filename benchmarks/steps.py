"""The time of a training step, beside PyTorch eager, torch.compile and JAX.

Each framework has a process of its own. They take turns to run a block of steps, so that a change
in the machine's speed meets all of them alike.
"""

import importlib
import os
import statistics
import time
from contextlib import ExitStack

from benchmarks.problems import MAIN, OTHERS, problem
from benchmarks.report import check, fresh_process

FRAMEWORKS = {
    "nbflow": ("workloads", "Nbflow"),
    "eager": ("torch_peer", "Eager"),
    "compiled": ("torch_peer", "Compiled"),
    "jax": ("jax_peer", "Jit"),
}
RIVALS = {"lstm": ["eager", "jax"]}
"""torch.compile does not trace `nn.LSTM`. The other workloads are compared with every peer."""

STEPS_BEFORE_COMPARING = 5
BLOCKS = 7
BLOCK_SECONDS = {"cpu": 0.25, "gpu": 0.04}
REST_SECONDS = {"cpu": 0.1, "gpu": 0}
"""Lets the last framework's threads stop spinning."""

_model = None


def _build(framework, name, device):
    global _model
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    module, kind = FRAMEWORKS[framework]
    make = getattr(importlib.import_module(f"benchmarks.{module}"), kind)
    _model = make(name, problem(name), device)
    _time(STEPS_BEFORE_COMPARING)
    return _model.loss()


def _time(steps):
    """Seconds a step."""
    start = time.perf_counter()
    for _ in range(steps):
        _model.step()
    _model.wait()
    return (time.perf_counter() - start) / steps


def _block(seconds):
    steps = max(1, int(seconds / _time(2)))
    return _time(steps)


def _race(processes, device):
    times = {framework: [] for framework in processes}
    for _ in range(BLOCKS):
        for framework, process in processes.items():
            time.sleep(REST_SECONDS[device])
            times[framework].append(process.submit(_block, BLOCK_SECONDS[device]).result())
    return {framework: statistics.median(blocks) for framework, blocks in times.items()}


def measure(names, device):
    """Seconds a step, by workload and framework. All are built first, and then timed in turn."""
    with ExitStack() as stack:
        processes = {
            name: {
                framework: stack.enter_context(fresh_process())
                for framework in ["nbflow", *RIVALS.get(name, list(FRAMEWORKS)[1:])]
            }
            for name in names
        }
        building = {
            name: {key: process.submit(_build, key, name, device) for key, process in own.items()}
            for name, own in processes.items()
        }
        for name, futures in building.items():
            losses = [future.result() for future in futures.values()]
            spread = (max(losses) - min(losses)) / max(1, *losses)
            check(f"{name}, disagreement of the losses", spread, 2e-3, f"at {losses[0]:.5f}")
        return {name: _race(own, device) for name, own in processes.items()}


def run(device, names=MAIN + OTHERS):
    # Two cores cannot hold every process at once. A GPU machine can, and compiles side by side.
    batches = [names] if device == "gpu" else [[name] for name in names]
    ratios = {}
    for batch in batches:
        for name, times in measure(batch, device).items():
            ours, *peers = times.values()
            ratios[name] = ours / min(peers)
            detail = ", ".join(f"{key} {1e6 * value:,.0f} us" for key, value in times.items())
            most = 1.15 if name == "wide" else 1
            check(f"{name}, step over the fastest peer's", ratios[name], most, detail)
    if set(MAIN) <= set(ratios):
        mean = statistics.geometric_mean(ratios[name] for name in MAIN)
        check("geometric mean of the five", mean, 0.8 if device == "gpu" else 0.6)
