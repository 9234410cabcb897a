"""Tracebacks that end at the user's line, and the picture that goes with a `NonFiniteError`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from types import TracebackType

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from nbflow.ir.errors import NbflowError, NonFiniteError, SpellingError
from nbflow.viz.graph.drawing import draw

_OF_THE_MAGIC = "nbflow.notebook.magic.magics"
_FAILED_IMPORT = re.compile(r"(?:cannot import name|No module named) '([\w.]+)'")


class _Handler:
    """Shows every error of a cell. Those that nbflow has no part in look as they always do."""

    def __init__(self) -> None:
        self.short = True

    def __call__(
        self,
        shell: InteractiveShell,
        kind: type[BaseException],
        error: BaseException,
        whole: TracebackType,
        tb_offset: int | None = None,
    ) -> None:
        if isinstance(error, NonFiniteError) and hasattr(error, "step"):
            display(draw(error))
        if isinstance(error, ImportError) and (remedy := _remedy(error)):
            error.msg = f"{error}\n{remedy}"  # IPython 7 shows no notes
        entries = list(_entries(whole.tb_next))  # the first is IPython's, which runs the cell
        shown = _shortened(entries, error) if self.short else entries
        in_a_cell = any(_module(entry) == "__main__" for entry in shown)
        shell.showtraceback(
            (kind, error, _linked(shown) or whole),
            tb_offset=0,
            exception_only=bool(entries and not shown),
            running_compiled_code=in_a_cell,
        )
        sys.last_traceback = whole  # for %tb and %debug

    def switch(self, line: str) -> None:
        """%nbflow_traceback full|short: whether tracebacks include nbflow's own frames."""
        if line.strip() not in ("full", "short"):
            raise UsageError("Write %nbflow_traceback full, or %nbflow_traceback short.")
        self.short = line.strip() == "short"


def install(shell: InteractiveShell) -> None:
    """Shorten tracebacks, and add the magic that switches this off."""
    handler = _Handler()
    shell.set_custom_exc((Exception, KeyboardInterrupt), handler)
    shell.register_magic_function(handler.switch, "line", "nbflow_traceback")


def _remedy(error: ImportError) -> str:
    """The advice for another library's name, which Python drops when it is an import that fails."""
    found = _FAILED_IMPORT.match(str(error))
    if not found or (error.name or "").partition(".")[0] != "nbflow":
        return ""
    path = found[1] if isinstance(error, ModuleNotFoundError) else f"{error.name}.{found[1]}"
    owner, _, name = path.rpartition(".")
    try:
        getattr(sys.modules.get(owner), name)
    except AttributeError as refusal:
        return refusal.remedy if isinstance(refusal, SpellingError) else ""
    return ""


def _shortened(entries: list[TracebackType], error: BaseException) -> list[TracebackType]:
    """The frames to show: the user's, and for an unexpected error those where it happened."""
    modules = list(map(_module, entries))
    ours = [module.partition(".")[0] == "nbflow" for module in modules]
    if not any(ours):
        return entries
    start = modules.index(_OF_THE_MAGIC) if _OF_THE_MAGIC in modules else 0
    users = [at for at in range(start, len(entries)) if modules[at] == "__main__"]
    stop = next((at for at in range(max(users, default=start), len(ours)) if ours[at]), len(ours))
    before = [entries[at] for at in range(start, stop) if not ours[at]]
    if isinstance(error, NbflowError | KeyboardInterrupt):
        return before if start else before or entries[:1]  # the magic's flags have no frame
    return before + entries[stop:]


def _module(entry: TracebackType) -> str:
    return str(entry.tb_frame.f_globals.get("__name__"))


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _linked(entries: list[TracebackType]) -> TracebackType | None:
    head = None
    for entry in reversed(entries):
        head = TracebackType(head, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return head
