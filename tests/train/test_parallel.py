"""`Trainer(devices=...)` shares out each batch, and learns what one device learns."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.ir.traversal import ordered
from nbflow.train.parallel import spread_rows
from tests.train.models import AtStep, Model, assert_same_run

CPUS = ["cpu:0", "cpu:1", "cpu:2"]


def split_session(backend):
    """A session with three devices, and their names."""
    three = nf.VirtualDevices(memory_limit_mb=[256] * 3)
    if backend == "gpu":
        return nf.Session("gpu", nf.DeviceConfig(gpus=[three])), ["gpu:0", "gpu:1", "gpu:2"]
    return nf.Session(backend, nf.DeviceConfig(cpu=three)), CPUS


@pytest.mark.parametrize("noisy", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_result_is_that_of_one_device(backend, noisy):
    nf.set_default_float("float64")
    session, devices = split_session(backend)
    shared, alone = Model(session, noisy=noisy, devices=devices), Model(session, noisy=noisy)
    shared.fit(epochs=2, validation=shared.validation)  # the last batch has fewer rows than devices
    assert all(device.peak_bytes for device in session.devices if device.name in devices)
    alone.fit(epochs=2, validation=alone.validation)
    for name, values in alone.trainer.history.items():
        assert shared.trainer.history[name] == pytest.approx(values, rel=1e-6)
    for path, weights in alone.weights().items():
        np.testing.assert_allclose(shared.weights()[path], weights, atol=1e-6)


def images():
    x = nf.placeholder(("batch", 1, 6, 6))
    h = nf.max_pool2d(nf.relu(nf.nn.Conv2D(1, 2, 3)(x)), 2)
    return x, nf.nn.Dense(8, 3)(nf.flatten(h)), np.random.default_rng(0).normal(size=(11, 1, 6, 6))


def tokens(mixer):
    x = nf.placeholder(("batch", 5), "int64")
    h = mixer()(nf.nn.Embedding(7, 4)(x))
    h = h[0] if isinstance(h, tuple) else h
    return x, nf.nn.Dense(4, 3)(h[:, -1]), np.random.default_rng(0).integers(7, size=(11, 5))


def rows_that_meet(mix):
    x = nf.placeholder(("batch", 4))
    h = mix(nf.nn.Dense(4, 4)(x))
    return x, nf.nn.Dense(4, 3)(h), np.random.default_rng(0).normal(size=(11, 4))


MODELS = {
    "convolution": images,
    "LSTM": lambda: tokens(lambda: nf.nn.LSTM(4, 4)),
    "attention": lambda: tokens(lambda: lambda h: nf.attention(h, h, h, causal=True)),
    "centred": lambda: rows_that_meet(lambda h: h - nf.mean(h, 0)),
    "pairs": lambda: rows_that_meet(lambda h: nf.softmax(h @ h.T) @ h),
    "softmax over rows": lambda: rows_that_meet(lambda h: nf.softmax(h, 0)),
    "reversed": lambda: rows_that_meet(lambda h: h * h[::-1]),
    "shifted": lambda: rows_that_meet(lambda h: h * nf.pad(h, ((1, 0), (0, 0)))[:-1]),
    "second half": lambda: rows_that_meet(lambda h: nf.concatenate([h, h * h])[h.shape[0] :]),
    "first half": lambda: rows_that_meet(lambda h: nf.concatenate([h, h * h])[: h.shape[0]]),
    "rows as time": lambda: rows_that_meet(
        lambda h: nf.nn.Conv1D(4, 4, 3, padding=1)(h.T[None])[0].T
    ),
    "size in a loop": lambda: rows_that_meet(
        lambda h: nf.scan(lambda c, k: (c * k / c.shape[0], None), h, nf.ones(2))[0]
    ),
    "running sum": lambda: rows_that_meet(lambda h: nf.cumsum(h, 0)),
    "triangle": lambda: rows_that_meet(nf.tril),
    "einsum": lambda: rows_that_meet(lambda h: nf.einsum("bi,cj->bj", h, h)),
    "size": lambda: rows_that_meet(lambda h: h / h.shape[0]),
    "positions": lambda: rows_that_meet(lambda h: h * nf.arange(h.shape[0])[:, None]),
    "picked by row": lambda: rows_that_meet(
        lambda h: h * h[nf.arange(h.shape[0]), nf.argmax(h, 1)][:, None]
    ),
    "rows by number": lambda: rows_that_meet(lambda h: h[nf.arange(h.shape[0]) // 2]),
    "a column by the count": lambda: rows_that_meet(lambda h: h * h[:, h.shape[0] % 4, None]),
    "noise": lambda: rows_that_meet(lambda h: nf.dropout(h, keep_prob=0.5)),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This cumsum runs along")  # here it is meant to
@pytest.mark.parametrize("name", MODELS)
def test_any_model_learns_the_same_even_where_rows_meet(name):
    nf.set_default_float("float64")
    session, losses = split_session("reference")[0], []
    for devices in (None, CPUS):
        nf.seed(0)
        x, logits, values = MODELS[name]()
        loss = nf.sum(nf.tanh(logits) ** 2)
        trainer = nf.Trainer(loss, nf.optim.SGD(0.05), session=session, devices=devices)
        losses.append(trainer.fit({x: values}, epochs=2, batch_size=7).steps["loss"])
    np.testing.assert_allclose(*losses, rtol=1e-9)


@pytest.mark.parametrize("name", ["convolution", "LSTM", "attention"])
def test_the_heavy_work_is_on_every_device(name):
    x, logits, _ = MODELS[name]()
    nodes = ordered(spread_rows([nf.mean(logits)], [x], (), CPUS))
    heavy = [
        n for n in nodes if any(k in n.op.name for k in ("matmul", "conv", "scan", "attention"))
    ]
    placed = [node.origin.device for node in heavy]
    assert heavy
    assert sorted(placed, key=str) == sorted(CPUS * (len(heavy) // 3))


@pytest.mark.slow
def test_it_resumes_exactly_and_finds_a_nan(backend):
    session, devices = split_session(backend)
    model = Model(session, devices=devices).fit(epochs=2, callbacks=[AtStep(3, nf.Trainer.stop)])
    model.trainer.resume()
    assert_same_run(model, Model(session, devices=devices).fit(epochs=2))
    model.data[model.x][9, 4] = np.nan
    with pytest.raises(nf.NonFiniteError, match="row 9, column 4"):
        model.fit()
    assert all(np.isfinite(array).all() for array in model.state().values())


def test_devices_that_cannot_be_used_are_named():
    with pytest.raises(nf.DeviceError, match="each device once"):
        Model(devices=["cpu:0", "cpu"])
    with pytest.raises(nf.DeviceError, match=r"placed on cpu:[12], but"):
        Model(nf.Session("cpu"), devices=CPUS).fit()
    w = nf.variable(1.0)
    with pytest.raises(nf.GraphError, match="needs a first dim that can vary"):
        nf.Trainer(w * w, nf.optim.SGD(0.1), devices=["cpu:0"]).fit()
