"""Small models with buffers that are large enough for libraries, vectors and updates in place."""

import numpy as np

import nbflow as nf
from nbflow import nn


def _floats(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, "float32")


def _ids(limit, *shape):
    return np.random.default_rng(limit).integers(0, limit, shape)


def residual():
    first, second = nn.Conv2D(3, 32, 3, padding=1), nn.Conv2D(32, 32, 3, padding=1, bias=False)
    down = nn.Sequential(nn.Conv2D(32, 64, 3, 2, 1), nn.BatchNorm(64), nf.relu, nn.MaxPool2D(2))
    depthwise, norm, head = nn.Conv2D(32, 32, 3, 1, 1, groups=32), nn.BatchNorm(32), nn.Dense(64, 5)

    def loss(x, y):
        h = nf.relu(first(x))
        h = nf.max_pool2d(nf.relu(h + norm(second(depthwise(h)))), 3, 1, 1)
        return nf.softmax_cross_entropy(head(down(h).mean((2, 3))), y)

    return loss, [_floats(64, 3, 32, 32), _ids(5, 64)]


def u_shaped():
    def block(inputs, outputs):
        return nn.Sequential(
            nn.Conv2D(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nf.silu
        )

    fine, coarse, joined = block(8, 32), block(32, 64), block(96, 32)
    up = nn.ConvTranspose2D(32, 8, 4, 2, 1)

    def loss(x):
        skip = fine(x)
        h = nf.upsample(coarse(nf.avg_pool2d(skip, 2)), 2)
        return nf.mean(nf.square(up(joined(nf.concatenate([h, skip], 1))) - 1))

    return loss, [_floats(32, 8, 32, 32)]


def signal():
    net = nn.Sequential(nn.Conv1D(24, 40, 5, 2, "same"), nf.tanh, nn.Conv1D(40, 24, 3, dilation=2))
    return lambda x: nf.mean(nf.square(net(x))), [_floats(96, 24, 1000)]


def _transformer(time, causal, masked):
    tokens, head = nn.Embedding(1001, 128), nn.Dense(128, 1001)
    norms = nn.LayerNorm(128), nn.RMSNorm(128)
    attend = nn.MultiHeadAttention(128, 4, causal=causal)
    mix = nn.Sequential(nn.Dense(128, 512), nf.gelu, nn.Dense(512, 128))

    def loss(x, y):
        h = tokens(x) * 20
        h = h + attend(norms[0](h), mask=(y > 300)[:, None] if masked else None)
        return nf.softmax_cross_entropy(head(h + mix(norms[1](h))), y)

    return loss, [_ids(1000, 8192 // time, time), _ids(1001, 8192 // time, time)]


def causal():
    return _transformer(256, causal=True, masked=False)


def long_and_masked():
    return _transformer(600, causal=True, masked=True)


def messages():
    nodes, layers = nf.variable(_floats(70_000, 16)), [nn.Dense(16, 16) for _ in range(2)]

    def loss(edges):
        h = nodes
        for layer in layers:
            h = nf.tanh(layer(nf.scatter(h, edges[:, 1], h[edges[:, 0]], add=True) / 4))
        return nf.mean(nf.square(h))

    return loss, [_ids(70_000, 200_001, 2)]


MODELS = [residual, u_shaped, signal, causal, long_and_masked, messages]


def built(model):
    """The loss, and the arrays to feed it."""
    loss, arrays = model()
    feeds = {nf.placeholder(array.shape, array.dtype): array for array in arrays}
    return loss(*feeds), feeds
