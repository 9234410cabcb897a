"""`pytest --nbflow`: strict nbval, set up for our outputs. Without the flag it does nothing."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

# Layout and fonts differ between machines. Each picture has a `text/plain`, which is compared.
_NOT_COMPARED = ("text/html", "image/svg+xml")
_TIMES = {
    r"(?m)^(CPU times|Wall time): .*$": r"\1: TIME",
    r"(?m)^.* per loop \(mean ± std\. dev\. of .*$": "TIME per loop",
    r"(?<![\w.])\d+(\.\d+)? ?(ns|[uµμ]s|ms|s)\b(?!')": "TIME",
}
_CELL_NUMBERS = {r"\bCell In\[\d+\]": "Cell In[N]"}  # nbval does not count the cells that it runs


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("nbflow").addoption(
        "--nbflow",
        action="store_true",
        help="run notebooks in this environment, and compare their text with the saved outputs",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    options = config.option
    if not options.nbflow:
        return
    if not hasattr(options, "nbval"):
        raise pytest.UsageError("--nbflow needs nbval. Run pip install nbval.")
    if options.nbval_lax:
        raise pytest.UsageError("--nbflow compares every output, so leave out --nbval-lax.")
    options.nbval = True
    options.nbval_current_env = not options.nbval_kernel_name
    if getattr(options, "dist", "no") != "no":  # under xdist, a notebook's cells share a kernel
        options.dist = "loadfile"


def pytest_collectstart(collector: Any) -> None:
    if collector.config.option.nbflow and hasattr(collector, "skip_compare"):
        collector.skip_compare += _NOT_COMPARED
        collector.sanitize_patterns.update(_TIMES | _CELL_NUMBERS)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: Any) -> Generator[None, None, None]:
    """nbval passes a cell that has no saved output to compare with. Here that fails."""
    yield
    is_cell = item.config.option.nbflow and hasattr(item, "raise_cell_error")
    if is_cell and item.cell.source.strip() and item.cell.execution_count is None:
        item.raise_cell_error("This cell was saved without being run. Run it, and save again.")
