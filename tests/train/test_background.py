"""Fits in a thread of their own."""

import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import nbflow as nf
from nbflow.train.monitoring.events import Watcher, watching
from tests.train.models import AtStep, Model, assert_same_arrays, assert_same_run

ENDLESS = 10**9


def test_a_background_fit_gives_the_bits_of_a_blocking_one(session):
    gate = threading.Event()
    model = Model(session, noisy=True)
    model.fit(epochs=3, background=True, callbacks=[AtStep(2, lambda trainer: gate.wait())])
    assert model.trainer.status == "running"
    with pytest.raises(TimeoutError):
        model.trainer.wait(timeout=0.01)
    with pytest.raises(nf.GraphError, match=r"Call stop\(\) or wait\(\)"):
        model.fit()
    gate.set()
    assert model.trainer.wait() is model.trainer.history
    assert_same_run(model, Model(session, noisy=True).fit(epochs=3))


def test_pause_holds_the_weights_and_the_rate_acts_at_the_next_step(session):
    w = nf.variable(0.0, "float64")
    trainer = nf.Trainer(-w, nf.optim.SGD(1.0), session=session)
    trainer.fit(steps=ENDLESS, background=True)
    trainer.pause()
    held = trainer.step
    assert (trainer.status, session.run(w)) == ("paused", held)
    with pytest.raises(nf.GraphError, match="paused, so it would never end"):
        trainer.wait()
    trainer.set_learning_rate(3)
    assert trainer.learning_rate == 3
    trainer.resume()
    while trainer.step <= held:
        session.synchronize()
    trainer.stop()
    assert (trainer.status, session.run(w)) == ("stopped", held + 3 * (trainer.step - held))


def test_the_session_can_be_used_and_changed_while_a_fit_runs(backend):
    model = Model(nf.Session(backend), noisy=True).fit(epochs=ENDLESS, background=True)
    for step in (1, 9):
        while model.trainer.step < step and model.trainer.status == "running":
            time.sleep(0.001)
        assert np.isfinite(model.trainer.evaluate(model.validation)["loss"])
        model.session.release()
    model.trainer.stop()
    assert model.trainer.status == "stopped"
    alone = Model(nf.Session(backend), noisy=True).fit(steps=model.trainer.step)
    assert_same_arrays(model.state(), alone.state())


def test_the_error_of_a_background_fit_is_shown_and_raised_by_wait(session, capsys):
    w = nf.variable(2.5)
    trainer = nf.Trainer(w + 0 * nf.log(w), nf.optim.SGD(1.0), session=session)
    trainer.fit(steps=100, background=True)
    with pytest.raises(nf.NonFiniteError, match="In step 3"):
        trainer.wait()
    assert "NonFiniteError: In step 3" in capsys.readouterr().out


def test_a_blocking_fit_cannot_be_paused():
    with pytest.raises(nf.GraphError, match="background=True"):
        Model().fit(callbacks=[AtStep(1, nf.Trainer.pause)])


def test_python_exits_cleanly_during_a_background_fit():
    code = (
        "import nbflow as nf; w = nf.variable(1.0); trainer = nf.Trainer(w * w, nf.optim.SGD(1))\n"
        f"trainer.fit(steps={ENDLESS}, background=True)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "Stopped at step" in done.stdout


def climbing():
    w = nf.variable(0.0, "float64")
    sgd = nf.optim.SGD(2.0, schedule=lambda step: 0 * step + 0.5)
    return nf.Trainer(-w, sgd, session=nf.Session("reference"))


def test_a_paused_fit_takes_a_new_total():
    trainer = climbing()
    trainer.fit(epochs=ENDLESS, background=True)
    trainer.pause()
    trainer.resume(epochs=(total := trainer.step + 5))
    assert len(trainer.wait(60)["loss"]) == total


def test_the_history_can_be_read_while_it_grows():
    trainer = climbing()
    history = trainer.fit(epochs=ENDLESS, background=True)
    while len((now := history.copy()).epoch_ends) < 200:
        assert len(now["loss"]) == len(now.epoch_ends) <= len(now.steps["loss"])
    trainer.stop()


def test_the_display_is_told_the_rate_and_its_schedule():
    seen = []

    class Display(Watcher):
        def end(self, progress):
            seen.append((progress.learning_rate, progress.scheduled_rate))

    with watching(Display):
        climbing().fit(steps=2, callbacks=[AtStep(1, lambda trainer: trainer.set_learning_rate(3))])
    assert seen == [(3, 1.5)]


@pytest.mark.skipif(sys.platform != "linux", reason="It forks.")
def test_a_forked_child_is_told_that_the_fit_is_not_its_own():
    code = (
        "import os, nbflow as nf; w = nf.variable(1.0)\n"
        "trainer = nf.Trainer(w * w, nf.optim.SGD(), session=nf.Session('reference'), quiet=True)\n"
        f"trainer.fit(steps={ENDLESS}, background=True)\n"
        "os.wait() if os.fork() else trainer.wait()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert "a forked child cannot reach it" in done.stderr


@pytest.mark.slow
def test_stop_ends_a_step_that_would_take_many_minutes():
    begun, a, w = threading.Event(), nf.placeholder(("n",)), nf.variable(1.0)
    x = nf.watch(a, into=lambda value: begun.set())
    metrics = {"long": nf.sum(nf.sin(x[:, None] + x))}
    trainer = nf.Trainer(w * w, nf.optim.SGD(), metrics=metrics, session=nf.Session("cpu"))
    trainer.fit(feeds={a: np.ones(1_000_000)}, background=True)
    assert begun.wait(60)
    trainer.stop(wait=False)
    trainer.wait(60)
    assert (trainer.status, trainer.step) == ("stopped", 0)
