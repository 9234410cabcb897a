"""Whole jobs whose shapes change at every step, beside PyTorch eager, with compiling included.

Each side runs in a new process with an empty code cache, from the same weights and batches. They
take turns of a twentieth of the job, each on its own clock, so that drift slows both alike.
"""

import itertools
import os
import tempfile
import time
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import nbflow as nf
from benchmarks.report import apart, check, fresh_process

TURNS = 20

_own = SimpleNamespace()


class Job(NamedTuple):
    weights: dict
    shapes: list
    """Of the placeholders."""
    batches: list
    loss: object
    """`loss(library, weights, *batch)`, for the operations of either framework."""


def _normal(random, *shape, scale=1.0):
    return (random.standard_normal(shape) * scale).astype("float32")


def _blocks(random, count, width):
    wide = 4 * width
    shapes = {"qkv": (width, 3 * width), "mix": (width, width)}
    shapes |= {"widen": (width, wide), "narrow": (wide, width)}
    return {
        f"{name}{block}": _normal(random, *shape, scale=0.5 / shape[0] ** 0.5)
        for block in range(count)
        for name, shape in shapes.items()
    }


def _transformed(library, w, h, count, causal=False):
    batch, length, width = h.shape
    for block in range(count):
        both = h @ w[f"qkv{block}"]
        parts = (both[..., at : at + width] for at in range(0, 3 * width, width))
        heads = [library.swapaxes(x.reshape((batch, length, 4, width // 4)), 1, 2) for x in parts]
        seen = library.swapaxes(library.attention(*heads, causal), 1, 2)
        h = h + seen.reshape((batch, length, width)) @ w[f"mix{block}"]
        h = h + library.relu(h @ w[f"widen{block}"]) @ w[f"narrow{block}"]
    return h


def sentences(random, least, most, steps=600):
    """A text classifier of two blocks, on batches of 32 with a changing number of tokens."""
    weights = _blocks(random, 2, 128)
    weights["words"] = _normal(random, 1000, 128, scale=0.1)
    weights["head"] = _normal(random, 128, 4, scale=0.1)

    def loss(library, w, tokens, labels):
        features = _transformed(library, w, w["words"][tokens], 2).mean(1)
        return library.cross_entropy(features @ w["head"], labels)

    lengths = random.integers(least, most + 1, steps)
    batches = [(random.integers(1000, size=(32, n)), random.integers(4, size=32)) for n in lengths]
    return Job(weights, [(32, "time"), (32,)], batches, loss)


def episodes(random, least, most, steps=3000):
    """A policy gradient for each episode, with a changing number of moves."""
    sizes = {"first": (4, 64), "second": (64, 64), "policy": (64, 2)}
    weights = {name: _normal(random, *size, scale=size[0] ** -0.5) for name, size in sizes.items()}

    def loss(library, w, states, chosen, returns):
        hidden = library.relu(library.relu(states @ w["first"]) @ w["second"])
        log_odds = (chosen * library.log_softmax(hidden @ w["policy"], -1)).sum(1)
        return -(returns * log_odds).mean()

    def episode(moves):
        chosen = random.integers(2, size=(moves, 1)) == np.arange(2)
        return _normal(random, moves, 4), chosen.astype("float32"), _normal(random, moves)

    batches = [episode(moves) for moves in random.integers(least, most + 1, steps)]
    return Job(weights, [("moves", 4), ("moves", 2), ("moves",)], batches, loss)


def molecules(random, least, most, steps=2000):
    """Three rounds of message passing over a changing number of atoms, with 2 to 3 bonds each."""
    weights = {f"round{k}": _normal(random, 64, 64, scale=1 / 8) for k in range(3)}
    weights["readout"] = _normal(random, 64, 1, scale=1 / 8)

    def loss(library, w, atoms, bonds, charges):
        for k in range(3):
            gathered = library.add_at(atoms, bonds[:, 1], atoms[bonds[:, 0]])
            atoms = library.relu((gathered / 3) @ w[f"round{k}"])
        return (((atoms @ w["readout"])[:, 0] - charges) ** 2).mean()

    def graph(atoms):
        bonds = random.integers(atoms, size=(random.integers(2 * atoms, 3 * atoms), 2))
        return _normal(random, atoms, 64), bonds, _normal(random, atoms)

    batches = [graph(atoms) for atoms in random.integers(least, most + 1, steps)]
    return Job(weights, [("atoms", 64), ("bonds", 2), ("atoms",)], batches, loss)


RANGES = {
    sentences: [(5, 99), (20, 25), (100, 199)],
    episodes: [(10, 499), (1, 39), (500, 4999)],
    molecules: [(400, 1199), (5, 59), (1000, 5999)],
}
"""The least and the most tokens, moves or atoms in each run of a job."""

ON_A_CARD = {sentences: [(5, 500), (200, 511), (500, 600), (300, 700), (5, 1000), (5, 2000)]}
"""Further runs, which would take a CPU several minutes."""

OURS = SimpleNamespace(
    swapaxes=nf.swapaxes,
    relu=nf.relu,
    log_softmax=nf.log_softmax,
    cross_entropy=nf.softmax_cross_entropy,
    attention=lambda q, k, v, causal: nf.attention(q, k, v, causal=causal),
    add_at=lambda x, rows, values: nf.scatter(x, rows, values, add=True),
)


def _nbflow(device):
    session = nf.Session(device)

    def losses(job):
        kinds = zip(job.shapes, job.batches[0], strict=True)
        inputs = [nf.placeholder(shape, array.dtype) for shape, array in kinds]
        loss = job.loss(OURS, {k: nf.variable(w) for k, w in job.weights.items()}, *inputs)
        step = session.compile(loss, updates=nf.optim.Adam(1e-3).updates(loss))
        for batch in job.batches:
            yield float(step(dict(zip(inputs, batch, strict=True))))

    return losses


def _torch(device):
    import torch
    from torch.nn import functional

    place = {"cpu": "cpu", "gpu": "cuda"}[device]
    torch.optim.Adam([torch.ones(1, device=place, requires_grad=True)])  # its imports are not timed
    attend = functional.scaled_dot_product_attention
    library = SimpleNamespace(
        swapaxes=torch.swapaxes,
        relu=torch.relu,
        log_softmax=torch.log_softmax,
        cross_entropy=functional.cross_entropy,
        attention=lambda q, k, v, causal: attend(q, k, v, is_causal=causal),
        add_at=lambda x, rows, values: x.index_add(0, rows, values),
    )

    def losses(job):
        w = {k: torch.tensor(a, device=place, requires_grad=True) for k, a in job.weights.items()}
        adam = torch.optim.Adam(w.values(), 1e-3, fused=True)
        for batch in job.batches:
            loss = job.loss(library, w, *(torch.as_tensor(a, device=place) for a in batch))
            adam.zero_grad()
            loss.backward()
            adam.step()
            yield loss.item()

    return losses


def _begin(cache, framework, make, device, *sizes):
    """Make the job this process's. Nothing of it runs before the first turn."""
    os.environ["NBFLOW_CACHE"] = cache
    job = make(np.random.default_rng(0), *sizes)
    _own.losses, _own.turn = framework(device)(job), -(-len(job.batches) // TURNS)


def _take_turn():
    began = time.perf_counter()
    losses = list(itertools.islice(_own.losses, _own.turn))
    return time.perf_counter() - began, losses


def _race(*arguments):
    """The seconds and the tenth loss of nbflow, and those of PyTorch."""
    with tempfile.TemporaryDirectory() as cache, fresh_process() as ours, fresh_process() as theirs:
        for process, framework in (ours, _nbflow), (theirs, _torch):
            process.submit(_begin, cache, framework, *arguments).result()
        turns = [
            [side.submit(_take_turn).result() for side in (ours, theirs)] for _ in range(TURNS)
        ]
    return [
        (sum(seconds for seconds, _ in own), [loss for _, losses in own for loss in losses][9])
        for own in zip(*turns, strict=True)
    ]


def _sample(device, count=64):
    """The seconds for `count` tokens, each from all before it, by four blocks of width 64."""
    random, session = np.random.default_rng(0), nf.Session(device)
    arrays = _blocks(random, 4, 64)
    arrays |= {name: _normal(random, 64, 64, scale=0.1) for name in ("words", "places", "head")}
    began = time.perf_counter()
    w = {name: nf.variable(array) for name, array in arrays.items()}
    tokens = nf.placeholder((1, "time"), "int64")
    h = _transformed(OURS, w, w["words"][tokens] + w["places"][: tokens.shape[1]], 4, causal=True)
    odds, text = nf.softmax(h[0, -1] @ w["head"]), [0]
    for _ in range(count):
        text.append(int(random.choice(64, p=session.run(odds, {tokens: [text]}))))
    return time.perf_counter() - began


def _uncached(function, *args):
    with tempfile.TemporaryDirectory() as os.environ["NBFLOW_CACHE"]:
        return function(*args)


def run(device, steps=None):
    for job, ranges in RANGES.items():
        for least, most in ranges + ON_A_CARD.get(job, []) * (device == "gpu"):
            ours, theirs = _race(job, device, least, most, *[steps] * bool(steps))
            name = f"{job.__name__} of {least} to {most}"
            detail = f"nbflow {ours[0]:.2f} s, eager {theirs[0]:.2f} s"
            check(f"{name}, time over PyTorch eager's", ours[0] / theirs[0], 1, detail)
            check(f"{name}, error of the tenth loss", abs(ours[1] - theirs[1]), 1e-3)
    check("sampling 64 tokens, seconds", apart(_uncached, _sample, device), 2)
