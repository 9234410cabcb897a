"""A site's caps over a user's processes, and the release of idle sessions."""

import gc
import os
import shutil
import threading
import time
import weakref

import numpy as np
import pytest

import nbflow as nf
from nbflow.runtime.config.site import read_site, site_files
from nbflow.runtime.memory.devices import Block
from nbflow.runtime.memory.ledger import everybody
from tests.shared_machine import site

MIB = 1 << 20
CAP = "backend = 'reference'\ncpu_memory_mb = 64"


def megabytes(n):
    return np.ones(n << 18, np.float32)


def ledger():
    return {entry.pid: entry.cpu for entry in everybody(read_site(site_files()))}


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def held(session):
    return sum(device.charged_bytes for device in session.setup.devices.values())


def test_a_cap_counts_a_users_other_process_until_it_lets_go_or_is_killed(tmp_path, monkeypatch):
    with site(tmp_path, monkeypatch, CAP) as start, nf.Session() as session:
        first = start(JPY_SESSION_NAME="course/week 3.ipynb")
        assert first.run("s = nf.Session(); data = s.put(megabytes(40))") is None
        assert session.devices[0].room == 24 * MIB
        with pytest.raises(nf.OutOfMemoryError, match=r"\(week 3\.ipynb\) holds 40 MiB"):
            session.put(megabytes(40))
        with pytest.raises(nf.OutOfMemoryError, match="has just been taken"):
            Block(session.devices[0], 25 * MIB, cached=True)  # as if room had been made before
        assert held(session) == 0

        monkeypatch.setenv("JUPYTERHUB_USER", "../grace")
        with nf.Session() as another_users:
            assert another_users.put(megabytes(60)).nbytes == 60 * MIB

        first.run("s.release()")
        assert session.devices[0].room == 64 * MIB
        first.run("more = s.put(megabytes(50))")
        assert session.devices[0].room == 14 * MIB
        first.kill()
        eventually(lambda: session.devices[0].room == 64 * MIB)
        assert session.put(megabytes(64)).nbytes == 64 * MIB
        assert len(list((tmp_path / "nbflow-ledger-ada").glob("*.entry"))) == 1


@pytest.mark.slow
def test_processes_that_ask_at_once_get_exactly_the_cap(tmp_path, monkeypatch):
    grab = "data = []\nwhile True: data.append(s.put(megabytes(1)))"
    with site(tmp_path, monkeypatch, CAP) as start:
        processes = [start() for _ in range(4)]
        for code in ("s = nf.Session()", grab):
            for process in processes:
                process.send(code)
            replies = [process.reply() for process in processes]
        assert all("cpu_memory_mb = 64" in reply for reply in replies)
        assert sum(ledger().values()) == 64 * MIB


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_neither_clears_nor_prolongs_its_parents_entry(tmp_path, monkeypatch):
    fork = """
import gc, os, time
s = nf.Session(); data = s.put(megabytes(8))
ready, tell = os.pipe()
if not (child := os.fork()):
    s.close(); gc.collect(); own = nf.default_session().put(megabytes(3))
    os.write(tell, b"."); time.sleep(60); os._exit(0)
os.read(ready, 1); answer = os.getpid(), child
"""
    with site(tmp_path, monkeypatch, CAP) as start:
        process = start()
        parent, child = process.run(fork)
        try:
            assert ledger() == {parent: 8 * MIB, child: 3 * MIB}
            process.kill()
            assert ledger() == {child: 3 * MIB}
        finally:
            os.kill(child, 9)


@pytest.mark.skipif(os.name == "nt", reason="open files cannot be removed")
def test_an_entry_comes_back_after_a_cleaner_has_removed_it(tmp_path, monkeypatch):
    with site(tmp_path, monkeypatch, CAP), nf.Session() as session:
        data = [session.put(megabytes(2))]
        shutil.rmtree(tmp_path / "nbflow-ledger-ada")
        data.append(session.put(megabytes(3)))
        assert ledger() == {os.getpid(): 5 * MIB}


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("ledger = 'here'", nf.FormatError, "full path"),
        ("ledger = 3", nf.FormatError, "full path"),
        ("idle_seconds = 0", nf.FormatError, "positive"),
        ("ledger = '{}/missing'", nf.DeviceError, "missing.* cannot be written"),
    ],
)
def test_a_bad_setting_is_explained(tmp_path, monkeypatch, text, error, words):
    (tmp_path / "site.toml").write_text(text.format(tmp_path), "utf-8")
    monkeypatch.setenv("NBFLOW_SITE", str(tmp_path / "site.toml"))
    with pytest.raises(error, match=words):
        nf.Session("reference")


def test_a_users_file_cannot_move_the_ledger_or_lengthen_the_idle_time(tmp_path):
    files = [tmp_path / "system", tmp_path / "user"]
    for file, seconds in zip(files, (60, 600), strict=True):
        file.write_text(f"ledger = '{file}'\nidle_seconds = {seconds}", "utf-8")
    found = read_site(files)
    assert (found.ledger, found.idle_seconds.value) == (files[0], 60)


def test_an_idle_session_gives_its_memory_back_and_keeps_its_values(tmp_path, monkeypatch, backend):
    with site(tmp_path, monkeypatch, "idle_seconds = 0.05"), nf.Session(backend) as session:
        x, w = nf.placeholder((1 << 18,)), nf.variable(megabytes(1))
        step, data = session.compile(nf.max(w), updates={w: w + x}), session.put(megabytes(1))
        for expected in (1, 2, 3):
            assert step({x: data}) == expected
            eventually(lambda: held(session) == 0)
        assert ledger() == {os.getpid(): 0}


def test_a_session_that_steps_is_not_idle(tmp_path, monkeypatch):
    from nbflow.runtime.memory.idle import _LOOKS, _Watch

    with site(tmp_path, monkeypatch, "idle_seconds = 1e6"), nf.Session("reference") as session:
        w = nf.variable(megabytes(1))
        step, watch = session.compile([], updates={w: w + 1}), _Watch(session._context)
        for _ in range(3):
            step()
            for _ in range(_LOOKS):
                watch._look()
                assert held(session) >= MIB
        watch._look()
        assert held(session) == 0


def test_the_watch_ends_with_its_session_and_needs_a_site(tmp_path, monkeypatch):
    before = set(threading.enumerate())
    with nf.Session("reference"):
        assert set(threading.enumerate()) <= before
    with site(tmp_path, monkeypatch, "idle_seconds = 0.05"):
        context = weakref.ref(nf.Session("reference")._context)
        eventually(lambda: (gc.collect(), context())[1] is None)
        eventually(lambda: set(threading.enumerate()) <= before)
