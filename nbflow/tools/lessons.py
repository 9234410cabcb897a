"""`nbflow lessons`: copies of the course for a user to work in."""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import Any

from nbflow.formats.files import write_whole

_PACKAGE = Path(__file__).parent.parent
_STUBS = {
    "code": ["# YOUR CODE HERE", "raise NotImplementedError()"],
    "markdown": ["YOUR ANSWER HERE"],
}
"""What nbgrader puts in the place of a solution."""


def lessons() -> list[Path]:
    """The lessons' notebooks, in order."""
    return sorted(_shipped("lessons", "notebooks").glob("*.ipynb"))


def assignments() -> list[Path]:
    """The assignments' notebooks, in order. Each has a folder of its own, as nbgrader asks."""
    return sorted(_shipped("assignments", "assignments").glob("[!.]*/*.ipynb"))


def _shipped(in_wheel: str, in_clone: str) -> Path:
    """A wheel has the course inside the package, and a clone beside it."""
    return _PACKAGE / in_wheel if (_PACKAGE / in_wheel).is_dir() else _PACKAGE.parent / in_clone


def copy_lessons(folder: Path, *, student: bool = False) -> None:
    """Copy each lesson and assignment that `folder` lacks, and print what happened to each."""
    copies = {path: folder / path.name for path in lessons()}
    copies |= {path: folder.joinpath(*path.parts[-3:]) for path in assignments()}
    for original, copy in copies.items():
        whole = original.read_bytes()
        content = without_solutions(whole) if student else whole
        present = copy.read_bytes() if copy.is_file() else None
        if not os.path.lexists(copy):
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_whole(copy, content)
            print(f"copied  {copy}")
        elif present == content:
            print(f"same    {copy}")
        else:
            why = "it HAS THE SOLUTIONS" if present == whole else "it differs"
            print(f"kept    {copy} ({why}; rename it to get a fresh copy)")
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    print("To start:", join(["jupyter", "lab", str(folder / lessons()[0].name)]))


def without_solutions(content: bytes) -> bytes:
    """A notebook without its cells tagged `solution`, nbgrader's solutions and its hidden tests."""
    notebook = json.loads(content)
    cells = [
        _for_students(cell)
        for cell in notebook["cells"]
        if "solution" not in cell["metadata"].get("tags", ())
    ]
    if cells == notebook["cells"]:
        return content
    return (json.dumps(notebook | {"cells": cells}, indent=1, ensure_ascii=False) + "\n").encode()


def _for_students(cell: dict[str, Any]) -> dict[str, Any]:
    """The cell as `nbgrader generate_assignment` writes it, which students need not install."""
    if "nbgrader" not in cell["metadata"]:
        return cell
    stub = _STUBS[cell["cell_type"]]
    text, regions = re.subn(
        _region("SOLUTION"),
        lambda found: "\n".join(found[1] + line for line in stub),
        "".join(cell["source"]),
    )
    if cell["metadata"]["nbgrader"]["solution"] and not regions:
        text = "\n".join(stub)
    text = re.sub(rf"\n?{_region('HIDDEN TESTS')}", "", text)
    return cell | {"source": text.splitlines(keepends=True)}


def _region(name: str) -> str:
    """A pattern for the lines from `BEGIN name` to `END name`. Its group is their indentation."""
    return rf"(?m:^)( *).*BEGIN {name}(?s:.*?)END {name}.*"
