"""Cell outputs for nbflow's objects: a variable's value, and a profile's timeline."""

from __future__ import annotations

from typing import Any

import numpy as np
from IPython.core.interactiveshell import InteractiveShell

from nbflow.ir.errors import GraphError
from nbflow.ops.core.tensor import Variable
from nbflow.runtime.profile import Profile
from nbflow.runtime.session import default_session
from nbflow.viz.timeline import profile_html


def install(shell: InteractiveShell) -> None:
    """Take over the plain text of variables and the HTML of profiles, and nothing else."""
    assert shell.display_formatter
    shell.display_formatter.formatters["text/plain"].for_type(Variable, _show_variable)
    shell.display_formatter.formatters["text/html"].for_type(Profile, profile_html)


def _show_variable(variable: Variable, printer: Any, cycle: bool) -> None:
    """Inside a list or a dict, where there may be hundreds, it stays short."""
    printer.text(repr(variable))
    if len(printer.stack) > 1:
        return
    try:
        (value,) = default_session().read([variable])
    except GraphError:
        printer.text(" (its value is in another session)")
        return
    text = np.array2string(value, precision=4, threshold=60, suppress_small=True)
    printer.text(f"\n{text}" if value.ndim else f" = {text}")
