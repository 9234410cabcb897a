"""A text as a data set for a language model of characters."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbflow.datasets.splits import Dataset
from nbflow.ir.errors import FeedError, OutOfRangeError
from nbflow.ir.habits import misfit
from nbflow.ir.types import Array


class TextDataset(Dataset):
    """Windows of token ids, and the means to turn text into ids and back."""

    vocabulary: str
    """The characters of the text in order. A character's id is its position here."""

    def encode(self, text: str) -> Array:
        """The int64 id of each character."""
        if unknown := set(text) - set(self.vocabulary):
            raise FeedError(f"The character {min(unknown)!r} is not in the text's vocabulary.")
        return _ids(text, self.vocabulary)

    def decode(self, ids: Any) -> Any:
        """The text of some ids, or a list of texts for rows of them."""
        ids, count = np.asarray(ids), len(self.vocabulary)
        if ids.ndim > 1:
            return [self.decode(row) for row in ids]
        if (wrong := ids[~np.isin(ids, range(count))]).size:
            raise OutOfRangeError(f"{wrong[0]} is not an id: use whole numbers below {count}.")
        return "".join(self.vocabulary[int(token)] for token in ids.flat)


def _ids(text: str, vocabulary: str) -> Array:
    known, points = (
        np.frombuffer(each.encode("utf-32-le", "surrogatepass"), "<u4")
        for each in (vocabulary, text)
    )
    return np.searchsorted(known, points).astype(np.int64)


def characters(
    text: str, context: int, *, stride: int | None = None, test: float = 0.1
) -> TextDataset:
    """Windows (n, context) of a text's characters, and as targets the same windows one later.

    A window starts every `stride` characters; by default they do not overlap. The last share `test`
    of the text is the test set, so that no character is in both parts.

    >>> data = nf.datasets.characters("to be or not to be", 4)
    >>> data.decode(data.train_x[0]), data.decode(data.train_y[0])
    ('to b', 'o be')
    """
    if not isinstance(text, str):
        remedy = 'For a file, pass Path(name).read_text(encoding="utf-8").'
        raise misfit(f"characters needs a str, not a {type(text).__name__}", remedy)
    stride = context if stride is None else stride
    if not all(isinstance(n, int | np.integer) and n > 0 for n in (context, stride)):
        raise misfit(f"context and stride are whole numbers from 1 up, not {context} and {stride}")
    if not 0 < test < 1:
        raise misfit(f"test is a share between 0 and 1, not {test}")
    text = text.removeprefix("\N{BYTE ORDER MARK}")
    cut = len(text) - max(round(test * len(text)), context + 1)
    if cut <= context:
        raise FeedError(
            f"A text of {len(text)} characters is too short: each of its two parts needs "
            f"{context + 1}. Give the text itself, not a file's name, or a smaller context."
        )
    vocabulary = "".join(sorted(set(text)))
    train, held_out = (
        np.lib.stride_tricks.sliding_window_view(part, context + 1)[::stride]
        for part in np.split(_ids(text, vocabulary), [cut])
    )
    data = TextDataset(train[:, :-1], train[:, 1:], held_out[:, :-1], held_out[:, 1:])
    data.vocabulary = vocabulary
    return data
