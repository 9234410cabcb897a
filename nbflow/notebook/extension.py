"""`%load_ext nbflow`: installing the magic, formatters, tracebacks and live displays."""

from __future__ import annotations

from IPython.core.interactiveshell import InteractiveShell

from nbflow.notebook import formatters, live, tracebacks
from nbflow.notebook.magic import magics


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Add nbflow's magics, formatters, short tracebacks and live displays to `shell`."""
    for part in (live, magics, formatters, tracebacks):
        part.install(shell)
