import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nbflow.backends import code_cache


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NBFLOW_CACHE", str(tmp_path / "cache"))


def test_code_is_built_once_for_each_description():
    assert code_cache.cached("a", lambda: b"first") == b"first"
    assert code_cache.cached("a", lambda: b"second") == b"first"
    assert code_cache.cached("b", lambda: b"third") == b"third"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_built_again_and_repaired(damage):
    code_cache.cached("a", lambda: b"old")
    (entry,) = code_cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert code_cache.cached("a", lambda: b"new") == b"new"
    assert code_cache.cached("a", lambda: b"newer") == b"new"


def test_writers_side_by_side_leave_whole_entries():
    def fetch(number):
        return code_cache.cached(str(number // 8), lambda: bytes([number // 8]) * 100_000)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(fetch, range(160)))
    assert results == [bytes([number // 8]) * 100_000 for number in range(160)]
    assert len(list(code_cache.folder().iterdir())) == 20


def test_a_folder_that_cannot_be_made_only_costs_time(tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert code_cache.cached("a", lambda: b"code") == b"code"


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_write_that_fails_halfway_leaves_no_file(monkeypatch, failure):
    write_bytes = Path.write_bytes

    def half(path, content):
        write_bytes(path, content[:10])
        raise failure

    monkeypatch.setattr(Path, "write_bytes", half)
    with contextlib.suppress(KeyboardInterrupt):
        assert code_cache.cached("a", lambda: b"code") == b"code"
    assert list(code_cache.folder().iterdir()) == []


def test_an_entry_that_cannot_be_replaced_leaves_no_file():
    code_cache.cached("a", lambda: b"old")
    (entry,) = code_cache.folder().iterdir()
    entry.unlink()
    entry.mkdir()
    assert code_cache.cached("a", lambda: b"new") == b"new"
    assert list(code_cache.folder().iterdir()) == [entry]
