"""`nf.save` and `nf.load`: checkpoints of a module's weights, or of a trainer's whole state."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from nbflow.formats import checkpoint_file
from nbflow.ir.errors import FormatError, GraphError, ShapeError
from nbflow.ir.types import Array
from nbflow.nn.module import Module
from nbflow.ops.core.tensor import Variable
from nbflow.runtime.session import Session, default_session

_OPTIMIZER, _TRAINER = "optimizer/", "trainer/"


class WrongShapeError(FormatError, ShapeError):
    """A checkpoint was made for a model of other sizes."""


class Snapshot(NamedTuple):
    """The state of a trainer, ready to be saved."""

    variables: dict[str, Variable]
    arrays: dict[str, Array]
    notes: dict[str, Any]
    """Anything that JSON can hold."""


class Saved(NamedTuple):
    """The state of a trainer, read from a file and checked against its variables."""

    values: dict[Variable, Array]
    arrays: dict[str, Array]
    notes: dict[str, Any]

    def under(self, prefix: str) -> dict[str, Array]:
        """The arrays whose names start with `prefix`, by the rest of their names."""
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}


@runtime_checkable
class Resumable(Protocol):
    """What `save` and `load` need of a `Trainer`, which this package may not import."""

    session: Session

    def snapshot(self) -> Snapshot: ...

    def restore(self, saved: Saved) -> None: ...


def save(path: str | os.PathLike[str], target: Any, session: Session | None = None) -> None:
    """Write a `Module`, a `Trainer` or `{name: variable}` to a safetensors file.

    The file appears whole or not at all, so a crash leaves the one before it.
    """
    file, session = _as_path(path, "save"), _session_of(target, session)
    with session.lock:
        variables, arrays, notes = _snapshot(target)
        values = dict(zip(variables, session.read(variables.values()), strict=True))
    checkpoint_file.write(file, values | {_TRAINER + k: v for k, v in arrays.items()}, notes)


def load(path: str | os.PathLike[str], target: Any, session: Session | None = None) -> None:
    """Set the variables of `target` from a file: all of them, or after an error, none.

    A module or a dict can take its weights from a trainer's file, and a dict may take only some.
    """
    file, session = _as_path(path, "load"), _session_of(target, session)
    contents = checkpoint_file.read(file)
    arrays, resumable = contents.arrays, isinstance(target, Resumable)
    if resumable and not contents.notes:
        raise FormatError(
            f"{file} holds only weights, and not the state of a trainer. Load it into the model, "
            "or into trainer.variables()."
        )
    with session.lock:
        variables = _snapshot(target).variables
        problems = _misfits(variables, arrays)
        if not isinstance(target, Mapping):
            unwanted = _TRAINER if resumable else (_TRAINER, _OPTIMIZER) if contents.notes else ()
            spare = (key for key in arrays if key not in variables and not key.startswith(unwanted))
            problems += [f"{key} is in the file, but not here" for key in spare]
        if problems:
            raise _refusal(file, problems, variables, arrays)
        contents.verify()
        values = {variable: arrays[key] for key, variable in variables.items()}
        if resumable:
            whole = Saved(values, arrays, contents.notes)
            target.restore(whole._replace(arrays=whole.under(_TRAINER)))
        else:
            session.write(values)


def _as_path(path: Any, action: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise GraphError(f'The path comes first: nf.{action}("model.safetensors", model).')
    return Path(path).expanduser()


def _session_of(target: Any, session: Session | None) -> Session:
    if not isinstance(target, Resumable):
        return default_session() if session is None else session
    if session is not None and session is not target.session:
        raise GraphError("A trainer's state is in its own session. Leave session= out.")
    return target.session


def _snapshot(target: Any) -> Snapshot:
    if isinstance(target, Resumable):
        return target.snapshot()
    variables = target.variables() if isinstance(target, Module) else target
    if not isinstance(variables, Mapping):
        raise GraphError(
            f"A checkpoint is of a Module, a Trainer or a dict such as {{'w': w}}, not of a "
            f"{type(target).__name__}."
        )
    for name, variable in variables.items():
        if not isinstance(name, str) or not isinstance(variable, Variable):
            raise GraphError(f"The dict maps names to variables, not {name!r} to {variable!r}.")
        if name == "__metadata__":
            raise GraphError("safetensors keeps the name __metadata__ for itself. Use another.")
    if not variables:
        raise GraphError(f"This {type(target).__name__} has no variables.")
    return Snapshot(dict(variables), {}, {})


def _misfits(variables: Mapping[str, Variable], arrays: Mapping[str, Array]) -> list[str]:
    """Where the arrays do not fit the variables. Floats of any width fit each other."""
    problems = []
    for key, variable in variables.items():
        if (array := arrays.get(key)) is None:
            problems.append(f"{key} is missing from the file")
        elif array.shape != variable.shape:
            problems.append(f"{key} has shape {array.shape} in the file, but {variable.shape} here")
        elif array.dtype != variable.dtype and not array.dtype.kind == variable.dtype.kind == "f":
            problems.append(f"{key} is {array.dtype} in the file, but {variable.dtype} here")
    return problems


def _refusal(
    file: Path, problems: list[str], variables: Mapping[str, Variable], arrays: Mapping[str, Array]
) -> FormatError:
    reshaped = any(k in arrays and arrays[k].shape != v.shape for k, v in variables.items())
    shown = problems[:8] + [f"and {len(problems) - 8} more"] * (len(problems) > 8)
    return (WrongShapeError if reshaped else FormatError)(
        f"{file} does not fit, so nothing was loaded:\n"
        + "".join(f"  {problem}\n" for problem in shown)
        + "Build the model and the optimiser as they were, or load a part with a dict of variables."
    )
