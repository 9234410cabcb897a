"""A session that other threads use, and one that a forked child inherits."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nbflow as nf
from nbflow.backends.cpu.backend import CpuBackend
from tests.runtime.machines import calling

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")


def in_a_child(function):
    """What `function` returns or raises in a forked process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def report():
        try:
            sender.send(function())
        except nf.NbflowError as error:
            sender.send(error)

    child = context.Process(target=report)
    child.start()
    try:
        assert receiver.poll(30), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@forks
def test_a_child_goes_on_after_submitted_steps_on_two_devices():
    w = nf.variable(1.0)
    with nf.device("cpu:1"):
        y = calling(lambda: None, 2 * w)
    with nf.Session("cpu", nf.DeviceConfig(cpu_count=2)) as session:
        step = session.compile(y, updates={w: w + 1})
        assert step.submit().result() == 2
        assert in_a_child(lambda: [step(), step.submit().result()]) == [4, 6]
        assert step() == 4


@forks
@pytest.mark.parametrize("submitted", [True, False])
def test_a_child_of_the_middle_of_a_step_is_refused_and_can_make_its_own_session(submitted):
    inside, go_on, w = threading.Event(), threading.Event(), nf.variable(1.0)
    y = calling(lambda: (inside.set(), go_on.wait(60)), w)
    with nf.Session("cpu") as session, ThreadPoolExecutor(1) as thread:
        step = session.compile(y)
        future = step.submit() if submitted else thread.submit(step)
        try:
            assert inside.wait(30)
            assert "middle of a step" in str(in_a_child(lambda: session.run(w)))
            assert in_a_child(lambda: nf.Session("cpu").run(w + 1)) == 2
            assert not submitted or "before a fork" in str(in_a_child(future.result))
        finally:
            go_on.set()
        assert future.result() == 1


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_an_unread_error_waits_for_its_own_thread(session, monkeypatch):
    monkeypatch.setattr(CpuBackend, "asynchronous", True)  # as a card is
    at, w, other = nf.placeholder((), "int64"), nf.variable(0.0), nf.variable(0.0)
    failing = session.compile([], updates={w: w + nf.constant(np.ones(3, "float32"))[at]})
    with ThreadPoolExecutor(1) as thread:
        thread.submit(failing, {at: 7}).result()
        session.run([], updates={other: other + 1})
        assert session.run([w, other]) == [0, 1]
        with pytest.raises(IndexError, match="7"):
            thread.submit(failing, {at: 0}).result()
        thread.submit(failing, {at: 0}).result()
        thread.submit(failing, {at: 8}).result()
    with pytest.raises(IndexError, match="8"):  # its thread has ended
        session.synchronize()
    assert session.run(w) == 1
