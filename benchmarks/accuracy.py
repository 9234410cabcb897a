"""Published accuracies on Fashion-MNIST, and what training in bfloat16 changes."""

from pydoc_data.topics import topics

import numpy as np

import nbflow as nf
from benchmarks.large.models import GPT
from benchmarks.report import check

MLP_EPOCHS, CNN_EPOCHS = 5, 12


def perceptron():
    """Xiao, Rasul and Vollgraf (2017, Table 3) give 0.871."""
    return nf.nn.Sequential(nf.flatten, nf.nn.Dense(784, 100), nf.relu, nf.nn.Dense(100, 10))


def two_convolutions():
    """The README of the data set gives 0.916."""

    def block(inputs, outputs):
        return nf.nn.Conv2D(inputs, outputs, 5, padding=2), nf.relu, lambda h: nf.max_pool2d(h, 2)

    return nf.nn.Sequential(
        *block(1, 32),
        *block(32, 64),
        nf.flatten,
        nf.nn.Dense(64 * 7 * 7, 1024),
        nf.relu,
        nf.nn.Dropout(keep_prob=0.6),
        nf.nn.Dense(1024, 10),
    )


def trained(build, device, data, epochs, decay=False, precision="float32"):
    """The history of Adam at 1e-3 on standardised pixels. The test images choose nothing."""
    nf.seed(0)
    x, y = nf.placeholder(("batch", 1, 28, 28)), nf.placeholder(("batch",), "int64")
    logits = build()(x)
    mean, spread = data.train_x.mean(), data.train_x.std()
    train, test = (
        {x: (images[:, None] - mean) / spread, y: labels} for images, labels in (data[:2], data[2:])
    )
    schedule = nf.optim.cosine(epochs * len(data.train_y) / 200) if decay else None
    with nf.Session(device, precision=precision) as session:
        trainer = nf.Trainer(
            nf.softmax_cross_entropy(logits, y),
            nf.optim.Adam(1e-3, schedule=schedule),
            metrics={"accuracy": nf.accuracy(logits, y)},
            session=session,
            quiet=True,
        )
        return trainer.fit(train, epochs=epochs, batch_size=200, validation=test)


def language_loss(precision):
    """The test loss of a small transformer on the characters of Python's own help texts."""
    nf.seed(0)
    data = nf.datasets.characters("".join(topics.values()), 128, stride=16)
    x, y = (nf.placeholder(("batch", 128), "int64") for _ in range(2))
    loss = GPT(4, 4, 128, len(data.vocabulary), 128)(x, y)
    optimizer = nf.optim.AdamW(1e-3, schedule=nf.optim.cosine(3 * len(data.train_x) / 128))
    with nf.Session("gpu", precision=precision) as session:
        trainer = nf.Trainer(loss, optimizer, session=session, quiet=True)
        trainer.fit({x: data.train_x, y: data.train_y}, epochs=3, batch_size=128)
        return trainer.evaluate({x: data.test_x, y: data.test_y}, batch_size=128)["loss"]


def _check_bfloat16(data, history):
    narrow = trained(two_convolutions, "gpu", data, CNN_EPOCHS, True, "bfloat16")
    both = [each["val_accuracy"][-1] for each in (narrow, history)]
    detail = "{:.4f} in bfloat16, {:.4f} in float32"
    check("gap in accuracy", abs(both[0] - both[1]), 0.005, detail.format(*both))
    both = [language_loss(precision) for precision in ("bfloat16", "float32")]
    check("gap in a language model's loss", abs(both[0] / both[1] - 1), 0.01, detail.format(*both))


def _check_accuracy(name, history, least):
    accuracies = history["val_accuracy"]
    detail = "accuracy by epoch: " + " ".join(f"{accuracy:.4f}" for accuracy in accuracies)
    check(f"test error of {name}", 1 - accuracies[-1], round(1 - least, 4), detail)


def run(device):
    data = nf.datasets.fashion_mnist()
    history = trained(perceptron, device, data, MLP_EPOCHS)
    _check_accuracy("784-100-10", history, 0.86)
    if device == "gpu":
        on_cpu = trained(perceptron, "cpu", data, MLP_EPOCHS)
        early = np.divide(history.steps["loss"], on_cpu.steps["loss"])[:20]
        check("gap to the cpu's loss, in the first 20 steps", abs(early - 1).max(), 1e-3)
        by_epoch = np.divide(history["loss"], on_cpu["loss"])
        check("gap to the cpu's loss, in any epoch", abs(by_epoch - 1).max(), 0.02)
        history = trained(two_convolutions, device, data, CNN_EPOCHS, decay=True)
        _check_accuracy("two convolutions", history, 0.91)
        _check_bfloat16(data, history)
