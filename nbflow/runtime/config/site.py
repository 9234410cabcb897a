"""Defaults and caps that a hub's administrator, or a user, sets in a TOML file."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from nbflow.ir.errors import FormatError

BACKENDS = ("auto", "reference", "cpu", "gpu")

_CAPS = ("threads", "cpu_memory_mb", "gpu_memory_mb", "idle_seconds")


class Cap(NamedTuple):
    """The most of something that a user may have, and the file that says so."""

    key: str
    value: float
    file: Path

    def __str__(self) -> str:
        return f"the cap {self.key} = {self.value:.10g} in {self.file}"


class Site(NamedTuple):
    """What the files say. The fields are their keys."""

    backend: str = "auto"
    threads: Cap | None = None
    cpu_memory_mb: Cap | None = None
    gpu_memory_mb: Cap | None = None
    idle_seconds: Cap | None = None
    ledger: Path | None = None
    """The folder in which processes record what they hold."""


def site_files() -> list[Path]:
    """The file that NBFLOW_SITE names, or else the system's and the user's, if they exist."""
    if named := os.environ.get("NBFLOW_SITE"):
        return [Path(named).expanduser()]
    import platformdirs

    folders = platformdirs.site_config_path("nbflow"), platformdirs.user_config_path("nbflow")
    return [folder / "site.toml" for folder in folders if os.path.exists(folder / "site.toml")]


def read_site(files: list[Path]) -> Site:
    """A later file's back end holds, the first file's ledger, and the lower of two caps."""
    found: dict[str, Any] = {}
    for file in files:
        for key, value in _settings(file).items():
            if key == "backend":
                found[key] = value
            elif key == "ledger":
                found.setdefault(key, Path(value))
            elif key not in found or value < found[key].value:
                found[key] = Cap(key, value, file)
    return Site(**found)


def _settings(file: Path) -> dict[str, Any]:
    import tomllib

    try:
        settings = tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise FormatError(f"The site defaults in {file} cannot be read: {error}") from None
    for key, value in settings.items():
        if key not in Site._fields:
            raise FormatError(f"{file} sets {key!r}, but the keys are {', '.join(Site._fields)}.")
        if key == "backend" and value not in BACKENDS:
            raise FormatError(f"In {file}, backend is {value!r}. Use one of {', '.join(BACKENDS)}.")
        if key == "ledger" and not (isinstance(value, str) and os.path.isabs(value)):
            raise FormatError(f"In {file}, ledger must be a folder's full path, not {value!r}.")
        types = (int,) if key == "threads" else (int, float)
        if key in _CAPS and not (type(value) in types and 0 < value < math.inf):
            number = "whole number" if key == "threads" else "number"
            raise FormatError(f"In {file}, {key} must be a positive {number}, not {value!r}.")
    return settings
