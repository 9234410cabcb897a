"""`nbflow lessons`: copies of the course for a user to work in."""

from __future__ import annotations

import os
import shlex
import subprocess
from pathlib import Path

from nbflow.formats.files import write_whole

_PACKAGE = Path(__file__).parent.parent


def lessons() -> list[Path]:
    """The notebooks in order. A wheel has them inside the package, and a clone beside it."""
    packaged = _PACKAGE / "lessons"
    return sorted(
        (packaged if packaged.is_dir() else _PACKAGE.parent / "notebooks").glob("*.ipynb")
    )


def copy_lessons(folder: Path) -> None:
    """Copy each lesson that `folder` lacks, and print what happened to each."""
    folder.mkdir(parents=True, exist_ok=True)
    for lesson in lessons():
        copy, content = folder / lesson.name, lesson.read_bytes()
        if not os.path.lexists(copy):
            write_whole(copy, content)
            print(f"copied  {copy}")
        elif copy.is_file() and copy.read_bytes() == content:
            print(f"same    {copy}")
        else:
            print(f"kept    {copy} (it differs; rename it to get a fresh copy)")
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    print("To start:", join(["jupyter", "lab", str(folder / lessons()[0].name)]))
