"""Checking what `fit` and `resume` are given, before anything is changed."""

from __future__ import annotations

import dataclasses
from typing import Any

from nbflow.ir.errors import FeedError, GraphError
from nbflow.runtime.feeds.conversion import missing_feeds
from nbflow.train.data.forms import Batches, Table, as_columns, as_data, exhausted
from nbflow.train.fit_plan import FitPlan, whole_number
from nbflow.train.objective import Objective
from nbflow.train.step_cache import FitInputs

_HOOKS = ("on_step", "on_epoch", "on_end")


def checked_inputs(
    objective: Objective, data: Any, feeds: Any, validation: Any, callbacks: Any, size: int | None
) -> FitInputs:
    """The data, feeds and callbacks of a call, checked for batches of `size`."""
    whole = as_columns({} if feeds is None else feeds)
    needed = objective.inputs(whole)
    data, validation = (
        part if isinstance(part, Table | Batches | None) else as_data(part, needed)
        for part in (data, validation)
    )
    for part in (data, validation):
        if isinstance(part, Table):
            part.check(size or part.rows)
    if isinstance(validation, Table) and (absent := objective.inputs(whole | validation.columns)):
        raise FeedError(f"In the validation data: {missing_feeds(absent)}")
    callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    for callback in callbacks:
        if isinstance(callback, type) or not any(hasattr(callback, hook) for hook in _HOOKS):
            raise GraphError(
                f"A callback is an object with any of {', '.join(_HOOKS)}, but {callback!r} is not."
            )
    return FitInputs(data, whole, validation, callbacks)


def new_plan(
    inputs: FitInputs, epochs: Any, steps: Any, size: int | None, shuffle: bool, seed: int
) -> FitPlan:
    """The plan of a new fit. It refuses generators that the second epoch would find empty."""
    epochs, steps = whole_number("epochs", epochs, 0), whole_number("steps", steps, 0)
    for part in (inputs.data, inputs.validation):
        if isinstance(part, Batches) and part.once and epochs is not None and epochs > 1:
            raise exhausted()
    epochs = 1 if epochs is None and steps is None else epochs
    given = [name for name in ("data", "feeds", "validation") if getattr(inputs, name)]
    return FitPlan(epochs, steps, size, shuffle, seed, _rows_of(inputs), given)


def _rows_of(inputs: FitInputs) -> int | None:
    return inputs.data.rows if isinstance(inputs.data, Table) else None


def check_resumable(plan: FitPlan, inputs: FitInputs) -> None:
    """Refuse to go on with anything that would not give the unbroken run."""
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
