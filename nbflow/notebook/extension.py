"""`%load_ext nbflow`: installing the magic, formatters, tracebacks and live displays."""

from __future__ import annotations

from collections.abc import Callable

from IPython.core.interactiveshell import InteractiveShell

from nbflow.notebook import formatters, live, tracebacks
from nbflow.notebook.magic import magics

_INSTALLERS: tuple[Callable[[InteractiveShell], None], ...] = (
    live.install,
    magics.install,
    formatters.install,
    tracebacks.install,
)


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Add nbflow's magics, formatters, short tracebacks and live displays to `shell`."""
    for install in _INSTALLERS:
        install(shell)
