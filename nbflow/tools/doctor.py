"""`nbflow doctor`: each part of an installation is tried, and each problem comes with its fix."""

from __future__ import annotations

import importlib
import importlib.metadata
import platform
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import nbflow as nf
from nbflow.backends.cuda.cards import UnusableCardError, find_cards
from nbflow.runtime.config.host import this_host
from nbflow.runtime.config.site import Cap, read_site, site_files
from nbflow.support.units import show_bytes
from nbflow.viz.graph import layout

_IN_CLONE = "in your clone of nbflow"
_REINSTALL = "correct any problem above, or run pip install --force-reinstall"

_CELLS = """
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
shell.run_line_magic("load_ext", "nbflow")
shell.run_cell("%%nbflow\\nimport nbflow as nf\\ny = nf.relu(nf.variable(1.0))").raise_error()
shell.run_cell("nf.explore(y).widget").raise_error()
"""


class _AbsentError(Exception):
    """An optional part is not there, which is no failure."""


class _Check(NamedTuple):
    part: str
    attempt: Callable[[], str]
    """Returns what it found, or raises."""
    fix: str


def examine() -> bool:
    """Print a line for each part. True if nothing is broken."""
    print(f"nbflow {nf.__version__}, Python {platform.python_version()}, {platform.platform()}")
    problems = 0
    for check in _CHECKS:
        try:
            verdict, text = "ok", check.attempt()
        except _AbsentError as absence:
            verdict, text = "absent", str(absence)
        except UnusableCardError as error:  # it has its own fix
            verdict, text = "PROBLEM", str(error)
            problems += 1
        except Exception as error:
            verdict, text = "PROBLEM", f"{type(error).__name__}: {error}\nFix: {check.fix}"
            problems += 1
        head = f"{verdict:<8}{check.part:<19}"
        print(head + textwrap.indent(text, " " * len(head)).lstrip(), flush=True)
    print(f"{problems or 'No'} problem{'s' * (problems != 1)} found.")
    return not problems


def _site() -> str:
    files, host = site_files(), this_host()
    site = read_site(files)
    lines = [f"{host.cores} cores, {show_bytes(host.memory_bytes)}, back end {site.backend!r}"]
    caps = [str(setting) for setting in site if isinstance(setting, Cap)]
    return "\n".join([*lines, *(caps or ["no caps are set"])])


def _try_backend(backend: str) -> str:
    """A product, an element-wise kernel and their gradient, against NumPy."""
    data = np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8)
    x = nf.placeholder(data.shape, data.dtype)
    with nf.Session(backend) as session:
        slope = session.run(nf.grad(nf.sum(nf.tanh(x @ data)), x), {x: data})
        devices = ", ".join(device.name for device in session.devices)
    if not np.allclose(slope, (1 - np.tanh(data @ data) ** 2) @ data.T, atol=1e-2):
        raise ArithmeticError("a gradient differs from NumPy's")
    return f"computes a gradient on {devices}"


def _gpu() -> str:
    try:
        cards = find_cards()
    except UnusableCardError:
        raise
    except nf.DeviceError as error:
        if shutil.which("nvidia-smi"):
            raise _AbsentError(f"An NVIDIA driver is installed, but unused. {error}") from None
        raise _AbsentError("no NVIDIA GPU; everything runs on the cpu back end") from None
    names = [card.problem or f"{card.name}, {show_bytes(card.memory_bytes)}" for card in cards]
    return "\n".join([_try_backend("gpu"), *names])


def _layout() -> str:
    versions = _versions("graphviz", "pygraphviz")
    layout.render_svg("digraph { a -> b }")
    return f"lays out a graph with {versions}"


def _magic() -> str:
    """In a child process, because a shell takes over the process that it is made in."""
    child = subprocess.run([sys.executable, "-P", "-c", _CELLS], capture_output=True)
    if child.returncode:
        raise RuntimeError(child.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return f"runs a cell in {_versions('IPython')}"


def _versions(*packages: str) -> str:
    for package in packages:
        importlib.import_module(package)
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)


def _extra(part: str, extra: str, *packages: str) -> _Check:
    fix = f'run pip install ".[{extra}]" {_IN_CLONE}.'

    def attempt() -> str:
        try:
            return _versions(*packages)
        except ModuleNotFoundError as error:
            if error.name not in packages:
                raise
            raise _AbsentError(f"{error.name} is not installed; to add it, {fix}") from None

    return _Check(part, attempt, fix)


_CHECKS = (
    _Check("site limits", _site, "correct that file, or ask the hub's administrator to."),
    _Check("reference back end", lambda: _try_backend("reference"), f"{_REINSTALL} numpy scipy."),
    _Check("cpu back end", lambda: _try_backend("cpu"), f"{_REINSTALL} llvmlite scipy."),
    _Check(
        "gpu back end",
        _gpu,
        f'run pip install ".[cuda13]" {_IN_CLONE}, or ".[cuda12]" if nvidia-smi shows CUDA 12.',
    ),
    _Check("layout engine", _layout, layout.REPAIR),
    _Check("plots", lambda: _versions("matplotlib"), "run pip install --upgrade matplotlib."),
    _Check(
        "widgets",
        lambda: _versions("ipywidgets", "jupyterlab_widgets"),
        "run pip install --upgrade ipywidgets, here and where JupyterLab is installed.",
    ),
    _Check("%%nbflow", _magic, "correct any problem above, or run pip install --upgrade ipython."),
    _extra("JupyterLab", "lab", "jupyterlab"),
    _extra("ONNX", "onnx", "onnx"),
    _extra("pretrained models", "models", "huggingface_hub", "tokenizers"),
    _extra("TensorBoard", "tensorboard", "tensorboard"),
    _extra("sweeps", "dask", "distributed", "pandas"),
)
