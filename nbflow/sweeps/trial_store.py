"""Finished trials in a folder: a safetensors file each, named after its parameters."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nbflow.formats import checkpoint_file
from nbflow.ir.errors import FormatError
from nbflow.ir.messages import warn
from nbflow.sweeps.naming import trial_hash
from nbflow.sweeps.trials import Trial
from nbflow.sweeps.versions import code_hash, context_hashes
from nbflow.train.monitoring.history import History


class TrialStore:
    """The folder of one sweep. `settings` are what else decides an outcome, such as the seed."""

    def __init__(
        self, folder: Path, function: Callable[..., Any], trials: Sequence[Trial], *settings: Any
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # fail now, and not after the first trial
        self._folder, self._code = folder, code_hash(function)
        self._context = context_hashes(function)
        self._files: dict[Trial, Path] = {}
        repeats = Counter[str]()
        for trial in trials:
            token = trial_hash(trial.params, settings)
            repeats[token] += 1
            self._files[trial] = folder / f"trial-{token}-{repeats[token]}.safetensors"

    def restore(self) -> None:
        """Fill in each trial that the folder has."""
        changed: dict[str, None] = {}
        for trial, file in self._files.items():
            try:
                if file.exists():
                    changed |= dict.fromkeys(self._changes(_read(file, trial), trial))
            except FormatError as error:
                warn(f"{error} The trial {trial.label} runs again.")
        if changed:
            warn(
                f"Some trials in {self._folder} were made by a different version of the function, "
                f"and are used as they are. What has changed: {', '.join(changed)}. To run them "
                "again, give another folder."
            )

    def _changes(self, notes: Mapping[str, Any], trial: Trial) -> list[str]:
        """What differs from when a trial was stored. Files of version 0.1 have no context."""
        if notes["code"] != self._code:
            return ["its code"]
        then, now = notes.get("context", self._context), self._context
        used = (name for name in then | now if name not in trial.params)
        return [name for name in used if then.get(name) != now.get(name)]

    def save(self, trial: Trial) -> None:
        """Write a finished trial. If that fails, the sweep goes on."""
        arrays = {f"weights/{path}": array for path, array in trial.weights.items()}
        if trial.history is not None:
            arrays |= {f"history/{k}": array for k, array in trial.history.to_arrays().items()}
        results = dict(trial.results)
        for name, value in trial.results.items():
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                arrays[f"results/{name}"], results[name] = value, None
        names = None if trial.history is None else list(trial.history.steps)
        notes = {"label": trial.label, "code": self._code, "seconds": trial.seconds, "names": names}
        notes["context"] = self._context
        try:
            notes["results"] = json.loads(json.dumps(results, default=_listed))
            checkpoint_file.write(self._files[trial], arrays, notes)
        except (OSError, TypeError) as error:
            warn(f"The trial {trial.label} was not saved, so it would run again: {error}")


def _listed(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"a folder keeps numbers, text and arrays, not a {type(value).__name__}.")
    return value.tolist()


def _read(file: Path, trial: Trial) -> Mapping[str, Any]:
    """Fill in `trial`, and return the file's notes."""
    contents = checkpoint_file.read(file)
    contents.verify()
    notes = contents.notes
    if "code" not in notes:
        raise FormatError(f"{file} was not written by a sweep.")
    groups: dict[str, dict[str, Any]] = {"weights": {}, "history": {}, "results": {}}
    for key, array in contents.arrays.items():
        group, _, name = key.partition("/")
        groups[group][name] = array
    if notes["names"]:
        trial.history = History.from_arrays(groups["history"], notes["names"])
    trial.results, trial.weights = notes["results"] | groups["results"], groups["weights"]
    trial.seconds, trial.status = notes["seconds"], "finished"
    return notes
