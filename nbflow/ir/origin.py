"""Where a node came from: the user's line, and the scope, device and cell it was built in."""

from __future__ import annotations

import contextlib
import copy
import itertools
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, NamedTuple

import numpy as np

_NOT_THE_USERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(np.__file__) + os.sep,
    contextlib.__file__,
    copy.__file__,
)


@dataclass(eq=False)
class CellRun:
    """One run of a notebook cell. Its nodes are stale once a later run has replaced it."""

    name: str
    replaced: bool = False


class Scope(str):
    """The name of one entry into a scope. Two entries have equal names, and are two objects."""

    kind: str
    """The class of the module that was called, or "" for a plain `nf.scope`."""
    result: Any = None
    """What the module's call returned."""
    paths: Any = None
    """For an outermost call of a module, its variables by path."""

    def __new__(cls, name: str, kind: str = "") -> Scope:
        scope = super().__new__(cls, name)
        scope.kind = kind
        return scope


class Origin(NamedTuple):
    """The line, scope and device of a node. It holds no frame, so it keeps no user object alive."""

    file: str = ""
    line: int = 0
    source: str = ""
    scope: tuple[Scope, ...] = ()
    device: str | None = None
    role: Literal["forward", "gradient", "update"] = "forward"
    cell: CellRun | None = None
    call: str = ""
    """The function of nbflow that the user called, which may have built several nodes."""
    recomputed: object | None = None
    """Stands for the call of an `nf.recompute` function that built it."""
    stamp: int = 0
    """Tells apart the calls of one line. Gradients and rewrites keep that of the user's node."""

    @property
    def place(self) -> str:
        """For example `Cell In[3], line 4`."""
        return f"{self.file}, line {self.line}"

    def __str__(self) -> str:
        return f"{self.place}:  {self.source}" if self.source else self.place


_context: ContextVar[Origin] = ContextVar("origin", default=Origin())  # noqa: B039 (immutable)
_stamps = itertools.count(1)


def context() -> Origin:
    """The scope, device, role and cell in force. It has a line only while one is inherited."""
    return _context.get()


def current() -> Origin:
    """The origin of a node that is built now."""
    origin = _context.get()
    if origin.line:
        return origin
    frame = user_frame()
    path, line = frame.f_code.co_filename, frame.f_lineno or 1
    source = linecache.getline(path, line).strip()
    return Origin(_file_label(frame), line, source, *origin[3:-1], next(_stamps))


def of_call(name: str) -> Origin:
    """The origin of all that a call of the function `name` builds, unless another call made it."""
    origin = current()
    return origin if _context.get().line else origin._replace(call=name)


@contextlib.contextmanager
def within(**changes: Any) -> Iterator[None]:
    """Change fields of the origin for the nodes built in this block."""
    with inheriting(_context.get()._replace(**changes)):
        yield


class inheriting:  # noqa: N801 (used like a function)
    """Give the nodes built in this block the origin of the node that they derive from."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = _context.set(self._origin)

    def __exit__(self, *error: object) -> None:
        _context.reset(self._token)


@contextlib.contextmanager
def inheriting_in_turn() -> Iterator[Callable[[Origin], object]]:
    """`inheriting` for a pass over many nodes. Call what it gives with the origin of each."""
    with inheriting(_context.get()):
        yield _context.set


def user_frame() -> FrameType:
    """The innermost frame that is not nbflow's own, nor of a library that only passes calls on."""
    frame = sys._getframe(1)
    while frame.f_back and _file_of(frame).startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame


def _file_of(frame: FrameType) -> str:
    """Generated code, such as a dataclass's `__init__`, counts as its module's."""
    path = frame.f_code.co_filename
    return frame.f_globals.get("__file__") or path if path == "<string>" else path


def _file_label(frame: FrameType) -> str:
    path = frame.f_code.co_filename
    get_shell = frame.f_globals.get("get_ipython")
    shell = get_shell() if get_shell else None
    if shell and path in getattr(linecache, "_ipython_cache", ()):
        # IPython 7, as on Colab, keeps no cell's number, so look its text up in the history.
        code, history = "".join(linecache.getlines(path)).strip(), shell.history_manager
        typed, translated = history.input_hist_raw, history.input_hist_parsed
        found = (n for n in range(len(typed))[::-1] if code in typed[n] or code in translated[n])
        return f"Cell In[{next(found, shell.execution_count)}]"
    name_cell = getattr(shell.compile, "format_code_name", None) if shell else None  # IPython 8+
    cell = name_cell(path) if name_cell else None
    return " ".join(cell) if cell else os.path.basename(path)
