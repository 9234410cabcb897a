"""Checking what `fit` and `resume` are given, before anything is changed."""

from __future__ import annotations

import dataclasses
import re
from functools import partial
from typing import Any

from nbflow.ir.errors import FeedError, GraphError
from nbflow.ir.habits import misfit
from nbflow.ir.messages import warn
from nbflow.runtime.feeds.conversion import missing_feeds
from nbflow.train.data.forms import Batches, Table, as_columns, as_data, exhausted, usage
from nbflow.train.data.names import ColumnNames
from nbflow.train.fit_plan import FitPlan, whole_number
from nbflow.train.objective import Objective, placeholders
from nbflow.train.stepping.step_cache import FitInputs

_HOOKS = ("on_step", "on_epoch", "on_end", "on_start", "before_epoch", "on_interrupt")
_FOREIGN_HOOK = re.compile(
    r"on_(train_|validation_)?(train|fit|epoch|batch|step)_(begin|start|end)"
)


def checked_inputs(
    objective: Objective, given: FitInputs, size: int | None, names: ColumnNames
) -> FitInputs:
    """The data, feeds and callbacks of a call, checked for batches of `size`."""
    whole = as_columns({} if given.feeds is None else given.feeds)
    needed = partial(objective.inputs, whole)
    data, validation = (
        part if isinstance(part, Table | Batches | None) else as_data(part, needed, size, names)
        for part in (given.data, given.validation)
    )
    for part in (data, validation):
        if isinstance(part, Table):
            part.check(size or part.rows)
    if isinstance(validation, Table) and (
        absent := placeholders(objective.logged.values(), whole | validation.columns)
    ):
        raise FeedError(f"In the validation data: {missing_feeds(absent)}")
    return FitInputs(data, whole, validation, _checked_callbacks(given.callbacks))


def refuse_arrays(objective: Objective, call: str, arrays: tuple[Any, ...]) -> None:
    """Answer `fit(X, Y)` and its like."""
    if arrays:
        raise misfit(
            f"{call} takes its data as one dict, and its settings by name",
            f"Write {call}({'tensors, ' * (call == 'predict')}{usage(objective.inputs())}"
            f"{', epochs=10' * (call == 'fit')}).",
        )


def _checked_callbacks(given: Any) -> list[Any]:
    callbacks = list(given) if isinstance(given, list | tuple) else [given]
    for callback in callbacks:
        if isinstance(callback, type) or not any(hasattr(callback, hook) for hook in _HOOKS):
            raise GraphError(
                f"A callback is an object with any of {', '.join(_HOOKS)}, but {callback!r} is not."
                "\nEach of them takes the trainer, as in def on_epoch(self, trainer)."
            )
        for name in filter(_FOREIGN_HOOK.fullmatch, dir(callback)):
            warn(f"{type(callback).__name__}.{name} is never called. Use {', '.join(_HOOKS)}.")
    return callbacks


def new_plan(
    inputs: FitInputs,
    epochs: Any,
    steps: Any,
    size: int | None,
    shuffle: bool,
    seed: int,
    accumulate: int,
) -> FitPlan:
    """The plan of a new fit. It refuses generators that the second epoch would find empty."""
    epochs, steps = whole_number("epochs", epochs, 0), whole_number("steps", steps, 0)
    for part in (inputs.data, inputs.validation):
        if isinstance(part, Batches) and part.once and epochs is not None and epochs > 1:
            raise exhausted()
    epochs = 1 if epochs is None and steps is None else epochs
    given = [name for name in ("data", "feeds", "validation") if getattr(inputs, name)]
    return FitPlan(epochs, steps, size, shuffle, seed, _rows_of(inputs), given, accumulate)


def _rows_of(inputs: FitInputs) -> int | None:
    return inputs.data.rows if isinstance(inputs.data, Table) else None


def check_resumable(plan: FitPlan, inputs: FitInputs, accumulate: int) -> None:
    """Refuse to go on with anything that would not give the unbroken run."""
    if accumulate != plan.accumulate:
        raise GraphError(
            f"The interrupted fit had accumulate={plan.accumulate}, but this trainer has "
            f"{accumulate}. Make it as it was, or call fit to go on with other settings."
        )
    if absent := [name for name in plan.given if not getattr(inputs, name)]:
        raise FeedError(
            f"A checkpoint does not hold the {' or the '.join(absent)} of its fit. Pass what fit "
            f"was given: resume({', '.join(f'{name}=...' for name in absent)})."
        )
    if _rows_of(inputs) != plan.rows:
        before, now = (f"{n} rows" if n else "no arrays" for n in (plan.rows, _rows_of(inputs)))
        raise FeedError(
            f"The interrupted fit had {before}, but this data has {now}. Pass the same data, or "
            "call fit to go on with other data."
        )


def with_totals(plan: FitPlan, settings: dict[str, Any]) -> FitPlan:
    """A copy of `plan` with the totals that `resume` was given. The rest may only be repeated."""
    totals: dict[str, Any] = {}
    for name, value in settings.items():
        if name in ("epochs", "steps"):
            totals[name] = whole_number(name, value, 0)
        elif name not in ("batch_size", "shuffle"):
            raise TypeError(f"resume() got an unexpected keyword argument {name!r}")
        elif value != getattr(plan, name):
            raise GraphError(
                f"The interrupted fit had {name}={getattr(plan, name)}, not {value}. Leave it "
                "out, or call fit to go on with other settings."
            )
    return dataclasses.replace(plan, **{k: n for k, n in totals.items() if n is not None})
