"""`nf.save` and `nf.load`: checkpoints of a module's weights, or of a trainer's whole state."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from nbflow.formats import checkpoint_file, matching
from nbflow.formats.checkpoint_file import Contents
from nbflow.ir.errors import FormatError, GraphError, ShapeError
from nbflow.ir.graph import Value
from nbflow.ir.habits import misfit
from nbflow.ir.messages import counted, warn
from nbflow.ir.types import Array
from nbflow.nn.module import Module, warn_of_borrowed
from nbflow.ops.core.tensor import Variable
from nbflow.runtime.session import Session, default_session

_OPTIMIZER, _TRAINER, _BEST = "optimizer/", "trainer/", "trainer/best/"
_T = TypeVar("_T")


class WrongShapeError(FormatError, ShapeError):
    """A checkpoint was made for a model of other sizes."""


class Snapshot(NamedTuple):
    """The state of a trainer, ready to be saved."""

    variables: dict[str, Variable]
    arrays: dict[str, Array]
    notes: dict[str, Any]
    """Anything that JSON can hold."""
    graph: Sequence[Value] = ()
    """The tensors through which the trainer found its variables."""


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


class LoadReport(NamedTuple):
    """What a load with `strict=False` did, as lists of keys."""

    loaded: list[str]
    missing: list[str]
    """Variables that the file does not have, and that keep their values."""
    unexpected: list[str]
    """What the file has, and the target does not."""
    mismatched: list[str]
    """Variables that keep their values because the file has another shape or type."""

    def __repr__(self) -> str:
        left = {
            "Missing from the file": self.missing,
            "Only in the file": self.unexpected,
            "Of another shape or type": self.mismatched,
        }
        lines = [f"{what}: {', '.join(_first_few(keys))}" for what, keys in left.items() if keys]
        return "\n".join([f"Loaded {counted(len(self.loaded), 'variable')}.", *lines])


def save(
    path: str | os.PathLike[str],
    target: Any,
    session: Session | bool | None = None,
    *,
    trainable_only: bool = False,
) -> None:
    """Write a `Module`, a `Trainer` or `{name: variable}` to a safetensors file.

    The file appears whole or not at all, so a crash leaves the one before it. `trainable_only`
    leaves out what training does not change, such as the frozen weights under LoRA's adapters. It
    may also be given third, in the place of the session.

    >>> nf.save("net.safetensors", nn.Dense(3, 2))
    >>> nf.load("net.safetensors", nn.Dense(3, 2))
    """
    if isinstance(session, bool):
        trainable_only, session = session, None
    file, session = _as_path(path, "save"), _session_of(target, session)
    if isinstance(target, Module):
        warn_of_borrowed(target, "saved")
    with session.lock:
        snapshot = _snapshot(target)
        weights, layout = _weights(snapshot), dict[str, Any]()
        if snapshot.notes:
            layout = matching.layout_of(weights, snapshot.graph)
            layout["first_rates"] = {k: float(v.initial) for k, v in _rates(snapshot).items()}
        if trainable_only:
            layout["left_out"] = _untrained(weights, session)
        left_out = layout.get("left_out", {})
        variables = {key: v for key, v in snapshot.variables.items() if key not in left_out}
        values = dict(zip(variables, session.read(variables.values()), strict=True))
    values |= {_TRAINER + key: array for key, array in snapshot.arrays.items()}
    for key in left_out:
        values.pop(_BEST + key, None)
    checkpoint_file.write(file, values, snapshot.notes, layout)


def load(
    path: str | os.PathLike[str],
    target: Any = None,
    session: Session | bool | None = None,
    rename: matching.Rename | None = None,
    *,
    strict: bool = True,
) -> LoadReport | None:
    """Set the variables of `target` from a file: all of them, or after an error, none.

    A module or a dict can take its weights from a trainer's file, and a dict may take only some.
    With `strict=False`, what fits is loaded, and the result lists the rest. `rename` maps keys of
    the file, or their starts, to keys here; or it is a function of a key. `strict` may also be
    given third, in the place of the session.

    >>> old, new = nn.Dense(3, 3), nn.Sequential(nn.Dense(3, 3), nn.Dense(3, 1, bias=False))
    >>> nf.save("old.safetensors", old)
    >>> nf.load("old.safetensors", new, strict=False, rename={"": "layers.0"})
    Loaded 2 variables.
    Missing from the file: layers.1.weight
    """
    if isinstance(session, bool):
        strict, session = session, None
    file, session = _as_path(path, "load"), _session_of(target, session)
    if target is None:
        remedy = "Build the model first, and then write nf.load(path, net)."
        raise misfit("A checkpoint holds values and no code, so it needs a target", remedy)
    if isinstance(target, Module):
        warn_of_borrowed(target, "loaded")
    contents = checkpoint_file.read(file)
    contents.verify()
    if isinstance(target, Resumable) and not contents.notes:
        raise FormatError(
            f"{file} holds only weights, and not the state of a trainer. Load it into the model, "
            "or into trainer.variables()."
        )
    with session.lock:
        snapshot = _snapshot(target)
        variables = snapshot.variables
        names = _names(contents, snapshot, rename, isinstance(target, Mapping), strict)
        arrays, displaced = _renamed(contents.arrays, names)
        left_out, _ = _renamed(contents.layout.get("left_out", {}), names)
        misfits = _misfits(variables, arrays)
        for key in misfits.keys() & left_out.keys() - arrays.keys():
            misfits[key] = f"{key} was left out of the file, and differs here from what it was then"
            if _fingerprint(session.read([variables[key]])[0]) == left_out[key]:
                del misfits[key]
        unwanted = _TRAINER if snapshot.notes else (_TRAINER, _OPTIMIZER) if contents.notes else ()
        spare = [k for k in arrays if k not in variables and not k.startswith(unwanted)] + displaced
        loaded = [key for key in variables if key in arrays and key not in misfits]
        problems = list(misfits.values())
        if not isinstance(target, Mapping):
            problems += [f"{key} is in the file, but not here" for key in spare]
        if problems and (strict or _weights(snapshot).keys().isdisjoint(loaded)):
            raise _refusal(file, problems, variables, arrays)
        values = {variables[key]: arrays[key] for key in loaded}
        if isinstance(target, Resumable):
            rates = {key: v for key, v in _rates(snapshot).items() if v in values}
            before = session.read(rates.values())
            whole = Saved(values, _with_fitting_best(arrays, loaded), contents.notes)
            target.restore(whole._replace(arrays=whole.under(_TRAINER)))
            for (key, rate), old in zip(rates.items(), before, strict=True):
                _tell_of_rate(contents, key, rate, float(old))
        else:
            session.write(values)
    missing = [key for key in misfits if key not in arrays]
    mismatched = [key for key in misfits if key in arrays]
    return None if strict else LoadReport(loaded, missing, spare, mismatched)


def _as_path(path: Any, action: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise GraphError(f'The path comes first: nf.{action}("model.safetensors", model).')
    return Path(path).expanduser()


def _session_of(target: Any, session: Session | None) -> Session:
    if not isinstance(session, Session | None):
        raise GraphError(f"The third argument is a session, True or False, not {session!r}.")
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


def _weights(snapshot: Snapshot) -> dict[str, Variable]:
    """The model's own variables, without an optimiser's."""
    state = _OPTIMIZER if snapshot.notes else ()
    return {key: v for key, v in snapshot.variables.items() if not key.startswith(state)}


def _rates(snapshot: Snapshot) -> dict[str, Variable]:
    state = {key: v for key, v in snapshot.variables.items() if key.startswith(_OPTIMIZER)}
    return {key: v for key, v in state.items() if key.endswith("/lr") and v.label == "lr"}


def _tell_of_rate(contents: Contents, key: str, rate: Variable, before: float) -> None:
    """Say that the rate has changed. Only an optimiser that was given another one is a mistake."""
    now = float(contents.arrays[key])
    if math.isclose(now, before, rel_tol=1e-6):
        return
    news = f"The learning rate is now {now:g}, as in {contents.path.name}, and not {before:g}."
    first = contents.layout.get("first_rates", {}).get(key)
    if first is None or math.isclose(first, float(rate.initial), rel_tol=1e-6):
        print(news)
    else:
        warn(f"{news} To go on with that, call trainer.set_learning_rate({before:g}).")


def _untrained(weights: Mapping[str, Variable], session: Session) -> dict[str, int]:
    """The fingerprints of what is frozen, and of other state that no step has changed."""
    found = {}
    for key, variable in weights.items():
        if not variable.trainable:
            (value,) = session.read([variable])
            if variable.frozen or np.array_equal(value, variable.initial):
                found[key] = _fingerprint(value)
    if len(found) == len(weights):
        raise GraphError("Nothing here is trainable, so trainable_only would save nothing.")
    return found


def _fingerprint(value: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(value, "<f4").reshape(-1).view(np.uint8).data)


def _names(
    contents: Contents,
    snapshot: Snapshot,
    rename: matching.Rename | None,
    is_dict: bool,
    strict: bool,
) -> matching.Names:
    state = (_OPTIMIZER, _TRAINER) if contents.notes else ()
    keys = [*contents.arrays, *contents.layout.get("left_out", ())]
    stored = {key for key in keys if not key.startswith(state)}
    if rename is not None:
        return matching.asked_for(rename, stored)
    if snapshot.notes:
        return matching.for_trainer(contents, stored, _weights(snapshot), snapshot.graph)
    if is_dict and snapshot.variables.keys() <= contents.arrays.keys():
        return {}
    return matching.for_module(contents, stored, snapshot.variables, strict and not is_dict)


def _renamed(entries: Mapping[str, _T], names: matching.Names) -> tuple[dict[str, _T], list[str]]:
    """The entries under their new keys, and the keys of those that had to give way.

    What a trainer keeps for a weight has the weight's key as the end of its own, and follows it.
    """
    moved = {}
    for key in entries:
        follows = key.startswith((_OPTIMIZER, _BEST))
        starts = [0, *(n + 1 for n, letter in enumerate(key) if letter == "/" and follows)]
        if (start := next((n for n in starts if key[n:] in names), None)) is not None:
            moved[key] = key[:start] + names[key[start:]]
    kept = {key: entry for key, entry in entries.items() if key not in moved}
    displaced = [key for key in moved.values() if key in kept and key in names.values()]
    return kept | {new: entries[old] for old, new in moved.items()}, displaced


def _with_fitting_best(arrays: Mapping[str, Array], loaded: list[str]) -> dict[str, Array]:
    """Without the best values of the weights that were not loaded."""
    fitting = {_BEST + key for key in loaded}
    return {k: array for k, array in arrays.items() if k in fitting or not k.startswith(_BEST)}


def _misfits(variables: Mapping[str, Variable], arrays: Mapping[str, Array]) -> dict[str, str]:
    """Where the arrays do not fit the variables. Floats of any width fit each other."""
    problems = {}
    for key, v in variables.items():
        if (array := arrays.get(key)) is None:
            problems[key] = f"{key} is missing from the file"
        elif array.shape != v.shape:
            problems[key] = f"{key} has shape {array.shape} in the file, but {v.shape} here"
        elif array.dtype != v.dtype and not array.dtype.kind == v.dtype.kind == "f":
            problems[key] = f"{key} is {array.dtype} in the file, but {v.dtype} here"
    return problems


def _refusal(
    file: Path, problems: list[str], variables: Mapping[str, Variable], arrays: Mapping[str, Array]
) -> FormatError:
    reshaped = any(k in arrays and arrays[k].shape != v.shape for k, v in variables.items())
    return (WrongShapeError if reshaped else FormatError)(
        f"{file} does not fit, so nothing was loaded:\n"
        + "".join(f"  {problem}\n" for problem in _first_few(problems))
        + "Build the model and the optimiser as they were. strict=False loads the part that "
        "fits, and rename= maps the file's keys to those here."
    )


def _first_few(texts: list[str]) -> list[str]:
    return texts[:8] + [f"and {len(texts) - 8} more"] * (len(texts) > 8)
