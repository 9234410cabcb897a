"""The ready-made callbacks. A callback is any object with some of these methods of the trainer:

`on_start`, `before_epoch`, `on_step`, `on_epoch`, `on_end` and `on_interrupt`. The ones here decide
from the history alone, so a resumed fit agrees with an unbroken one. `show.py` is the shortest.
"""

from nbflow.train.callbacks.monitors import higher_is_better

__all__ = ["higher_is_better"]
