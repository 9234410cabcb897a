"""`nbflow top`, against a stand-in for the driver and, on a card, against nvidia-smi."""

import json
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pytest

import nbflow as nf
from nbflow.tools.command import main
from tests.shared_machine import site

nvml = pytest.importorskip("pynvml")

MIB = 1 << 20

TRAIN = """
import threading
session = nf.Session(BACKEND)
ballast = session.put(megabytes(32))
points = np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32)
x = nf.placeholder((64, 8))
loss = nf.mean((nf.variable(np.zeros(8, np.float32)) * x - 3 * x) ** 2)
step = session.compile(loss, updates=nf.optim.SGD(0.1).updates(loss))
losses, stop = [float(step({x: points})) for _ in range(3)], threading.Event()
def train():
    while not stop.wait(0.002):
        losses.append(float(step({x: points})))
thread = threading.Thread(target=train, daemon=True)
thread.start()
import os
answer = os.getpid(), session.devices[0].charged_bytes
"""

FINISH = """
import time
steps = len(losses)
while thread.is_alive() and len(losses) < max(steps + 5, 200):
    time.sleep(0.01)
answer = thread.is_alive(), losses[0], losses[-1]
stop.set(); thread.join()
"""


def top(capsys, *flags):
    assert main(["top", *flags]) == 0
    text = capsys.readouterr().out
    return json.loads(text) if flags else text


def declining(code):
    def query(*arguments):
        raise nvml.NVMLError(code)

    return query


def test_it_shows_the_drivers_figures_and_the_ledgers(tmp_path, monkeypatch, capsys):
    def memory(card, version=None):
        return SimpleNamespace(used=(900 if version else 1400) * MIB, total=8192 * MIB)

    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByIndex": lambda number: number,
        "nvmlDeviceGetName": lambda card: "A card",
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetUtilizationRates": declining(nvml.NVML_ERROR_NOT_SUPPORTED),
        "nvmlDeviceGetComputeRunningProcesses": lambda card: [
            SimpleNamespace(pid=2**31 - 2, usedGpuMemory=None),
            SimpleNamespace(pid=2**31 - 1, usedGpuMemory=700 * MIB),
        ],
    }
    for name, function in driver.items():
        monkeypatch.setattr(nvml, name, function)
    monkeypatch.setenv("JPY_SESSION_NAME", "a\x1bb.ipynb")
    with site(tmp_path, monkeypatch, "cpu_memory_mb = 64"), nf.Session("reference") as session:
        data = session.put(np.ones(5 << 18, np.float32))
        lines = [" ".join(line.split()) for line in top(capsys).splitlines()]
        assert [kernel["cpu"] for kernel in top(capsys, "--json")["kernels"]] == [data.nbytes]
    assert lines[0] == "Card 0, A card: 900 of 8192 MiB used, ?% busy"
    assert lines[2:4] == ["? 2147483647 700 ?", "? 2147483646 ? ?"]
    assert lines[-2] == "ada all 0 5 of 64"
    assert lines[-1].endswith(" 0 5 a?b.ipynb")


def test_it_says_why_it_has_nothing_to_show(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(nvml, "nvmlInit", declining(nvml.NVML_ERROR_DRIVER_NOT_LOADED))
    with site(tmp_path, monkeypatch, ""):
        text = top(capsys)
        assert "No card is seen: Driver Not Loaded" in text and "No kernel" in text
        (tmp_path / "site.toml").write_text("idle = 3")
        assert main(["top"]) == 1
        assert "'idle'" in capsys.readouterr().err


def nvidia_smi(query):
    """Rows of whole numbers. Those in which the driver withholds one are left out."""
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    rows = [line.split(", ") for line in subprocess.check_output(command, text=True).splitlines()]
    return [tuple(map(int, row)) for row in rows if all(map(str.isdigit, row))]


def differences_from_nvidia_smi(cards):
    """Both have their process ids from the driver, so they match in a container as well."""
    near = lambda nbytes, mib: abs(nbytes / MIB - mib) <= 2  # noqa: E731
    listed = [each for card in cards for each in card["processes"] if each["used"] is not None]
    memory = nvidia_smi("--query-gpu=memory.used,memory.total")
    return [
        (card, used, total)
        for card, (used, total) in zip(cards, memory, strict=True)
        if not (near(card["used"], used) and near(card["total"], total))
    ] + [
        (pid, used, listed)
        for pid, used in nvidia_smi("--query-compute-apps=pid,used_memory")
        if not any(each["pid"] == pid and near(each["used"], used) for each in listed)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "count"), [("cpu", 3), pytest.param("gpu", 12, marks=pytest.mark.gpu)]
)
def test_processes_train_at_once_under_one_cap(kind, count, tmp_path, monkeypatch, capsys):
    cap = count * 128
    with site(tmp_path, monkeypatch, f"threads = 1\n{kind}_memory_mb = {cap}") as start:
        processes = [start(OPENBLAS_NUM_THREADS="1") for _ in range(count)]
        for process in processes:
            process.send(f"BACKEND = {kind!r}\n{TRAIN}")
        charged = dict(process.reply() for process in processes)
        total = sum(charged.values())
        assert len(charged) == count and count * 32 * MIB < total <= cap * MIB

        seen = top(capsys, "--json")
        assert {kernel["pid"]: kernel[kind] for kernel in seen["kernels"]} == charged
        if kind == "gpu":
            assert seen["cards"], seen["driver_problem"]
            for _ in range(5):  # other programs on the card may allocate between two readings
                cards = top(capsys, "--json")["cards"]
                if not (differences := differences_from_nvidia_smi(cards)):
                    break
                time.sleep(0.5)
            assert differences == []
            assert sum(card["used"] for card in cards) >= total
        shown = top(capsys)

        mine = next(iter(charged.values()))
        too_much = cap - (total - mine) // MIB - 16  # but not for this process alone
        refusal = processes[0].run(f"session.put(megabytes({too_much}))")
        assert f"{kind}_memory_mb = {cap}" in refusal and refusal.count(" holds ") == count - 1

        for process in processes:
            process.send(FINISH)
        for training, first, last in (process.reply() for process in processes):
            assert training and last < first / 100

        for process in processes[1:]:
            process.kill()
        assert processes[0].run(f"session.put(megabytes({too_much}))") is None
        assert len(top(capsys, "--json")["kernels"]) == 1
    print(shown)
