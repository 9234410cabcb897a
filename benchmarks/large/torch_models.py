"""The twins of `models.py` in PyTorch. They start from nbflow's weights."""

import torch
from torch import nn
from torch.nn import functional


def conv_norm(inputs, outputs, size=3, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def classified(logits, y):
    return functional.cross_entropy(logits.flatten(0, -2), y.flatten())


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.skip = conv_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.first, self.second = conv_norm(inputs, outputs, 3, stride), conv_norm(outputs, outputs)

    def forward(self, x):
        return torch.relu(self.skip(x) + self.second(self.first(x).relu()))


class Separable(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.depthwise = conv_norm(inputs, inputs, 3, stride, groups=inputs)
        self.pointwise = conv_norm(inputs, outputs, 1)

    def forward(self, x):
        return self.pointwise(self.depthwise(x).relu()).relu()


class Classifier(nn.Module):
    def __init__(self, block, width, stages):
        super().__init__()
        self.stem, self.blocks = conv_norm(3, width), nn.Sequential()
        for outputs, stride in stages:
            self.blocks.append(block(width, outputs, stride))
            width = outputs
        self.head = nn.Linear(width, 10)

    def forward(self, x, y):
        return classified(self.head(self.blocks(self.stem(x).relu()).mean((2, 3))), y)


class UNet(nn.Module):
    def __init__(self, stages):
        super().__init__()

        def half(inputs, outputs):
            conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            return conv, nn.GroupNorm(8, outputs), nn.SiLU()

        self.blocks = nn.ModuleList(nn.Sequential(*half(a, b), *half(b, b)) for a, b in stages)
        self.out = nn.Conv2d(stages[-1][1], 3, 3, padding=1, bias=False)

    def forward(self, x, y):
        fine = self.blocks[0](x)
        middle = self.blocks[1](functional.avg_pool2d(fine, 2))
        h = self.blocks[2](functional.avg_pool2d(middle, 2))
        for block, skip in zip(self.blocks[3:], (middle, fine), strict=True):
            h = block(torch.cat([functional.interpolate(h, scale_factor=2.0), skip], 1))
        return functional.mse_loss(self.out(h), y)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.heads = heads

    def forward(self, h):
        qkv = self.qkv(self.before(h)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(*qkv, is_causal=True)
        h = h + self.mix(heads.transpose(1, 2).flatten(2))
        return h + self.down(functional.gelu(self.up(self.between(h)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, layers, heads, width, vocabulary, context):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, x, y):
        return classified(self.head(self.norm(self.blocks(self.tokens(x) + self.places.weight))), y)


class Recurrent(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)  # cuDNN's, on a GPU

    def forward(self, x, y):
        return classified(self.head(self.lstm(self.tokens(x))[0]), y)


class Factors(nn.Module):
    def __init__(self, users, items, width):
        super().__init__()
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width)

    def forward(self, x, y):
        return functional.mse_loss((self.users(x[:, 0]) * self.items(x[:, 1])).sum(-1), y)


class GraphNetwork(nn.Module):
    def __init__(self, nodes, width, classes):
        super().__init__()
        self.nodes = nn.Embedding(nodes, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.head = nn.Linear(width, classes)

    def forward(self, edges, y):
        h = self.nodes.weight
        for layer in self.layers:
            h = layer(h.index_add(0, edges[:, 1], functional.embedding(edges[:, 0], h)) / 8).relu()
        return classified(self.head(h), y)


def _adopt(model, weights):
    """Both frameworks list their weights in one order, but for the two biases of an LSTM."""
    arrays = iter(weights)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            value = torch.zeros(()) if "bias_hh" in name else torch.tensor(next(arrays))
            by_columns = isinstance(module, nn.Linear | nn.LSTM) and value.ndim == 2
            parameter.data.copy_(value.T if by_columns else value)


class Torch:
    """A training step with fused Adam. `compiled` uses CUDA graphs on a GPU."""

    def __init__(self, workload, weights, device, precision, compiled):
        self._gpu, where = device == "gpu", "cuda" if device == "gpu" else "cpu"
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = precision != "float32"
        torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
        model = workload.build(globals())
        _adopt(model, weights)
        x, y = (torch.tensor(array, device=where) for array in (workload.x, workload.y))
        model.to(where)
        if x.ndim == 4 and precision != "float32":
            model.to(memory_format=torch.channels_last)
            x = x.contiguous(memory_format=torch.channels_last)

        def loss():
            with torch.autocast(where, torch.bfloat16, precision == "bfloat16"):
                return model(x, y)

        mode = "reduce-overhead" if self._gpu else None
        self._loss = torch.compile(loss, mode=mode) if compiled else loss
        self._optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def step(self):
        self._optimizer.zero_grad()
        self._last = self._loss()
        self._last.backward()
        self._optimizer.step()

    def wait(self):
        if self._gpu:
            torch.cuda.synchronize()

    def loss(self):
        return self._last.item()

    def peak_bytes(self):
        return torch.cuda.max_memory_allocated() if self._gpu else 0
