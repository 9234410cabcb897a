"""A package imports only from the rows above its own, and `import nbflow` stays light."""

import ast
import graphlib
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
    {"models"},
    {"train"},
    {"viz"},
    {"sweeps"},
    {"notebook"},
    {"tools"},
]
ROW_OF = {package: number for number, row in enumerate(ROWS) for package in row}
ONLY_FROM = {"IPython": "notebook", "ipywidgets": "notebook", "matplotlib": "viz"}
ROOT = Path(nbflow.__file__).parent
MOST_MODULES = 16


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


def imports_by_module():
    """For each module of nbflow, those that it imports anywhere in its text."""
    files = {
        ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): file
        for file in ROOT.rglob("*.py")
    }

    def module_of(name):
        return name if name in files or not name else module_of(name.rpartition(".")[0])

    found = {name: imported(file.read_text("utf-8")) for name, file in files.items()}
    return {name: set(map(module_of, names)) - {name, ""} for name, names in found.items()}


def test_no_modules_import_each_other_round_a_circle():
    imports = imports_by_module()
    late = {name for name in imports["nbflow.ops.core.tensor"] if name.startswith("nbflow.ops")}
    imports["nbflow.ops.core.tensor"] -= late  # its operators look their ops up when called
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


@pytest.mark.parametrize("init", sorted(ROOT.rglob("__init__.py")), ids=lambda p: p.parent.name)
def test_a_folder_is_small_and_says_what_it_holds(init):
    assert len(list(init.parent.glob("*.py"))) - 1 <= MOST_MODULES
    assert ast.get_docstring(ast.parse(init.read_text("utf-8")))
