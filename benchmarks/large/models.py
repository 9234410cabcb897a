"""Eight models of the size that courses and papers train, written as a user would."""

import numpy as np

import nbflow as nf
from nbflow import nn


def conv_norm(inputs, outputs, size=3, stride=1, groups=1):
    conv = nn.Conv2D(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        self.skip = conv_norm(inputs, outputs, 1, stride) if stride > 1 else None
        self.first, self.second = conv_norm(inputs, outputs, 3, stride), conv_norm(outputs, outputs)

    def __call__(self, x):
        return nf.relu((self.skip(x) if self.skip else x) + self.second(nf.relu(self.first(x))))


class Separable(nn.Module):
    def __init__(self, inputs, outputs, stride):
        self.depthwise = conv_norm(inputs, inputs, 3, stride, groups=inputs)
        self.pointwise = conv_norm(inputs, outputs, 1)

    def __call__(self, x):
        return nf.relu(self.pointwise(nf.relu(self.depthwise(x))))


class Classifier(nn.Module):
    """A stem, blocks of the given (width, stride), and a head for ten classes."""

    def __init__(self, block, width, stages):
        self.stem = conv_norm(3, width)
        widths = [width, *(n for n, _ in stages)]
        self.blocks = nn.Sequential(*(block(n, *stage) for n, stage in zip(widths, stages)))  # noqa: B905
        self.head = nn.Dense(widths[-1], 10)

    def __call__(self, x, y):
        features = self.blocks(nf.relu(self.stem(x))).mean((2, 3))
        return nf.softmax_cross_entropy(self.head(features), y)


class UNet(nn.Module):
    def __init__(self, stages):
        def half(inputs, outputs):
            conv = nn.Conv2D(inputs, outputs, 3, padding=1, bias=False)
            return conv, nn.GroupNorm(8, outputs), nf.silu

        self.blocks = [nn.Sequential(*half(a, b), *half(b, b)) for a, b in stages]
        self.out = nn.Conv2D(stages[-1][1], 3, 3, padding=1, bias=False)

    def __call__(self, x, y):
        fine = self.blocks[0](x)
        middle = self.blocks[1](nf.avg_pool2d(fine, 2))
        h = self.blocks[2](nf.avg_pool2d(middle, 2))
        for block, skip in zip(self.blocks[3:], (middle, fine), strict=True):
            h = block(nf.concatenate([nf.upsample(h, 2), skip], 1))
        return nf.mean_squared_error(self.out(h), y)


class Block(nn.Module):
    def __init__(self, width, heads):
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Dense(width, 3 * width), nn.Dense(width, width)
        self.up, self.down = nn.Dense(width, 4 * width), nn.Dense(4 * width, width)
        self.heads = heads

    def __call__(self, h):
        qkv = self.qkv(self.before(h)).reshape(*h.shape[:2], 3, self.heads, -1)
        heads = nf.attention(*qkv.transpose(2, 0, 3, 1, 4), causal=True)
        h = h + self.mix(heads.transpose(0, 2, 1, 3).reshape(h.shape))
        return h + self.down(nf.gelu(self.up(self.between(h)), approximate=True))


class GPT(nn.Module):
    def __init__(self, layers, heads, width, vocabulary, context):
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Dense(width, vocabulary)

    def __call__(self, x, y):
        h = self.blocks(self.tokens(x) + self.places.weight)
        return nf.softmax_cross_entropy(self.head(self.norm(h)), y)


class Recurrent(nn.Module):
    def __init__(self, vocabulary, width):
        self.tokens, self.head = nn.Embedding(vocabulary, width), nn.Dense(width, vocabulary)
        self.lstm = nn.Sequential(nn.LSTM(width, width), nn.LSTM(width, width))

    def __call__(self, x, y):
        return nf.softmax_cross_entropy(self.head(self.lstm(self.tokens(x))), y)


class Factors(nn.Module):
    def __init__(self, users, items, width):
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width)

    def __call__(self, x, y):
        return nf.mean_squared_error((self.users(x[:, 0]) * self.items(x[:, 1])).sum(-1), y)


class GraphNetwork(nn.Module):
    def __init__(self, nodes, width, classes):
        self.nodes = nn.Embedding(nodes, width, init=nn.normal(1))
        self.layers = [nn.Dense(width, width) for _ in range(3)]
        self.head = nn.Dense(width, classes)

    def __call__(self, edges, y):
        h = self.nodes.weight
        for layer in self.layers:
            h = nf.relu(layer(nf.scatter(h, edges[:, 1], h[edges[:, 0]], add=True) / 8))
        return nf.softmax_cross_entropy(self.head(h), y)


class Nbflow:
    """A training step with Adam, on a batch that stays on the device."""

    def __init__(self, workload, device, precision):
        nf.seed(0)
        self.model, self.session = built(workload), nf.Session(device, precision=precision)
        arrays = workload.x, workload.y
        holes = [nf.placeholder(array.shape, array.dtype) for array in arrays]
        self._last, loss = nf.variable(np.nan, trainable=False), self.model(*holes)
        updates = nf.optim.Adam(1e-4).updates(loss) | {self._last: loss}
        self.compiled = self.session.compile([], updates=updates, training=True)
        self.feeds = dict(zip(holes, map(self.session.put, arrays), strict=True))
        self.wait = self.session.synchronize

    def step(self):
        self.compiled(self.feeds)

    def loss(self):
        return float(self.session.run(self._last))

    def peak_bytes(self):
        return self.session.devices[0].peak_bytes


def built(workload):
    return workload.build(globals())
