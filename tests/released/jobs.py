"""The jobs whose files, as written by release 426073a, lie beside this one.

Those files are never to be written again: they stand for what users have stored.
"""

import nbflow as nf
from tests.train.models import Model

FITS = {
    "mid_epoch": {"epochs": 4, "validation": True, "early_stopping": True},
    "epochs_run_on": {"epochs": 4},
    "full_batch": {"steps": 12, "batch_size": None},
}
"""`NAME.safetensors` is the fit stopped after step 6, and `NAME_end.safetensors` the whole fit."""

GRID = [
    {"activation": nf.tanh, "optimizer": nf.optim.SGD, "lr": 0.1},
    {"activation": nf.gelu, "optimizer": nf.optim.Adam, "lr": 0.01},
    {"activation": nf.softmax, "optimizer": nf.optim.Adam, "lr": 0.01},
]


def start(name):
    """A new model, and the arguments that `fit` and `resume` share, and the rest of `fit`'s."""
    model, settings = Model(nf.Session("cpu"), noisy=True, quiet=True), dict(FITS[name])
    shared = {"validation": model.validation} if settings.pop("validation", False) else {}
    shared["callbacks"] = [nf.EarlyStopping()] if settings.pop("early_stopping", False) else []
    return model, shared, settings


def trial(activation, optimizer, lr):
    x = nf.placeholder(("batch", 2))
    net = nf.nn.Sequential(nf.nn.Dense(2, 4), activation, nf.nn.Dense(4, 1))
    trainer = nf.Trainer(nf.mean(net(x) ** 2), optimizer(lr))
    trainer.fit({x: [[1.0, 2.0], [3.0, -1.0]]}, epochs=3)
    return {"trainer": trainer, "rate": lr}
