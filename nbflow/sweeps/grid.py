"""Expanding a sweep's grid into the parameters of each trial."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from nbflow.ir.errors import DTypeError, GraphError

MOST_TRIALS = 10_000
Params = dict[str, Any]

_FORMS = 'Give a dict of lists, such as {"lr": [0.1, 0.01]}, or a list of dicts.'


def expand(trial: Callable[..., Any], grid: Any) -> list[Params]:
    """Every combination of a dict of lists, the last key varying fastest; or a list of dicts."""
    if not callable(trial):
        raise DTypeError(f"A sweep takes a function first, not a {type(trial).__name__}.")
    if isinstance(grid, Mapping):
        columns = [_column(name, values) for name, values in grid.items()]
        combinations = itertools.product(*columns) if grid else ()
        grid = (dict(zip(names, row, strict=True)) for names in [[*grid]] for row in combinations)
    elif hasattr(grid, "itertuples"):  # a pandas frame, with a trial in each row
        grid = grid.to_dict("records")
    if not np.iterable(grid):
        raise DTypeError(f"The grid is a {type(grid).__name__}. {_FORMS}")
    rows = _limited(grid)
    if not rows:
        raise GraphError(f"The grid has no trials. {_FORMS}")
    signature = inspect.signature(trial)
    for row in rows:
        if not isinstance(row, Mapping):
            raise DTypeError(f"The grid holds {row!r}. {_FORMS}")
        try:
            signature.bind(**row)
        except TypeError as error:
            raise GraphError(f"The trial cannot be called with {list(row)}: {error}.") from None
    return [{name: plain(value) for name, value in row.items()} for row in rows]


def plain(value: Any) -> Any:
    """A NumPy scalar as a Python one. Anything else stays as it is."""
    scalar = isinstance(value, np.generic | np.ndarray) and not value.ndim
    return value.item() if scalar else value


def _column(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not np.iterable(values):
        raise DTypeError(f"The grid needs a list of values for {name!r}. Write [{values!r}].")
    if not (column := _limited(values)):
        raise GraphError(f"The grid has no values for {name!r}, and so no trials.")
    return column


def _limited(items: Iterable[Any]) -> list[Any]:
    listed = list(itertools.islice(items, MOST_TRIALS + 1))
    if len(listed) > MOST_TRIALS:
        raise GraphError(f"A sweep has at most {MOST_TRIALS:,} trials. Sample from this grid.")
    return listed
