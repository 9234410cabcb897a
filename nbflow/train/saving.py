"""A fit's settings and position in the notes of a checkpoint. The keys here are the file format."""

from __future__ import annotations

from typing import Any

from nbflow.train.fit_plan import FitPlan, Position
from nbflow.train.monitoring.history import History

_PLAN = ("epochs", "steps", "batch_size", "shuffle", "seed", "rows", "given")
_POSITION = ("first_step", "first_epoch", "pass_start", "passes", "told", "cut_short", "ended")


def write_position(at: Position) -> dict[str, Any]:
    """The note "course" of format 1."""
    p = at.plan
    plan = p.epochs, p.steps, p.batch_size, p.shuffle, p.seed, p.rows, p.given
    place = at.first_step, at.first_epoch, at.pass_start, at.passes, at.told, at.cut_short, at.ended
    return dict(zip(_PLAN + _POSITION, plan + place, strict=True), step_is_epoch=at.step_is_epoch)


def read_position(note: dict[str, Any], history: History) -> Position:
    """The reverse of `write_position`."""
    return Position(FitPlan(*(note[k] for k in _PLAN)), history, *(note[k] for k in _POSITION))
