"""Optimisers, schedules and clipping. Read `optimizer.py`, then `rules.py`. `__all__` is public."""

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
