"""The `nbflow` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from nbflow import __version__
from nbflow.tools.doctor import examine
from nbflow.tools.lessons import copy_lessons
from nbflow.tools.top import show_usage


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    parser = argparse.ArgumentParser("nbflow", description="Dataflow graphs that live in Jupyter.")
    parser.add_argument("--version", action="version", version=f"nbflow {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check this installation, and say how to fix each problem")
    lessons = commands.add_parser(
        "lessons", help="copy the lessons and assignments, and keep files that exist"
    )
    lessons.add_argument("folder", type=Path, metavar="DIR", help="made if it does not exist")
    lessons.add_argument("--student", action="store_true", help="leave the solutions out")
    top = commands.add_parser("top", help="show who holds what on this machine's cards")
    top.add_argument("--json", action="store_true", help="for programs, in bytes")
    given = parser.parse_args(arguments)
    if given.command == "top":
        return show_usage(as_json=given.json)
    if given.command == "doctor":
        return 0 if examine() else 1
    try:
        copy_lessons(given.folder.expanduser(), student=given.student)
    except OSError as error:
        parser.exit(1, f"nbflow: cannot copy the lessons to {given.folder}: {error.strerror}.\n")
    return 0
