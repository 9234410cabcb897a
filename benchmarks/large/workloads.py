"""The sizes and the data of the large workloads. Batches are smaller on a CPU."""

from typing import NamedTuple

import numpy as np

NAMES = ("resnet18", "mobile", "unet", "char_gpt", "gpt2", "lstm_lm", "factors", "gcn")

RESNET = ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1))
MOBILE = ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2))
UNET = ((3, 64), (64, 128), (128, 256), (384, 128), (192, 64))


class Workload(NamedTuple):
    """`model` names a class that both `models.py` and `torch_models.py` define."""

    model: str
    settings: tuple
    x: np.ndarray
    y: np.ndarray

    def build(self, classes):
        return classes[self.model](*(classes.get(s, s) for s in self.settings))


def workload(name, device):
    rng, large = np.random.default_rng(1), device == "gpu"

    def images(batch):
        return rng.standard_normal((batch, 3, 32, 32), "float32")

    def text(model, settings, vocabulary, *shape):
        return Workload(model, settings, *rng.integers(0, vocabulary, (2, *shape)))

    if name in ("resnet18", "mobile"):
        settings = ("Residual", 64, RESNET) if name == "resnet18" else ("Separable", 32, MOBILE)
        batch = 256 if large else 32
        return Workload("Classifier", settings, images(batch), rng.integers(0, 10, batch))
    if name == "unet":
        return Workload("UNet", (UNET,), *(images(128 if large else 8) for _ in range(2)))
    if name == "char_gpt":
        return text("GPT", (6, 6, 384, 65, 256), 65, 64 if large else 4, 256)
    if name == "gpt2":
        return text("GPT", (12, 12, 768, 50_304, 1024), 50_304, 8 if large else 1, 1024)
    if name == "lstm_lm":
        return text("Recurrent", (10_000, 650), 10_000, 20, 35)
    if name == "factors":
        pairs, ratings = rng.integers(0, 60_000, (4096, 2)), rng.standard_normal(4096, "float32")
        return Workload("Factors", (160_000, 60_000, 64), pairs, ratings)
    nodes = 170_000 if large else 17_000
    edges, classes = rng.integers(0, nodes, (7 * nodes, 2)), rng.integers(0, 40, nodes)
    return Workload("GraphNetwork", (nodes, 128, 40), edges, classes)
