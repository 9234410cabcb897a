"""A package imports only from the rows above its own, and `import nbflow` stays light."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import nbflow

ROWS = [
    {"support"},
    {"ir"},
    {"ops"},
    {"transforms"},
    {"compiler"},
    {"backends"},
    {"runtime"},
    {"nn", "optim", "datasets"},
    {"formats", "testing"},
    {"train"},
    {"viz"},
    {"sweeps"},
    {"notebook"},
    {"tools"},
]
ROW_OF = {package: number for number, row in enumerate(ROWS) for package in row}
ONLY_FROM = {"IPython": "notebook", "ipywidgets": "notebook", "matplotlib": "viz"}
ROOT = Path(nbflow.__file__).parent


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def offences(package, source):
    for name in imported(source):
        top, second, *_ = [*name.split("."), ""]
        if not top:
            yield name
        elif top == "nbflow" and second not in (package, "__version__"):
            if ROW_OF.get(second, len(ROWS) - 1) >= ROW_OF[package] and package != "tools":
                yield name
        elif top in ONLY_FROM and ROW_OF[package] < ROW_OF[ONLY_FROM[top]]:
            yield name


@pytest.mark.parametrize("package", sorted(p.parent.name for p in ROOT.glob("*/__init__.py")))
def test_a_package_imports_only_from_above(package):
    files = (ROOT / package).rglob("*.py")
    assert [(f.name, name) for f in files for name in offences(package, f.read_text("utf-8"))] == []


def test_an_import_inside_a_function_is_noticed():
    source = "def f():\n    from nbflow import runtime\n    import IPython"
    assert list(offences("ops", source)) == ["nbflow.runtime", "IPython"]


def test_importing_loads_only_numpy():
    code = (
        "import sys, numpy; before = set(sys.modules); import nbflow\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT.parent)
    assert set(loaded.split()) - sys.stdlib_module_names <= {"nbflow", "numpy"}
