"""`nbflow doctor` finds what is broken, and does not call what is optional a problem."""

import os
import re
import subprocess
import sys

import pytest

from nbflow.tools.command import main

pytest.importorskip("pygraphviz", exc_type=ImportError)
pytest.importorskip("ipywidgets")


def test_a_sound_installation_passes_and_shows_its_caps(tmp_path, monkeypatch):
    (tmp_path / "site.toml").write_text("threads = 1")
    monkeypatch.setenv("NBFLOW_SITE", str(tmp_path / "site.toml"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = "import sys; from nbflow.tools.command import main; sys.exit(main())"
    report = subprocess.check_output([sys.executable, "-c", code, "doctor"], text=True)
    for part in ("reference back end", "cpu back end", "layout engine", "widgets", "%%nbflow"):
        assert re.search(f"^ok +{part}", report, re.MULTILINE)
    assert re.search("^absent +gpu back end", report, re.MULTILINE)
    assert f"threads = 1 in {tmp_path}" in report


def test_a_missing_extra_is_no_problem(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert main(["doctor"]) == 0
    assert re.search(r'absent +ONNX .*pip install "\.\[onnx\]"', capsys.readouterr().out)


def test_each_problem_comes_with_its_fix(tmp_path, monkeypatch, capsys):
    (tmp_path / "site.toml").write_text("threads = 'many'")
    (tmp_path / "pygraphviz.py").write_text("raise ImportError('libgvc is missing')")
    monkeypatch.setenv("NBFLOW_SITE", str(tmp_path / "site.toml"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert re.search(r"PROBLEM +site limits .*'many'.*\n +Fix: correct that file", report)
    assert re.search(r"PROBLEM +layout engine .*libgvc.*\n +Fix: .*pygraphviz", report)
    assert re.search(r"PROBLEM +widgets .*\n +Fix: .*ipywidgets", report)


def test_an_ipython_on_which_the_magic_fails_is_a_problem(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(
        "from IPython import InteractiveShell; del InteractiveShell.set_custom_exc"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert re.search(r"PROBLEM +%%nbflow .*set_custom_exc.*\n +Fix: .*ipython", report)
