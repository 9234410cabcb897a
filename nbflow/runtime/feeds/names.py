"""Noticing pandas feeds whose names disagree with the positions by which they are read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from nbflow.ir.graph import Value
from nbflow.ir.messages import name_of, warn

_columns = WeakKeyDictionary[Value, list[str]]()
"""The named columns of the latest frame that each tensor was given."""


def column_names(frame: Any) -> list[str] | None:
    """Only text counts as a name: pandas numbers the columns that have none."""
    names = list(frame.columns) if hasattr(frame, "columns") else []
    named = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if named else None


def note_columns(x: Value, frame: Any) -> None:
    """Remember the order of the columns that `x` is given."""
    if names := column_names(frame):
        _columns[x] = names


def warn_if_reordered(x: Value, frame: Any) -> None:
    """Notice a frame with the columns that `x` was given last, in another order."""
    names, known = column_names(frame), _columns.get(x)
    if names and known and names != known and set(names) == set(known):
        warn(
            f"The frame for {name_of(x)} has the columns of the one before in another order, but "
            f"a run takes them by position. Pass frame[{known}], or frame.to_numpy() if the "
            "positions are right."
        )


def warn_if_misaligned(data: Mapping[Any, Any]) -> None:
    """Notice pandas objects that have the same index in different orders."""
    indexed = [(x, a.index) for x, a in data.items() if hasattr(a, "iloc") and isinstance(x, Value)]
    for x, index in indexed[1:]:
        first, other = indexed[0]
        if not index.equals(other) and len(index) == len(other) and index.isin(other).all():
            warn(
                f"The data for {name_of(first)} and {name_of(x)} have the same index in different "
                "orders, but rows are paired by position. Align them with .loc[other.index], or "
                "pass .to_numpy() if the positions are right."
            )
