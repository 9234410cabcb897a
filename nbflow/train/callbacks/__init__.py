"""The ready-made callbacks, and the place for a new one. `show.py` is the shortest.

A callback is any object with some of the methods `on_start`, `before_epoch`, `on_step`, `on_epoch`,
`on_end` and `on_interrupt`, which are called with the trainer. The ones here decide
from the history alone, so a resumed fit agrees with an unbroken one.
"""

from nbflow.train.callbacks.monitors import higher_is_better

__all__ = ["higher_is_better"]
