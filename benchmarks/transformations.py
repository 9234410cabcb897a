"""The time of per-example gradients, an ensemble and a Jacobian, beside JAX and `torch.func`.

All three leave their results on the device: nbflow's go into variables.
"""

import functools
import importlib
import os
from contextlib import ExitStack

import numpy as np

from benchmarks import steps
from benchmarks.problems import problem
from benchmarks.report import check, fresh_process

EXAMPLES, MEMBERS, LAYERS = 128, 32, (4, 256, 256, 1000)
CASES = {
    "mlp": "per-example gradients of the mlp",
    "cnn": "per-example gradients of the cnn",
    "ensemble": f"gradients of an ensemble of {MEMBERS} tiny MLPs",
    "jacobian": f"Jacobian of an MLP from {LAYERS[0]} inputs to {LAYERS[-1]:,} outputs",
}


def arguments(case, examples):
    """The weights, the inputs and the labels."""
    random = np.random.default_rng(7)

    def normal(*shape):
        return random.standard_normal(shape, "float32")

    if case == "jacobian":
        weights = {}
        for n, inputs in enumerate(LAYERS[:-1]):
            weights[f"dense{n}.w"] = normal(inputs, LAYERS[n + 1]) / inputs**0.5
            weights[f"dense{n}.b"] = normal(LAYERS[n + 1])
        return weights, normal(LAYERS[0]), np.zeros(1, "int64")
    if case == "ensemble":
        weights, x, y = problem("tiny")
        return {key: w + normal(MEMBERS, *w.shape) / 10 for key, w in weights.items()}, x, y
    weights, x, _ = problem(case)
    return weights, normal(examples, *x.shape[1:]), random.integers(10, size=examples)


def transformed(case, models, *, vmap, grad, jacobian, tanh):
    """The case as a function of `arguments` that gives a dict, in one framework's terms."""
    if case == "jacobian":
        return lambda p, x, y: {"x": jacobian(lambda x: models.dense_stack(p, x[None], tanh)[0])(x)}
    if case == "ensemble":
        return vmap(grad(functools.partial(models.loss_of, "tiny")), (0, None, None))
    return vmap(grad(lambda p, x, y: models.loss_of(case, p, x[None], y[None])), (None, 0, 0))


class Nbflow:
    def __init__(self, case, given, device):
        import nbflow as nf

        fn = transformed(
            case,
            importlib.import_module("benchmarks.workloads"),
            vmap=nf.vmap,
            grad=lambda f: lambda p, *rest: nf.grad(f(p, *rest), p),
            jacobian=lambda f: lambda x: nf.jacobian(f(x), x),
            tanh=nf.tanh,
        )
        self._session = nf.Session(device)
        inputs = [nf.placeholder(array.shape, array.dtype) for array in given[1:]]
        results = fn({key: nf.variable(w) for key, w in given[0].items()}, *inputs)
        self._kept = {key: nf.variable(np.zeros(y.shape, y.dtype)) for key, y in results.items()}
        compiled = self._session.compile([], updates={self._kept[k]: results[k] for k in results})
        feeds = dict(zip(inputs, map(self._session.put, given[1:]), strict=True))
        self.step, self.wait = functools.partial(compiled, feeds), self._session.synchronize

    def results(self):
        return self._session.run(self._kept)


class Jax:
    def __init__(self, case, given, device):
        import jax

        models = importlib.import_module("benchmarks.jax_peer")
        rules = {"vmap": jax.vmap, "grad": jax.grad, "jacobian": jax.jacfwd, "tanh": jax.numpy.tanh}
        self._fn = jax.jit(transformed(case, models, **rules))
        self._given = jax.device_put(given, jax.devices(device)[0])
        self.wait = lambda: jax.block_until_ready(self._last)

    def step(self):
        self._last = self._fn(*self._given)

    def results(self):
        return {key: np.asarray(y) for key, y in self._last.items()}


class TorchFunc:
    def __init__(self, case, given, device):
        import torch
        from torch import func

        models = importlib.import_module("benchmarks.torch_peer")
        rules = {"vmap": func.vmap, "grad": func.grad, "jacobian": func.jacfwd, "tanh": torch.tanh}
        self._fn = transformed(case, models, **rules)
        put = functools.partial(torch.tensor, device="cuda" if device == "gpu" else "cpu")
        self._given = {key: put(w) for key, w in given[0].items()}, *map(put, given[1:])
        self.wait = torch.cuda.synchronize if device == "gpu" else lambda: None

    def step(self):
        self._last = self._fn(*self._given)

    def results(self):
        return {key: y.cpu().numpy() for key, y in self._last.items()}


FRAMEWORKS = {"nbflow": Nbflow, "jax": Jax, "torch.func": TorchFunc}


def build(framework, case, device, examples=EXAMPLES):
    """Make the case this process's model, run it once, and return the norm of each result."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    steps._model = model = FRAMEWORKS[framework](case, arguments(case, examples), device)
    model.step()
    return [np.linalg.norm(y.astype(float)) for _, y in sorted(model.results().items())]


def run(device, cases=tuple(CASES)):
    for case in cases:
        with ExitStack() as stack:
            processes = {name: stack.enter_context(fresh_process()) for name in FRAMEWORKS}
            futures = [each.submit(build, name, case, device) for name, each in processes.items()]
            norms = np.array([future.result() for future in futures])
            check(f"{case}, disagreement of the results", abs(norms / norms[0] - 1).max(), 1e-3)
            times = steps._race(processes, device)
        ours, *peers = times.values()
        detail = ", ".join(f"{name} {1e6 * seconds:,.0f} us" for name, seconds in times.items())
        check(f"{CASES[case]}, over the faster peer's", ours / min(peers), 1, detail)
