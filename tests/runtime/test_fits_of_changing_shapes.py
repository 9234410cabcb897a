"""A fit compiles once for its full and short batches, and resumes exactly at changing lengths."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nbflow as nf
from tests.train.models import Model

LENGTHS = 37, 37, 90, 37, 12, 90, 55, 37, 90, 90, 21, 37


def classifier(backend):
    nf.seed(0)
    x, y = nf.placeholder((None, None, 6)), nf.placeholder((None,), "int64")
    net = nf.nn.Sequential(nf.nn.Dense(6, 16), nf.tanh, nf.nn.Dropout(keep_prob=0.8))
    loss = nf.softmax_cross_entropy(nf.nn.Dense(16, 3)(nf.mean(net(x), 1)), y)
    random, rows = np.random.default_rng(0), [*[8] * (len(LENGTHS) - 1), 5]
    batches = [
        {x: random.normal(size=(n, length, 6)), y: random.integers(3, size=n)}
        for n, length in zip(rows, LENGTHS, strict=True)
    ]
    return nf.Trainer(loss, nf.optim.Adam(0.01), session=nf.Session(backend), quiet=True), batches


def weights(trainer):
    return np.concatenate([w.ravel() for w in trainer.session.read(trainer.variables().values())])


def go_on(backend, folder):
    trainer, batches = classifier(backend)
    nf.load(Path(folder) / "run.safetensors", trainer)
    trainer.resume(batches)
    np.save(Path(folder) / "weights.npy", weights(trainer))


class SaveAfterTwoSteps:
    """The next batch has an unusual length, which a new process must not take for the usual."""

    def __init__(self, folder):
        self.path = folder / "run.safetensors"

    def on_step(self, trainer):
        if trainer.step == 2:
            nf.save(self.path, trainer)


on_cpu_and_gpu = pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
)


@on_cpu_and_gpu
@pytest.mark.slow
def test_a_fit_over_changing_lengths_resumes_bit_for_bit_in_a_new_process(backend, tmp_path):
    trainer, batches = classifier(backend)
    trainer.fit(batches, epochs=3, callbacks=[SaveAfterTwoSteps(tmp_path)])
    code = f"from {__name__} import go_on; go_on({backend!r}, {str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "weights.npy"), weights(trainer))


@on_cpu_and_gpu
def test_a_short_last_batch_costs_no_compilation(session, compiled):
    model = Model(session, noisy=True, quiet=True)
    model.trainer.fit(model.data, steps=1, batch_size=16)
    before = len(compiled)
    model.trainer.fit(model.data, steps=9, batch_size=16)
    assert 2 in model.trainer.history.batch_sizes and len(compiled) == before > 0


@on_cpu_and_gpu
def test_what_fills_a_short_batch_adds_nothing_to_a_sum_over_rows(session):
    x, w = nf.placeholder(("batch", 2)), nf.variable([1.0, 1.0])
    trainer = nf.Trainer(nf.sum(x, 0) @ w, nf.optim.SGD(1.0), session=session, quiet=True)
    data = np.arange(1, 43, dtype="float32").reshape(21, 2)
    trainer.fit({x: data}, epochs=2, batch_size=8)
    np.testing.assert_array_equal(session.run(w), 1 - 2 * data.sum(0))


@on_cpu_and_gpu
@pytest.mark.parametrize("rows", [lambda n: 1, lambda n: n % 4 + 1, lambda n: 8 + n])
@pytest.mark.parametrize("method", ["predict", "evaluate"])
def test_inference_pads_the_sizes_that_change_between_calls(session, compiled, method, rows):
    x = nf.placeholder(("batch", "time"))
    y = nf.mean(x * nf.variable(2.0), 1)
    trainer = nf.Trainer(nf.mean(y), nf.optim.SGD(), session=session, quiet=True)
    for n in range(1, 25):
        data = np.random.default_rng(n).random((rows(n), n), "float32")
        if method == "predict":
            found, wanted = trainer.predict(y, {x: data}, batch_size=8), 2 * data.mean(1)
        else:
            found, wanted = trainer.evaluate({x: data}, batch_size=8)["loss"], 2 * data.mean()
        np.testing.assert_allclose(found, wanted, rtol=1e-5)
    assert len(compiled) <= 4


@on_cpu_and_gpu
def test_a_shape_that_predict_keeps_getting_has_an_exact_plan(session, compiled):
    x = nf.placeholder(("batch", "time"))
    y = nf.sum(x * nf.variable(2.0), 1)
    trainer = nf.Trainer(nf.mean(y), nf.optim.SGD(), session=session, quiet=True)
    for n in [10] + [130] * 12:
        assert trainer.predict(y, {x: np.ones((4, n))}).tolist() == [2 * n] * 4
    assert len(compiled) == 3 and compiled[-1] == (4, 130)


@on_cpu_and_gpu
def test_predict_on_one_large_batch_compiles_once(session, compiled, monkeypatch):
    monkeypatch.setattr("nbflow.runtime.step.IN_PLACE_BYTES", 100)
    x = nf.placeholder(("batch", 50))
    y = nf.sum(x * nf.variable(2.0), 1)
    trainer = nf.Trainer(nf.mean(y), nf.optim.SGD(), session=session, quiet=True)
    for n in range(3):
        assert trainer.predict(y, {x: np.full((4, 50), n)}).tolist() == [100 * n] * 4
    assert len(compiled) == 1


@on_cpu_and_gpu
def test_predict_takes_turns_between_data_sets_with_other_last_batches(session, compiled):
    x = nf.placeholder(("batch", 2))
    y = nf.sum(x * nf.variable(2.0), 1)
    trainer = nf.Trainer(nf.mean(y), nf.optim.SGD(), session=session, quiet=True)
    for rows in 21, 21, 19, 21, 19, 19:
        data = np.arange(2.0 * rows).reshape(rows, 2)
        assert trainer.predict(y, {x: data}, batch_size=8).tolist() == (2 * data.sum(1)).tolist()
    assert compiled == [(8, 2)]
