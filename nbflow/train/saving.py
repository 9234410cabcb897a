"""A trainer's state under the keys of a checkpoint. The keys here are the file format."""

from __future__ import annotations

from typing import Any

from nbflow.formats.checkpoint import Saved
from nbflow.ir.messages import warn
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Variable
from nbflow.train.fit_plan import FitPlan, Position
from nbflow.train.monitoring.history import History
from nbflow.train.objective import Objective

_PLAN = ("epochs", "steps", "batch_size", "shuffle", "seed", "rows", "given")
_POSITION = ("first_step", "first_epoch", "pass_start", "passes", "told", "cut_short", "ended")


def variables_of(objective: Objective) -> tuple[dict[str, Variable], dict[str, Variable]]:
    """The variables that every file of this trainer has, and the step counts that it may lack.

    Those are of variables that joined an optimiser later than others.
    """
    weights = objective.weights
    variables = weights | {f"optimizer/updates/{key}": v for key, v in objective.further.items()}
    counts = {}
    for optimizer in objective.optimizers:
        first = next(phase.name for phase in objective.phases if phase.optimizer is optimizer)
        folder = f"optimizer/{first}/" if objective.optimizers[1:] else "optimizer/"
        variables |= {folder + key: v for key, v in optimizer.state(weights).items()}
        for count in optimizer.counts(weights.values())[1:]:
            key = next(key for key, v in weights.items() if optimizer.count_of(v) is count)
            counts[f"{folder}{type(optimizer).__name__}/count:{key}"] = count
    return variables, counts


def read_counts(objective: Objective, saved: Saved) -> dict[Variable, Array]:
    """The values of the later step counts. Where the file has one count, they all take it."""
    (variables, counts), stored = variables_of(objective), saved.under("counts/")
    if stored.keys() - counts.keys():
        warn(
            "The saved optimiser had trained some variables for longer than others, but this one "
            "has not. For an exact resume, make the earlier trainers that shared it again first."
        )
    return {
        count: stored.get(key, saved.values[variables[key.partition("/count:")[0] + "/count"]])
        for key, count in counts.items()
    }


def write_position(at: Position) -> dict[str, Any]:
    """The note "course" of format 1."""
    p = at.plan
    plan = p.epochs, p.steps, p.batch_size, p.shuffle, p.seed, p.rows, p.given
    place = at.first_step, at.first_epoch, at.pass_start, at.passes, at.told, at.cut_short, at.ended
    note = dict(zip(_PLAN + _POSITION, plan + place, strict=True), step_is_epoch=at.step_is_epoch)
    note |= {"accumulate": p.accumulate} if p.accumulate > 1 else {}
    optional = {"extended_at": at.extended_at, "sizes": at.saved_sizes()}
    return note | {key: value for key, value in optional.items() if value}


def read_position(note: dict[str, Any], history: History) -> Position:
    """The reverse of `write_position`."""
    plan = FitPlan(**{key: note[key] for key in _PLAN}, accumulate=note.get("accumulate", 1))
    place = {key: note[key] for key in _POSITION}
    place |= {key: note[key] for key in ("extended_at", "sizes") if key in note}
    return Position(plan, history, **place)
