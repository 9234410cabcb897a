"""The names of trial files are a stored format. The JSON file has those that version 0.1 gave."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import nbflow as nf

pytest.importorskip("distributed")

from nbflow.sweeps.naming import trial_hash

RELEASED = json.loads(Path(__file__).with_name("released_hashes.json").read_text("utf-8"))


def hashed(text):
    value = eval(text, {"nf": nf, "np": np, "partial": partial})
    return trial_hash({"p": value}, (0, "float32"))


def test_every_public_name_of_the_release_has_the_hash_that_it_had():
    assert len(RELEASED) > 200
    assert [text for text, stored in RELEASED.items() if hashed(text) != stored] == []


def test_no_public_name_depends_on_its_module(monkeypatch):
    packages = {"nf": nf, **{f"nf.{n}": getattr(nf, n) for n in ("nn", "optim", "datasets")}}
    names = [f"{p}.{n}" for p, m in packages.items() for n in (dir(nf) if m is nf else m.__all__)]
    names = [name for name in names if hasattr(eval(name), "__qualname__")]
    texts = [*names, *(f"partial({name}, k=1)" for name in names)]
    before = list(map(hashed, texts))
    for name in names:
        monkeypatch.setattr(eval(name), "__module__", "nbflow.elsewhere")
    assert list(map(hashed, texts)) == before
    assert len(set(before)) == 2 * len({eval(name) for name in names})
