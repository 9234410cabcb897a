"""Small models whose batch is not plain rows. Each function gives a loss and the arrays to feed."""

import numpy as np

import nbflow as nf


def _weights(rng, *shape):
    return nf.variable((rng.standard_normal(shape) / np.sqrt(shape[0])).astype("float32"))


def time_major(rng):
    """A recurrent language model over 35 steps of 32 sequences."""
    tokens, targets = (nf.placeholder((35, "batch"), "int64") for _ in range(2))
    table, out = _weights(rng, 200, 128), _weights(rng, 128, 200)
    entry, recurrent = _weights(rng, 128, 128), _weights(rng, 128, 128)

    def cell(h, x):
        h = nf.tanh(x @ entry + h @ recurrent)
        return h, h

    _, hs = nf.scan(cell, nf.zeros((tokens.shape[1], 128)), table[tokens])
    loss = nf.softmax_cross_entropy(hs @ out, targets)
    return loss, {x: rng.integers(200, size=(35, 32)) for x in (tokens, targets)}


def columns(rng):
    """`mlp`, with an example in each column."""
    x, y = nf.placeholder((784, "batch")), nf.placeholder((10, "batch"))
    h = nf.relu(_weights(rng, 128, 256) @ nf.relu(_weights(rng, 256, 784) @ x))
    loss = -nf.mean(nf.sum(nf.log_softmax(_weights(rng, 10, 128) @ h, 0) * y, 0))
    return loss, {x: rng.random((784, 128), "float32"), y: rng.random((10, 128), "float32")}


def paired(rng):
    """Each of 128 embeddings is compared with another of its batch, which ids choose."""
    x, partners = nf.placeholder((None, 784)), nf.placeholder((None,), "int64")
    h = nf.relu(x @ _weights(rng, 784, 256)) @ _weights(rng, 256, 64)
    arrays = {x: rng.random((128, 784), "float32"), partners: rng.integers(128, size=128)}
    return nf.mean((h - h[partners]) ** 2), arrays


def looped(rng):
    """A state is carried from each of 32 examples to the next."""
    x, y = nf.placeholder(("batch", 64)), nf.placeholder(("batch", 64))
    recurrent = _weights(rng, 64, 64)
    _, hs = nf.scan(lambda h, row: (nf.tanh(row + h @ recurrent),) * 2, nf.zeros(64), x)
    return nf.mean((hs - y) ** 2), {each: rng.random((32, 64), "float32") for each in (x, y)}


LAYOUTS = {model.__name__: model for model in (time_major, columns, paired, looped)}
