"""Optimisers, schedules and clipping. Read `optimizer.py`, then `rules.py`. `__all__` is public."""

from typing import NoReturn as _NoReturn

from nbflow.ir.habits import no_such_name as _no_such_name
from nbflow.optim.averaging import EMA
from nbflow.optim.clipping import clip_by_global_norm, global_norm
from nbflow.optim.optimizer import Optimizer
from nbflow.optim.rules import SGD, Adam, AdamW, RMSprop
from nbflow.optim.schedules import cosine, exponential, linear, warmup

__all__ = [
    "EMA",
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "clip_by_global_norm",
    "cosine",
    "exponential",
    "global_norm",
    "linear",
    "warmup",
]

_ADVICE = {
    "lr_scheduler StepLR ExponentialLR CosineAnnealingLR OneCycleLR": "Give the optimiser a "
    "schedule=, such as nf.optim.cosine(steps), or fit the callback nf.ReduceOnPlateau().",
    "ReduceLROnPlateau": "Use the callback nf.ReduceOnPlateau().",
    "LBFGS": "Use nf.lbfgs(loss, feeds).",
    "swa_utils AveragedModel": "Use nf.optim.EMA(model, decay).",
    "Adagrad Adadelta Adamax NAdam Nadam RAdam Lion": "There are SGD, Adam, AdamW and RMSprop. "
    "For another, subclass nf.optim.Optimizer and define rule.",
}


def __getattr__(name: str) -> _NoReturn:
    raise _no_such_name("nbflow.optim", name, _ADVICE, __all__)
