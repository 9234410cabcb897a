"""`Dataset`, and the split of data into a training set and a test set."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nbflow.ir.errors import FeedError
from nbflow.ir.habits import with_advice
from nbflow.ir.messages import warn


class Dataset(NamedTuple):
    """Inputs and targets, with one example in each row."""

    train_x: Any
    train_y: Any
    test_x: Any
    test_y: Any

    def __repr__(self) -> str:
        shapes = (
            f"{name} {tuple(part.shape)}" for name, part in zip(self._fields, self, strict=True)
        )
        return f"<Dataset: {', '.join(shapes)}>"


class LabelledDataset(Dataset):
    """A data set whose classes have names."""

    classes: list[str]
    """The name of each label."""

    def naming(self, classes: list[str]) -> LabelledDataset:
        """The same data set, now with these names."""
        self.classes = classes
        return self


_ORDER = "The result is train_x, train_y, test_x, test_y, which is not scikit-learn's order."
_ADVICE = {"test_size": "Write test=.", "random_state": "Write seed=.", "": _ORDER}


@partial(with_advice, advice=_ADVICE)
def train_test_split(x: Any, y: Any, test: float = 0.2, seed: int = 0) -> Dataset:
    """A random split of the rows. `test` is a share, or as an int, a count. Frames stay frames.

    >>> nf.datasets.train_test_split(np.ones((10, 3)), np.arange(10))
    <Dataset: train_x (8, 3), train_y (8,), test_x (2, 3), test_y (2,)>
    """
    if len(x) != len(y):
        raise FeedError(f"x has {len(x)} rows, but y has {len(y)}. Give one target for each row.")
    if hasattr(x, "iloc") and hasattr(y, "iloc") and _is_reordering(x.index, y.index):
        warn(
            "x and y have the same row labels in different orders, and are paired by position. "
            "To pair them by label, pass y.loc[x.index]."
        )
    count = test if isinstance(test, int | np.integer) else round(test * len(x))
    if not 0 < count < len(x):
        raise FeedError(
            f"test={test} takes {count} of the {len(x)} rows, but each part needs at least one. "
            "Give a share between 0 and 1, or a number of rows."
        )
    order = np.random.default_rng(seed).permutation(len(x))
    return Dataset(*(_rows(z, part) for part in (order[count:], order[:count]) for z in (x, y)))


def _is_reordering(a: Any, b: Any) -> bool:
    return not a.equals(b) and bool(a.isin(b).all())


def _rows(data: Any, rows: Any) -> Any:
    if hasattr(data, "iloc"):
        return data.iloc[rows]
    return (data if hasattr(data, "shape") else np.asarray(data))[rows]
