"""Every public function's docstring has an example, and every example is true."""

import doctest
import inspect

import numpy as np
import pytest

import nbflow as nf


def public():
    """Each name that users call, with the methods of those that are classes."""
    found = {}
    packages = [getattr(nf, name) for name in dir(nf) if inspect.ismodule(getattr(nf, name))]
    for package in (nf, *packages):
        prefix = "nf" if package is nf else f"nf.{package.__name__.rpartition('.')[2]}"
        for name in dir(nf) if package is nf else package.__all__:
            if callable(thing := getattr(package, name)) and name != "load_ipython_extension":
                found[f"{prefix}.{name}"] = thing
    return found


PUBLIC = public()
METHODS = {
    f"{name}.{attribute}": member
    for name, cls in PUBLIC.items()
    if inspect.isclass(cls)
    for attribute, member in vars(cls).items()
    if inspect.isfunction(member) or isinstance(member, property)
}
DOCS = {name: inspect.cleandoc(thing.__doc__ or "") for name, thing in (PUBLIC | METHODS).items()}


def test_every_public_function_has_an_example():
    functions = [name for name, thing in PUBLIC.items() if not inspect.isclass(thing)]
    installed = [name for name in functions if "which is not installed" not in DOCS[name]]
    assert {"nf.vmap", "nf.linalg.solve", "nf.tanh"} <= set(installed)
    assert [name for name in installed if ">>>" not in DOCS[name]] == []


@pytest.mark.parametrize("name", [name for name, doc in DOCS.items() if ">>>" in doc])
def test_an_example_is_true(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"nf": nf, "np": np, "nn": nf.nn, "__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(DOCS[name], scope, name, name, 0)
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(example, out=report.append).failed, "".join(report)
