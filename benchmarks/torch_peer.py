"""The workloads in PyTorch: eager, and compiled. On a GPU the compiled step is one CUDA graph."""

import functools

import torch
import torch._dynamo
from torch.nn import functional

from benchmarks.problems import BLOCKS, CONTEXT, HEADS, WIDTH, depth

torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True


def affine(p, key, h):
    rows = torch.addmm(p[f"{key}.b"], h.flatten(0, -2), p[f"{key}.w"])
    return rows.unflatten(0, h.shape[:-1])


def dense_stack(p, h, activation):
    for n in range(depth(p)):
        h = torch.addmm(p[f"dense{n}.b"], activation(h) if n else h, p[f"dense{n}.w"])
    return h


def cnn(p, h):
    for key in ("conv0", "conv1"):
        h = functional.conv2d(h, p[f"{key}.w"], p[f"{key}.b"], padding=1)
        h = functional.max_pool2d(h.relu(), 2)
    return dense_stack(p, h.flatten(1), torch.relu)


def gpt(p, tokens):
    def norm(key, h):
        return functional.layer_norm(h, [WIDTH], p[f"{key}.w"], p[f"{key}.b"])

    h = functional.embedding(tokens, p["tokens"]) + p["positions"]
    for n in range(BLOCKS):
        qkv = affine(p, f"{n}.qkv", norm(f"{n}.norm0", h))
        q, k, v = qkv.reshape(-1, CONTEXT, 3, HEADS, WIDTH // HEADS).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + affine(p, f"{n}.mix", heads.permute(0, 2, 1, 3).reshape(h.shape))
        up = affine(p, f"{n}.up", norm(f"{n}.norm1", h))
        h = h + affine(p, f"{n}.down", functional.gelu(up, approximate="tanh"))
    return affine(p, "dense0", norm("norm", h)).flatten(0, 1)


def with_library_lstm(p):
    """The loss of `lstm` through cuDNN or oneDNN, whose weights take their place in `p`."""
    layer = torch.nn.LSTM(WIDTH, WIDTH, batch_first=True, device=p["recurrent"].device)
    layer.bias_hh_l0.requires_grad_(False).zero_()
    own = layer.weight_ih_l0, layer.weight_hh_l0, layer.bias_ih_l0
    for key, weight in zip(("gates.w", "recurrent", "gates.b"), own, strict=True):
        weight.detach().copy_(p[key].detach().t())
        p[key] = weight
    return lambda p, x, y: functional.cross_entropy(affine(p, "dense0", layer(x)[1][0][0]), y)


def loss_of(name, p, x, y):
    if name == "pinn":
        slope = torch.func.grad(lambda at: dense_stack(p, at, torch.tanh).sum())
        return functional.mse_loss(torch.func.grad(lambda at: slope(at).sum())(x), y)
    if model := {"cnn": cnn, "gpt": gpt}.get(name):
        return functional.cross_entropy(model(p, x), y.flatten())
    activation = torch.tanh if name == "tiny" else torch.relu
    return functional.cross_entropy(dense_stack(p, x, activation), y)


class Eager:
    captured = False

    def __init__(self, name, given, device):
        place = "cuda" if device == "gpu" else "cpu"
        p = {k: torch.tensor(a, device=place, requires_grad=True) for k, a in given.weights.items()}
        x, y = (torch.tensor(array, device=place) for array in given[1:])
        self._weights, self._given = p, given
        loss = with_library_lstm(p) if name == "lstm" else functools.partial(loss_of, name)
        self._plain = self._forward = lambda: loss(p, x, y)
        capturable = self.captured and device == "gpu"
        self._adam = torch.optim.Adam(p.values(), 1e-3, fused=True, capturable=capturable)
        self.wait = torch.cuda.synchronize if device == "gpu" else lambda: None

    def step(self):
        self._adam.zero_grad()
        self._forward().backward()
        self._adam.step()

    def loss(self):
        return self._plain().item()


class Compiled(Eager):
    captured = True

    def __init__(self, name, given, device):
        super().__init__(name, given, device)
        self._forward = torch.compile(self._plain)
        if device == "gpu":
            self._capture()

    def _capture(self):
        """Capturing needs warm-up steps. They are undone, so that the losses can be compared."""
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                self.wait()
                self.step()
        self.wait()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        with torch.no_grad():
            for key, weight in self._weights.items():
                weight.copy_(torch.tensor(self._given.weights[key]))
                for slot in self._adam.state[weight].values():
                    slot.zero_()
        self.step = graph.replay
