"""However a fit is cut off, `resume` gives the bits of the unbroken run."""

import signal
import threading
import time

import numpy as np
import pytest

import nbflow as nf
from nbflow.train.control.signals import PatientInterrupt
from nbflow.train.data import sources
from tests.interrupting import press_ctrl_c
from tests.train.models import AtStep, Model, arrays, assert_same_run, interrupt, plain_run


@pytest.mark.parametrize(("step", "streamed"), [(3, False), (4, False), (12, False), (7, True)])
def test_an_interrupt_is_raised_again_and_resume_finishes(
    session, step, streamed, capsys, monkeypatch
):
    if streamed:
        monkeypatch.setattr(sources, "_MOST_TO_COPY", 0)
    run = plain_run.__wrapped__ if streamed else plain_run  # a streamed step may round differently
    whole = run(session.backend, noisy=True, epochs=3, validation="validation")
    broken = Model(session, noisy=True)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(epochs=3, validation=broken.validation, callbacks=[AtStep(step, interrupt)])
    assert f"Interrupted at step {step}. Nothing is lost" in capsys.readouterr().out
    assert (broken.trainer.status, broken.trainer.step) == ("interrupted", step)
    broken.trainer.resume()
    assert_same_run(broken, whole)


def interrupted_after(seconds, call):
    """Whether a real SIGINT that is sent after `seconds` cut `call` short."""
    timer, finished = threading.Timer(seconds, press_ctrl_c), False
    try:
        timer.start()
        call()
        finished = True
        timer.join()
        time.sleep(60)
        pytest.fail("The interrupt was swallowed.")
    except KeyboardInterrupt:
        timer.join()
    return not finished


class Epochs:
    def __init__(self):
        self.seen = []

    def on_epoch(self, trainer):
        self.seen.append(len(trainer.history["loss"]))


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("watched", [True, False], ids=["waiting at epochs", "running on"])
def test_randomly_timed_real_interrupts(backend, count, watched, tmp_path):
    model, start = Model(nf.Session(backend), noisy=True, quiet=True), tmp_path / "start"
    validation = model.validation if watched else None
    options = {"epochs": 4 if backend == "reference" else 40, "validation": validation}
    trainer = model.fit(epochs=1, validation=model.validation).trainer
    nf.save(start, trainer)
    began = time.perf_counter()
    model.fit(**options)
    took, state, history = time.perf_counter() - began, model.state(), trainer.history
    rng, hits = np.random.default_rng(0), 0
    while hits < count:
        nf.load(start, trainer)
        epochs = Epochs()
        cut = interrupted_after(
            rng.uniform(0, took), lambda e=epochs: model.fit(**options, callbacks=[e] * watched)
        )
        if not cut:
            took *= 0.9
        elif trainer.position.first_step:  # otherwise it came before the fit had begun
            hits += 1
            trainer.resume()
            assert trainer.history == history
            assert all(np.array_equal(a, state[k]) for k, a in model.state().items())
            assert sorted(set(epochs.seen)) == list(range(2, options["epochs"] + 2)) * watched


@pytest.mark.slow
def test_real_interrupts_while_the_step_is_built(backend):
    def build():
        return Model(nf.Session(backend), noisy=True, quiet=True)

    whole = build().fit(epochs=2)
    began = time.perf_counter()
    build().fit(epochs=2)
    for delay in np.linspace(0, time.perf_counter() - began, 25):
        model = build()
        interrupted_after(delay, lambda model=model: model.fit(epochs=2))
        if model.trainer.position is None:
            model.fit(epochs=2)
        model.trainer.resume()
        assert_same_run(model, whole)


def test_an_interrupt_ends_a_callback_that_hangs():
    def hang(trainer):
        press_ctrl_c()
        time.sleep(600)

    model = Model()
    with pytest.raises(KeyboardInterrupt):
        model.fit(epochs=2, callbacks=[AtStep(3, hang)])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    model.trainer.resume()
    assert_same_run(model, Model().fit(epochs=2))


def test_full_batches_and_iterables_resume_too():
    x, y = arrays()
    for options in ({"batch_size": None}, {"data": [(x[:20], y[:20]), (x[20:], y[20:])]}):
        model = Model(noisy=True).fit(**options, epochs=5, callbacks=[AtStep(3, nf.Trainer.stop)])
        assert (model.trainer.status, model.trainer.step) == ("stopped", 3)
        model.trainer.resume()
        assert_same_run(model, Model(noisy=True).fit(**options, epochs=5))


def test_resume_after_the_end_does_nothing_unless_the_total_is_raised():
    model = Model().fit(epochs=2)
    assert model.trainer.resume().epoch_ends == [4, 8]
    model.trainer.resume(epochs=3)
    assert_same_run(model, Model().fit(epochs=3))


def test_resume_refuses_what_would_not_give_the_unbroken_run():
    model = Model()
    with pytest.raises(nf.GraphError, match="no fit to resume"):
        model.trainer.resume()
    model.fit(epochs=2, callbacks=[AtStep(3, nf.Trainer.stop)])
    with pytest.raises(nf.FeedError, match="had 50 rows, but this data has 21 rows"):
        model.trainer.resume(model.validation)
    with pytest.raises(nf.GraphError, match="had batch_size=16, not 8"):
        model.trainer.resume(batch_size=8)
    with pytest.raises(nf.GraphError, match="epochs is a whole number"):
        model.trainer.resume(epochs="many")
    with pytest.raises(TypeError, match="unexpected keyword argument 'epoch'"):
        model.trainer.resume(epoch=3)
    model.trainer.resume(model.data, epochs=2, batch_size=16)
    assert_same_run(model, Model().fit(epochs=2))


def test_two_quick_interrupts_leave_no_third_behind():
    with pytest.raises(KeyboardInterrupt):
        PatientInterrupt().__enter__()  # as if the second had cut `__exit__` short
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    try:
        time.sleep(0.6)
    except KeyboardInterrupt:
        pytest.fail("A third interrupt came.")


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_batches_of_changing_lengths_resume_from_a_file(backend, accumulate, tmp_path):
    def build():
        x, w = nf.placeholder(("batch", "time")), nf.variable(0.5)
        loss = nf.mean(nf.sin(w * x) ** 2)
        rng, shapes = np.random.default_rng(0), [(4, 9), (4, 30), (3, 9), (4, 70), (4, 9), (2, 5)]
        options = {"accumulate": accumulate, "session": nf.Session(backend), "quiet": True}
        trainer = nf.Trainer(loss, nf.optim.Adam(0.1), **options)
        return trainer, [{x: rng.normal(size=shape)} for shape in shapes]

    (whole, data), (cut, cut_data), (loaded, loaded_data) = build(), build(), build()
    cut.fit(cut_data, epochs=2, callbacks=[AtStep(2, nf.Trainer.stop)])
    nf.save(tmp_path / "run", cut)
    nf.load(tmp_path / "run", loaded)
    assert loaded.resume(loaded_data) == whole.fit(data, epochs=2)
