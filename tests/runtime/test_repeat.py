"""`Step.repeat`, in which several runs of a small step share a launch."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.compiler.tasks import Repeat
from tests.train.models import Model, assert_same_arrays


def test_repeats_give_the_bits_of_as_many_calls(backend):
    def trained(take):
        model = Model(nf.Session(backend), noisy=True)
        updates = model.trainer.optimizer.updates(model.loss)
        step = model.session.compile([], updates=updates, training=True)
        for count in (300, 5, 19):
            take(step, model.data, count)
        model.session.release()
        take(step, model.validation, 270)
        return model.state()

    called = trained(lambda step, feeds, count: [step(feeds) for _ in range(count)])
    assert_same_arrays(trained(lambda step, feeds, count: step.repeat(feeds, count)), called)


@pytest.mark.parametrize("good", [296, 299, 303])
def test_a_fault_keeps_the_runs_before_it_and_none_after(session, good):
    position, total = nf.variable(0, "int64"), nf.variable(0.0)
    read = nf.take(nf.constant(np.arange(good, dtype="float32")), position)
    step = session.compile([], updates={position: position + 1, total: total + read})
    with pytest.raises(nf.NbflowError, match=str(good)):
        step.repeat(None, 400)
        session.synchronize()
    assert session.run([position, total]) == [good, sum(range(good))]


@pytest.mark.parametrize(
    ("size", "times", "shares"), [(4, 300, 2), (4, 320, 1), (4, 50, 0), (2**21, 300, 0)]
)
def test_only_a_small_step_that_runs_often_is_loaded_again(monkeypatch, size, times, shares):
    session, w, loaded = nf.Session("cpu"), nf.variable(np.zeros(size, "float32")), []
    backend = session.devices[0].backend
    load = backend.load
    monkeypatch.setattr(backend, "load", lambda *args: loaded.append(args[0][0]) or load(*args))
    session.compile([], updates={w: w + 1}).repeat(None, times)
    assert sum(isinstance(task, Repeat) for task in loaded) == shares
    assert (session.run(w) == times).all()
