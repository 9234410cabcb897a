"""Matching data by the names that it carries: the fields of a batch, and a frame's columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nbflow.ir.errors import FeedError
from nbflow.ir.messages import lines_of, name_of, warn
from nbflow.ops.core.tensor import Tensor
from nbflow.runtime.feeds.names import column_names


class Fields:
    """Finds the placeholder for each field of a batch or an example: by name, or else by order."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._inputs = inputs
        self._names = {x: name_of(x) for x in inputs}  # now, while the user's frame is at hand

    def by_tensor(self, item: Any) -> Mapping[Any, Any]:
        """A dict, a named tuple, a tuple or an array as a dict by placeholder."""
        if set(self._names.values()) & set(getattr(item, "_fields", ())):
            item = item._asdict()
        if isinstance(item, Mapping):
            if all(isinstance(key, Tensor) for key in item):
                return item
            if named := {x: item[name] for x, name in self._names.items() if name in item}:
                return named
            raise FeedError(
                f"The data has the fields {', '.join(map(str, item))}, but no placeholder has one "
                f"of those names.\n{lines_of(self._inputs)}\n"
                f"Name each after its field, as in nf.placeholder(..., name={next(iter(item))!r})."
            )
        parts = item if isinstance(item, tuple | list) else [item]
        if len(parts) > len(self._inputs):
            raise FeedError(
                f"There are {len(parts)} arrays for {len(self._inputs)} placeholders.\n"
                f"{lines_of(self._inputs)}\nYield dicts such as {{x: images, y: labels}}."
            )
        return dict(zip(self._inputs, parts, strict=False))


class ColumnNames:
    """The columns of the training data's frames. Later frames are put in that order."""

    def __init__(self) -> None:
        self._known: dict[Tensor, list[str]] = {}
        self._open = False
        """Whether the training data is an iterable, whose first frames are still to come."""

    def learn(self, data: Any, afresh: bool) -> None:
        """Note the columns of a fit's data, unless earlier steps have settled them."""
        self._known = {} if afresh else self._known
        self._open = not isinstance(data, Mapping)
        for x, given in data.items() if isinstance(data, Mapping) else ():
            if names := column_names(given):
                self._known.setdefault(x, names)

    def aligned(self, x: Tensor, given: Any) -> Any:
        """`given`, with its columns in the order of the training data if it is a frame."""
        if not (names := column_names(given)):
            return given
        known = self._known.setdefault(x, names) if self._open else self._known.get(x, names)
        if set(names) == set(known):
            return given if names == known else given[known]
        new, absent = ([n for n in a if n not in b] for a, b in ((names, known), (known, names)))
        if len(names) != len(known):
            raise FeedError(
                f"The frame for {name_of(x)} has other columns than the training data: it lacks "
                f"{absent} and adds {new}.\nSelect the same columns: frame[{known}]."
            )
        warn(
            f"The frame for {name_of(x)} has the columns {new} where the training data had "
            f"{absent}, so all are taken by position. Rename them, or pass frame.to_numpy()."
        )
        return given

    def to_notes(self, inputs: Sequence[Tensor]) -> dict[str, list[str]]:
        """The names by the number of their placeholder, for a checkpoint."""
        return {str(n): self._known[x] for n, x in enumerate(inputs) if x in self._known}

    def from_notes(self, notes: Mapping[str, list[str]], inputs: Sequence[Tensor]) -> None:
        """The reverse of `to_notes`."""
        self._known = {x: notes[str(n)] for n, x in enumerate(inputs) if str(n) in notes}
