"""`--keep`: carrying training over from the earlier run of a cell."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import numpy as np

from nbflow.ir import dims
from nbflow.notebook.magic.cells import Cell
from nbflow.ops.core.sources import as_tensor, constant
from nbflow.ops.core.tensor import Variable
from nbflow.optim.optimizer import Optimizer
from nbflow.optim.schedules import Schedule
from nbflow.runtime.session import Session

_MOST_LISTED = 8

_successors: WeakKeyDictionary[Variable, Variable] = WeakKeyDictionary()
"""The variable that took each one's value over. An optimiser in a later cell follows these."""


class Keeper:
    """Carries values over after every statement, so that a cell can go on to train them."""

    def __init__(self, earlier: Cell, cell: Cell, session: Session) -> None:
        self._cell, self._session = cell, session
        self._variables, self._optimizers = dict(earlier.variables), dict(earlier.optimizers)
        self._heirs: dict[Variable, Variable] = {}
        self._written: set[Variable] = set()
        self._kept: dict[str, None] = {}
        self._reset: dict[str, str] = {}
        self._afresh: dict[Optimizer, str] = {}

    def carry_over(self) -> None:
        """Give what the cell has built since the last call the values of its predecessors."""
        moves: dict[Variable, Variable] = {}
        for path, new in self._cell.variables.items():
            old = self._variables.get(path)
            if old is None:
                self._reset[path] = "new"
            elif old.shape != new.shape or old.dtype.kind != new.dtype.kind:
                self._reset[path] = f"was {_type(old, new)}, is {_type(new, old)}"
            elif self._has_changed(new):
                self._reset[path] = "changed by the statement that made it"
            else:
                moves[new], self._heirs[old], self._kept[path] = old, new, None
        for path, optimizer in self._cell.optimizers.items():
            before = self._optimizers.get(path)
            reason = "new" if before is None else self._why_afresh(before, optimizer)
            state = self._state_moves(before, optimizer) if before and not reason else {}
            if state:
                self._kept[path] = None
                self._reset.pop(path, None)
            else:
                self._reset[path] = reason or "its weights were reset"
            moves |= state
        moves = {new: old for new, old in moves.items() if new not in self._written}
        self._session.write(dict(zip(moves, self._session.read(moves.values()), strict=True)))
        self._written.update(moves)

    def finish(self) -> str:
        """Say what was kept and what was not."""
        _successors.update(self._heirs)
        now = {*self._cell.variables, *self._cell.optimizers}
        groups = {
            "Kept": list(map(self._title, self._kept)),
            "Reset": [f"{self._title(path)} ({reason})" for path, reason in self._reset.items()],
            "Dropped": [
                self._title(p) for p in (*self._variables, *self._optimizers) if p not in now
            ],
        }
        lines = [f"{word}: {_listed(paths)}" for word, paths in groups.items() if paths]
        return "\n".join(lines) or "Nothing to keep: the cell has no variables."

    def _title(self, path: str) -> str:
        """A path, with the line that made the variable if its layer has no name to go by."""
        variable = self._cell.variables.get(path, self._variables.get(path))
        if variable is None or "#" not in path:
            return path
        return f"{path.rpartition('#')[0]} of line {variable.node.origin.line}"

    def _has_changed(self, new: Variable) -> bool:
        """Whether the cell trained or set a variable before its old value could be given to it."""
        if new in self._written or new not in self._session.state:
            return False
        return not np.array_equal(self._session.read([new])[0], new.initial, equal_nan=True)

    def _why_afresh(self, old: Optimizer, new: Optimizer) -> str:
        """The reason not to carry an optimiser's state over, if there is one."""
        if new.count in self._written:
            return ""
        if new not in self._afresh:
            (count,) = self._session.read([old.count])
            if self._has_changed(new.count):
                self._afresh[new] = "changed by the statement that made it"
            elif new.schedule and _has_ended(new.schedule, int(count)):
                self._afresh[new] = "its schedule had ended, and starts again"
        return self._afresh.get(new, "")

    def _state_moves(self, old: Optimizer, new: Optimizer) -> dict[Variable, Variable]:
        """The optimiser state to copy, new from old. The rate is what the cell now says."""
        moves: dict[Variable, Variable] = {}
        for variable, slots in old.slots.items():
            heir = self._heir(variable)
            if heir is not None:
                moves |= {new.slot(heir, name): slot for name, slot in slots.items()}
                moves[new.counts([heir])[0]] = old.counts([variable])[0]
        return moves | {new.count: old.count} if moves or not old.slots else {}

    def _heir(self, variable: Variable) -> Variable | None:
        """The variable in use that has this one's training, which may be itself."""
        while variable in _successors:
            variable = _successors[variable]
        if variable in self._heirs:
            return self._heirs[variable]
        cell = variable.node.origin.cell
        replaced = (cell and cell.replaced) or variable in set(self._variables.values())
        return None if replaced else variable


def _has_ended(schedule: Schedule, step: int) -> bool:
    """Whether the rate has come down as far as it ever will by `step`, or as good as to zero."""

    def factors(*steps: float) -> list[float]:
        with Session("reference") as session:
            return session.run([as_tensor(schedule(constant(int(n), "float64"))) for n in steps])

    now, last, *later = factors(step, 10**15, 1.1 * step, 1.37 * step, 2.03 * step)
    peak = max(factors(*np.linspace(0, step, 8, endpoint=False)))
    cyclic = max(later) > now
    return not cyclic and now < peak and now <= max(last, 1e-3 * peak)


def _type(variable: Variable, other: Variable) -> str:
    return dims.show(variable.shape) if variable.shape != other.shape else str(variable.dtype)


def _listed(paths: list[str]) -> str:
    rest = len(paths) - _MOST_LISTED
    return ", ".join(paths[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")
