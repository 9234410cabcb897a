"""Data as users bring it to `fit`."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.train.data import sources
from tests.train.models import ROWS, Model, arrays, assert_same_arrays, assert_same_run, plain_run


def frozen(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def mapped(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def pandas_pair(x, y):
    pd = pytest.importorskip("pandas")
    index = np.arange(len(x))[::-1] * 3
    frame = pd.DataFrame(x, index, list("abcde")).astype({"b": "float64", "c": "Float32"})
    return frame, pd.Series(y, index, "category")


FORMS = {
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "float64": lambda x, y: (x.astype("float64"), y.astype("float64")),
    "small labels": lambda x, y: (x, y.astype("uint8")),
    "read-only": lambda x, y: (frozen(x), frozen(y)),
    "Fortran": lambda x, y: (np.asfortranarray(x), y),
    "strided": lambda x, y: (np.repeat(x, 2, 0)[::2], y[::-1].copy()[::-1]),
    "big-endian": lambda x, y: (x.astype(">f4"), y.astype(">i8")),
    "pandas": pandas_pair,
    "torch": lambda x, y: map(pytest.importorskip("torch").from_numpy, (x, y)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batch_size", [16, pytest.param(None, marks=pytest.mark.slow)])
def test_every_form_of_array_gives_the_same_run(form, batch_size):
    model, (x, y) = Model(), arrays()
    model.fit(model.fed(*FORMS[form](x, y)), epochs=2, batch_size=batch_size)
    assert_same_run(model, plain_run(epochs=2, batch_size=batch_size))
    assert_same_arrays({"x": x, "y": y}, dict(zip("xy", arrays(), strict=True)))


def test_data_that_was_put_on_the_device_gives_the_same_run(session):
    model, (x, y) = Model(session), arrays()
    model.fit(model.fed(session.put(x), y), epochs=1).fit(model.fed(x, session.put(y)), epochs=1)
    assert_same_run(model, Model(session).fit(epochs=2))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_arrays_on_the_card_give_the_same_run(library):
    module, session = pytest.importorskip(library), nf.Session("gpu")
    move = module.asarray if library == "cupy" else lambda a: module.from_numpy(a).cuda()
    model = Model(session)
    model.fit(model.fed(*map(move, arrays())), epochs=1).fit(model.fed(*map(move, arrays())))
    assert_same_run(model, Model(session).fit(epochs=2))


def test_an_array_that_is_changed_between_fits_is_read_again(session):
    x, w, values = nf.placeholder(("batch",)), nf.variable(0.0), np.ones(8, "float32")
    trainer = nf.Trainer(w * nf.mean(x), nf.optim.SGD(1.0), session=session)
    trainer.fit({x: values}, batch_size=4)
    values *= 10
    trainer.fit({x: values}, batch_size=4)
    assert session.run(w) == -22


def limited(backend, megabytes):
    devices = nf.VirtualDevices(memory_limit_mb=[megabytes])
    config = nf.DeviceConfig(gpus=[devices]) if backend == "gpu" else nf.DeviceConfig(cpu=devices)
    return nf.Session(backend, config)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_memory_map_larger_than_the_limit_is_streamed(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_PREFETCH_BYTES", 1 << 18)
    x, y = arrays(300_001)
    streamed, resident = Model(limited(backend, 4)), Model(nf.Session(backend))
    streamed.fit(streamed.fed(mapped(x, tmp_path / "x.npy"), y), epochs=2, batch_size=2048)
    resident.fit(resident.fed(x, y), epochs=2, batch_size=2048)
    assert (
        streamed.session.devices[0].peak_bytes < x.nbytes < resident.session.devices[0].peak_bytes
    )
    np.testing.assert_allclose(
        streamed.trainer.history.steps["loss"], resident.trainer.history.steps["loss"], rtol=1e-3
    )


@pytest.mark.slow
def test_a_batch_that_does_not_fit_loses_nothing_and_a_smaller_one_runs():
    model = Model(limited("cpu", 2), width=512)
    data = model.fed(*arrays(8192))
    with pytest.raises(nf.OutOfMemoryError):
        model.fit(data, batch_size=4096)
    assert model.trainer.step == 0
    assert model.fit(data, batch_size=64).trainer.step == 128


def test_the_copy_of_one_fit_makes_way_for_the_next():
    session, data = nf.Session("cpu"), arrays(100_000)
    models = [Model(session) for _ in range(3)]
    for model in models:
        model.fit(model.fed(*data), steps=1)
    assert session.devices[0].live_bytes < 2 * sum(array.nbytes for array in data)


def pairs():
    x, y = arrays()
    return [(x[at : at + 16], y[at : at + 16]) for at in range(0, ROWS, 16)]


def data_loader(model):
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(*map(torch.from_numpy, arrays()))
    return torch.utils.data.DataLoader(rows, batch_size=16)


class Unsized:
    def __iter__(self):
        return iter(pairs())


ITERABLES = {
    "dicts": lambda model: [model.fed(*pair) for pair in pairs()],
    "dicts by name": lambda model: [{"x": x, "y": y, "id": "unused"} for x, y in pairs()],
    "tuples": lambda model: pairs(),
    "no length": lambda model: Unsized(),
    "DataLoader": data_loader,
}


@pytest.mark.slow
@pytest.mark.parametrize("form", ITERABLES)
def test_every_form_of_batches_gives_the_run_of_the_arrays(form, session):
    model = Model(session)
    batches = ITERABLES[form](model)
    model.fit(batches, epochs=2, validation=batches)
    plain = plain_run(session.backend, epochs=2, shuffle=False, validation="data")
    for name, values in plain.trainer.history.items():
        assert model.trainer.history[name] == pytest.approx(values, rel=1e-4)


def test_a_generator_serves_for_steps_and_is_refused_for_epochs():
    model, endless = Model(), (pair for _ in iter(int, 1) for pair in pairs())
    assert model.fit(endless, steps=9).trainer.step == 9
    once = iter(pairs())
    with pytest.raises(nf.FeedError, match="generator can be gone through only once"):
        model.fit(once, epochs=2)
    assert model.fit(once).trainer.step == 13
    with pytest.raises(nf.FeedError, match="empty or exhausted"):
        model.fit(once)


def spoilt(array, at, value):
    array = array.astype(type(value))
    array[at] = value
    return array


def frame_with(x, value):
    frame = pytest.importorskip("pandas").DataFrame(x, columns=list("abcde")).astype({"c": object})
    frame.loc[7, "c"] = value
    return frame


MISTAKES = {
    "x has 50 rows and y has 49 rows": lambda m, x, y: m.fed(x, y[1:]),
    "no rows": lambda m, x, y: m.fed(x[:0], y[:0]),
    r"x is \(batch, 5\), but was given": lambda m, x, y: m.fed(x[:, :4], y),
    r"1.5 at position \[40\]": lambda m, x, y: m.fed(x, spoilt(y, 40, 1.5)),
    "missing value in column 'c', row 7": lambda m, x, y: m.fed(frame_with(x, None), y),
    "text 'n/a' in column 'c', row 7": lambda m, x, y: m.fed(frame_with(x, "n/a"), y),
    "needs a feed for y": lambda m, x, y: {m.x: x},
    "keys of the data are tensors": lambda m, x, y: {"x": x, "y": y},
    "but this is a tuple": lambda m, x, y: (x, y),
    "but this is a str": lambda m, x, y: "train.csv",
    "In batch 0: There are 3 arrays for 2 placeholders": lambda m, x, y: [(x, y, y)],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_bad_data_is_named_and_changes_nothing(message):
    model = Model()
    with pytest.raises(nf.FeedError, match=message):
        model.fit(MISTAKES[message](model, *arrays()))
    assert_same_run(model.fit(), plain_run())


@pytest.mark.parametrize("batch_size", [16, None])
def test_a_nan_in_an_array_is_traced_to_its_row_and_column(session, batch_size):
    model, (x, y) = Model(session), arrays()
    bad = model.fed(spoilt(x, (33, 2), np.nan), y)
    with pytest.raises(nf.FeedError, match=r"x has a missing value \(NaN\) in row 33, column 2"):
        model.fit(bad, batch_size=batch_size)
    with pytest.raises(nf.FeedError, match=r"missing value \(NaN\) in row 33, column 2"):
        model.fit(validation=bad, batch_size=batch_size)
    assert all(np.isfinite(array).all() for array in model.state().values())


def test_a_label_out_of_range_commits_nothing_from_its_step_on(session):
    model, (x, y) = Model(session), arrays()
    with pytest.raises(IndexError, match="7"):
        model.fit(model.fed(x, spoilt(y, 40, 7)), shuffle=False, epochs=3)
    assert model.trainer.step == 2
    assert_same_arrays(model.state(), Model(session).fit(steps=2, shuffle=False).state())


def test_validation_that_cannot_run_is_refused_before_the_first_epoch():
    model = Model()
    with pytest.raises(nf.FeedError, match="needs a feed for y"):
        model.fit(validation={model.x: arrays()[0]})
    assert model.trainer.step == 0


def test_a_fixed_first_dim_has_to_suit_the_batches():
    x, w = nf.placeholder((4, 2)), nf.variable(1.0)
    trainer = nf.Trainer(nf.sum(x * w), nf.optim.SGD(0.1))
    with pytest.raises(nf.ShapeError, match="exactly 4 rows, but 10 rows in batches of 4 give one"):
        trainer.fit({x: np.ones((10, 2))}, batch_size=4)
    assert len(trainer.fit({x: np.ones((8, 2))}, batch_size=4).steps["loss"]) == 2


def test_first_dims_without_names_are_batches_too(session):
    x, y, w = nf.placeholder((None, 2)), nf.placeholder((None, 1)), nf.variable(np.zeros((2, 1)))
    trainer = nf.Trainer(nf.mean_squared_error(x @ w, y), nf.optim.SGD(0.2), session=session)
    points = arrays()[0][:, :2]
    trainer.fit({x: points, y: points @ [[2], [-1]]}, epochs=20, batch_size=8)
    np.testing.assert_allclose(session.run(w), [[2], [-1]], atol=1e-3)
