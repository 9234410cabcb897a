"""Cell outputs for nbflow's objects: a tensor's value, a profile's timeline, a plot."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from IPython.core.interactiveshell import InteractiveShell

from nbflow.ir import dims
from nbflow.ir.errors import GraphError, NbflowError
from nbflow.ir.messages import name_of
from nbflow.ir.traversal import ordered
from nbflow.ir.types import Array
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.profile import Profile
from nbflow.runtime.session import default_session
from nbflow.viz.graph.overlays.probing import Probe
from nbflow.viz.timeline import profile_html

_MOST_ELEMENTS = 10**8
"""A tensor that needs a larger value is not computed only to be looked at."""


def install(shell: InteractiveShell) -> None:
    """Take over how nbflow's tensors, profiles and plots are shown, and nothing else."""
    assert shell.display_formatter
    formatters = shell.display_formatter.formatters
    formatters["text/plain"].for_type(Tensor, _show_tensor)
    formatters["text/html"].for_type(Profile, profile_html)
    # Once pyplot has drawn, its rule for all figures would put a far larger image in the notebook.
    formatters["image/png"].for_type_by_name(
        "nbflow.viz.plots.figures", "CellFigure", lambda figure: figure._repr_png_()
    )


def _show_tensor(tensor: Tensor, printer: Any, cycle: bool) -> None:
    """Print a tensor with its value. Inside a list or a dict, which may have hundreds, without."""
    printer.text(repr(tensor))
    if len(printer.stack) == 1:
        printer.text(_variable_text(tensor) if isinstance(tensor, Variable) else _computed(tensor))


def _variable_text(variable: Variable) -> str:
    try:
        return _numbers(default_session().read([variable])[0])
    except GraphError:
        return " (its value is in another session)"


def _computed(tensor: Tensor) -> str:
    """The value for the examples of the tensor's inputs, or why there is none."""
    try:
        probe = Probe([tensor], None, None)
        if not probe.knows(tensor):
            unfed = ", ".join(map(name_of, probe.unfed[:5]))
            return f" (no value, since {unfed} has no example)" * bool(probe.feeds and unfed)
        sizes = probe.fed_sizes()
        for value in (y for node in ordered([tensor]) if node.inputs for y in node.outputs):
            if math.prod(int(dims.substitute(dim, sizes)) for dim in value.shape) > _MOST_ELEMENTS:
                return " (too large to compute for a look; nf.run gives it)"
        return _numbers(probe.arrays([tensor])[tensor])
    except NbflowError as error:
        return f"\nIts value cannot be shown. {type(error).__name__}: {error}"


def _numbers(value: Array) -> str:
    """Four decimals, or as many more as the largest element needs for four digits."""
    largest = float(np.abs(value[np.isfinite(value)].astype(float)).max(initial=0))
    zeros = -math.floor(math.log10(largest)) - 1 if 1e-4 <= largest < 0.1 else 0
    text = np.array2string(value, precision=4 + zeros, threshold=60, suppress_small=False)
    return f"\n{text}" if value.ndim else f" = {text}"
