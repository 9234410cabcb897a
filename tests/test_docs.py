"""The manual is true: its code runs, its links lead somewhere, and it names every export."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import nbflow as nf

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def script_of(page):
    """The blocks marked `python`. Those marked `py` are fragments."""
    text = PAGES[page].read_text("utf-8")
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)])
def test_the_code_on_a_page_runs(page, tmp_path):
    pytest.importorskip("pygraphviz", exc_type=ImportError)
    (tmp_path / "page.py").write_text(script_of(page), "utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_links_lead_to_files():
    links = [
        path.parent / target
        for path in PAGES.values()
        for target in re.findall(r"\]\(([\w./-]+\.\w+)[#)]", path.read_text("utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text("utf-8")
    assert [page for page in list(PAGES)[1:] if f"(docs/{page})" not in readme] == []


@pytest.mark.parametrize(
    "package", [nf, nf.nn, nf.optim, nf.datasets, nf.linalg, nf.models], ids=lambda p: p.__name__
)
def test_the_reference_names_every_export(package):
    text = "".join(PAGES[page].read_text("utf-8") for page in ("api.md", "ops.md"))
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    assert [name for name in package.__all__ if name not in named] == []
