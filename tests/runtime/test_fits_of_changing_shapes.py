"""A fit compiles once for its full and short batches, and resumes exactly at changing lengths."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nbflow as nf
from tests.train.models import Model
from tests.train.test_parallel import split_session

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
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("last", [1, 11])
def test_nor_does_it_on_several_devices(backend, compiled, last, listed):
    def plans(rows):
        (session, devices), before = split_session(backend), len(compiled)
        x, w = nf.placeholder(("batch", 2)), nf.variable([1.0, 1.0])
        loss, data = nf.sum(x @ w), np.arange(2 * rows, dtype="float32").reshape(-1, 2)
        trainer = nf.Trainer(loss, nf.optim.SGD(1.0), session=session, devices=devices, quiet=True)
        if listed:
            trainer.fit([{x: part} for part in np.split(data, [16, 32])])
        else:
            trainer.fit({x: data}, batch_size=16)
        count = len(compiled) - before
        np.testing.assert_array_equal(session.run(w), 1 - data.sum(0))
        return count

    assert plans(32 + last) == plans(48)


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


def regression(session):
    x, w = nf.placeholder(("batch", 2)), nf.variable([1.0, 1.0])
    trainer = nf.Trainer(nf.sum(x, 0) @ w, nf.optim.SGD(1.0), session=session, quiet=True)
    return trainer, x, w


def table(rows):
    return np.random.default_rng(rows).integers(1, 9, (rows, 2)).astype("float32")


@on_cpu_and_gpu
@pytest.mark.parametrize("counts", [range(40, 160, 3), [100, 90, 33, 96] * 10])
@pytest.mark.parametrize("way", ["batches", "full batch", "list"])
def test_fits_on_more_or_fewer_rows_share_their_plans(session, compiled, counts, way):
    trainer, x, w = regression(session)
    for rows in counts:
        data = {x: table(rows)}
        size = None if way == "full batch" else 32
        trainer.fit([data] if way == "list" else data, batch_size=size)
    assert len(compiled) <= (10 if way == "batches" else 4)
    np.testing.assert_array_equal(session.run(w), 1 - sum(table(n).sum(0) for n in counts))


@on_cpu_and_gpu
def test_validation_reads_only_its_own_rows_of_a_larger_copy(session):
    trainer, x, _ = regression(session)
    for rows in 20, 30, 9:
        trainer.fit({x: table(12)}, batch_size=8, validation={x: table(rows)})
        wanted = trainer.evaluate({x: table(rows)})["loss"]
        assert trainer.history["val_loss"][-1] == pytest.approx(wanted)


@on_cpu_and_gpu
@pytest.mark.parametrize(("fits", "epochs"), [(1, 8), (9, 1)])
def test_a_shape_that_fits_repeat_gets_an_exact_plan(session, compiled, fits, epochs):
    trainer, x, _ = regression(session)
    trainer.fit({x: table(5)})
    for _ in range(fits):
        trainer.fit({x: table(21)}, epochs=epochs)
    assert compiled[-1] == (21, 2)


@on_cpu_and_gpu
def test_fits_over_one_loader_do_not_compile_for_each_first_batch(backend, compiled):
    trainer, batches = classifier(backend)
    batches.pop()
    for _ in batches:
        batches.append(batches.pop(0))
        trainer.fit(batches)
    assert len(compiled) <= 4


@on_cpu_and_gpu
def test_a_fit_that_is_padded_for_an_earlier_ones_sake_resumes_with_that_plan(
    backend, tmp_path, compiled
):
    trainer, batches = classifier(backend)
    trainer.fit(batches[0])
    trainer.fit(batches[2], epochs=5, callbacks=[SaveAfterTwoSteps(tmp_path)])
    padded = compiled[-1]
    again, batches = classifier(backend)
    nf.load(tmp_path / "run.safetensors", again)
    again.resume(dict(reversed(batches[2].items())))
    assert padded[1] > 90 and compiled[-1] in (padded, (8,))
    np.testing.assert_array_equal(weights(again), weights(trainer))


@on_cpu_and_gpu
def test_errors_in_batches_speak_of_the_users_arrays(session):
    x, y = nf.placeholder(("batch", 3)), nf.placeholder(("batch",), "int64", name="y")
    loss = nf.softmax_cross_entropy(x * nf.variable(1.0), y)
    trainer = nf.Trainer(loss, nf.optim.SGD(), session=session, quiet=True)
    with pytest.raises(IndexError, match=r"label 3 in (a batch of )?y,"):
        trainer.fit({x: np.ones((10, 3)), y: np.full(10, 3)}, batch_size=4)
    with pytest.raises(nf.ShapeError, match=r"shape \(10, 2\)"):
        trainer.predict(x, {x: np.ones((10, 2))}, batch_size=4)


@on_cpu_and_gpu
def test_a_fit_in_a_copy_with_spare_rows_resumes_bit_for_bit_in_one_without(backend, tmp_path):
    def data(batches, count):
        same = [batch for batch, n in zip(batches, LENGTHS, strict=True) if n == 37][-count:]
        return {x: np.concatenate([batch[x] for batch in same]) for x in same[0]}

    trainer, batches = classifier(backend)
    trainer.fit(data(batches, 3), steps=1, batch_size=8)
    trainer.fit(data(batches, 4), epochs=2, batch_size=8, callbacks=[SaveAfterTwoSteps(tmp_path)])
    again, batches = classifier(backend)
    nf.load(tmp_path / "run.safetensors", again)
    again.resume(data(batches, 4))
    np.testing.assert_array_equal(weights(again), weights(trainer))


@on_cpu_and_gpu
def test_a_loader_whose_one_shape_is_changed_between_fits_gets_an_exact_plan(session, compiled):
    trainer, x, _ = regression(session)
    loader = []
    for rows in 5, 21:
        loader[:] = [{x: table(rows)}] * 8
        trainer.fit(loader)
    assert compiled[-1] == (21, 2)


@on_cpu_and_gpu
def test_a_data_set_after_arrays_of_its_shape_is_read_and_not_taken_for_a_copy(session):
    trainer, x, w = regression(session)
    trainer.fit({x: table(20)}, batch_size=8)
    trainer.fit([{x: row} for row in table(20)], batch_size=8)
    np.testing.assert_array_equal(session.run(w), 1 - 2 * table(20).sum(0))
