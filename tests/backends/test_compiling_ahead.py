"""A plan's kernels are compiled on several threads."""

import threading

import numpy as np
import pytest

import nbflow as nf
from nbflow.backends.cpu import functions
from nbflow.backends.cpu.processor import host_processor
from nbflow.backends.cpu.target import CpuTarget
from nbflow.compiler.tasks import Launch


@pytest.fixture
def launches(monkeypatch, tmp_path):
    """Those of a step of eight kernels, none of which is cached."""
    found, refine = [], CpuTarget.refine
    monkeypatch.setattr(CpuTarget, "refine", lambda *a: found.append(a[1]) or refine(*a))
    inputs = [nf.placeholder((n,)) for n in range(100, 108)]
    with nf.Session("cpu") as session:
        session.run([nf.exp(x) for x in inputs], {x: np.ones(x.shape) for x in inputs})
    monkeypatch.setattr(functions, "_kept", {})
    monkeypatch.setenv("NBFLOW_CACHE", str(tmp_path))
    return [task for task in found if isinstance(task, Launch)]


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "nbflow-compile"]


def test_helpers_make_the_code_that_the_caller_would(launches, monkeypatch, tmp_path):
    with functions.compiling_ahead(launches, host_processor(), 3):
        for thread in helpers():
            thread.join()
    ahead = set(functions._kept.values())
    functions._kept.clear()
    monkeypatch.setenv("NBFLOW_CACHE", str(tmp_path / "other"))
    assert ahead == {functions.compiled(task, host_processor()) for task in launches}
    assert len(ahead) == 8


def test_an_error_reaches_the_caller_and_leaves_no_thread(launches, monkeypatch):
    monkeypatch.setattr(functions, "object_code", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), functions.compiling_ahead(launches, host_processor(), 3):
        functions.compiled(launches[-1], host_processor())
    assert not helpers()
