"""A sweep from a cell of a real kernel, on the cluster that it starts itself."""

import time

import pytest

pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")

TRIAL = """
%load_ext nbflow
import multiprocessing, nbflow as nf

def trial(steps):
    w = nf.variable(1.0)
    trainer = nf.Trainer(w * w, nf.optim.SGD(1e-6))
    trainer.fit(steps=steps)
    return trainer
"""


def test_one_display_updates_and_an_interrupt_returns_what_is_finished(kernel):
    kernel.run(TRIAL)
    cell = kernel.start("result = nf.sweep(trial, {'steps': [5, 10**12, 10**12]}, workers=2)")
    kernel.wait(lambda: cell.done or "1 finished, 2 running" in str(cell.displays))
    kernel.interrupt()
    kernel.wait(lambda: cell.done)
    assert (cell.error, cell.stderr) == (None, "")
    assert cell.stdout == "The sweep was interrupted: 1 finished, 2 cancelled.\n"
    assert [shown["text/plain"] for shown in cell.displays] == ["<Live sweep of 3 trials>"]
    assert kernel.evaluate("result.best('loss').params") == {"steps": 5}
    assert kernel.evaluate("multiprocessing.active_children()") == []


@pytest.mark.slow
def test_an_interrupt_while_the_workers_start_prints_no_traceback(kernel, capfd):
    kernel.run(TRIAL + "nf.sweep")
    children = psutil.Process(kernel.evaluate("__import__('os').getpid()")).children
    cell = kernel.start("result = nf.sweep(trial, {'steps': [10**12, 10**12]}, workers=2)")
    while len(children()) < 2:  # the tracker of resources, and a worker that is still importing
        time.sleep(0.01)
    time.sleep(0.2)
    kernel.interrupt()
    kernel.wait(lambda: cell.done)
    assert kernel.evaluate("multiprocessing.active_children()") == []
    assert (cell.error, cell.stderr) == (None, "")
    assert cell.stdout == "The sweep was interrupted: 2 cancelled.\n"
    assert "Traceback" not in capfd.readouterr().err
