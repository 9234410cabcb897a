"""A later fit sends its arrays while its first pass runs."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.train.data import device_copy
from tests.train.models import AtStep, Model, arrays, assert_same_run


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(device_copy, "_FIRST_PART", 900)
    monkeypatch.setattr(device_copy, "_LARGEST_PART", 1200)


def counting_parts(session, monkeypatch):
    backend, parts = session.devices[0].backend, []
    send = backend.upload_rows
    monkeypatch.setattr(backend, "upload_rows", lambda *a: parts.append(len(a[2])) or send(*a))
    return parts


@pytest.mark.parametrize(
    ("rows", "options"),
    [(100, {}), (112, {"shuffle": False}), (500, {"batch_size": 7}), (500, {"batch_size": 200})],
)
def test_it_is_the_run_of_data_sent_at_once(session, small_parts, monkeypatch, rows, options):
    parts = counting_parts(session, monkeypatch)
    gradual, at_once = Model(session), Model(session)
    for model, callbacks in (gradual, []), (at_once, [Idle()]):
        for seed, length in enumerate([{"steps": 1}, {"steps": 2}, {"epochs": 2}]):
            x, y = arrays(rows, seed)
            data, held_out = model.fed(np.asfortranarray(x), y), model.fed(*arrays(300, seed + 5))
            model.fit(data, validation=held_out, callbacks=callbacks, **length, **options)
        assert len(parts) > 2 if model is gradual else not parts
        parts.clear()
    assert_same_run(gradual, at_once)


class Idle:
    def on_start(self, trainer):
        pass


def test_a_fit_resumed_in_mid_pass_sends_the_rows_that_it_needs(session, small_parts):
    data = arrays(500)
    broken, unbroken = Model(session), Model(session)
    unbroken.fit(unbroken.fed(*data), epochs=2)
    broken.fit(broken.fed(*data), epochs=2, callbacks=[stop := AtStep(9, nf.Trainer.stop)])
    assert broken.trainer.step == stop.step
    broken.trainer.resume(callbacks=[])
    assert_same_run(broken, unbroken)


def test_a_callback_that_changes_the_arrays_does_not_change_the_fit(session, small_parts):
    (x, y), spoilt, plain = arrays(500), Model(session), Model(session)
    plain.fit(plain.fed(x, y)).fit(plain.fed(x, y))
    spoilt.fit(spoilt.fed(x, y))
    spoilt.fit(spoilt.fed(x, y), callbacks=[AtStep(33, lambda trainer: x.fill(0))])
    assert not x.any()
    assert_same_run(spoilt, plain)


@pytest.mark.parametrize("shape", [(3,), (70_000, 5), (12_000, 784), (3, 1_100_000)])
def test_a_back_end_sends_the_rows_asked_for(session, shape):
    backend, random = session.devices[0].backend, np.random.default_rng(0)
    source = random.random(shape, "float32")
    rows = random.permutation(len(source))[1:]
    target = backend.allocate(source.nbytes).view("float32").reshape(shape)
    backend.upload(target, source)
    backend.synchronize()
    backend.upload_rows(target[1:], source, rows)
    np.testing.assert_array_equal(backend.download(target), source[[0, *rows]])
