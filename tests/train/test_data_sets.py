"""Data sets of single examples, slow iterables, and data that carries names."""

import collections
import threading
import time

import numpy as np
import pytest

import nbflow as nf
from nbflow.backends.host_memory import HostMemory
from tests.interrupting import press_ctrl_c
from tests.train.models import ROWS, Model, arrays, assert_same_run, plain_run
from tests.train.test_data import pairs

X, Y = arrays()


def model():
    return Model(nf.Session("reference"))


def from_torch():
    torch = pytest.importorskip("torch")
    whole = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return torch.utils.data.Subset(whole, range(ROWS))


def from_hugging_face():
    return pytest.importorskip("datasets").Dataset.from_dict({"y": Y, "id": ["a"] * ROWS, "x": X})


Example = collections.namedtuple("Example", ["y", "x"])
INDEXED = {
    "torch": from_torch,
    "pairs": lambda: list(zip(X, Y, strict=True)),
    "named tuples": lambda: list(map(Example, Y, X)),
    "hugging face": from_hugging_face,
}


@pytest.mark.parametrize(
    "form", [pytest.param(k, marks=[pytest.mark.slow] * ("face" in k)) for k in INDEXED]
)
@pytest.mark.parametrize("batch_size", [16, None])
def test_a_data_set_gives_the_run_of_its_arrays(form, batch_size):
    options, data = {"epochs": 2, "batch_size": batch_size}, INDEXED[form]()
    fitted = model().fit(data, validation=data, **options)
    assert_same_run(fitted, plain_run("reference", validation="data", **options))
    assert fitted.trainer.predict(fitted.logits, data).shape == (ROWS, 3)


@pytest.mark.slow
def test_hugging_faces_streams_splits_and_columns():
    data, plain = from_hugging_face(), plain_run("reference", shuffle=False)
    assert_same_run(model().fit(data.to_iterable_dataset()), plain)
    by_columns = model()
    assert_same_run(by_columns.fit(by_columns.fed(data["x"], data["y"]), shuffle=False), plain)
    with pytest.raises(nf.FeedError, match=r"data\['train'\]"):
        model().fit(data.train_test_split())
    with pytest.raises(nf.FeedError, match="fields label, id, image, but no placeholder"):
        model().fit(data.rename_columns({"x": "image", "y": "label"}))


def test_a_stream_of_examples_is_put_in_batches():
    assert_same_run(model().fit(zip(X, Y, strict=True)), plain_run("reference", shuffle=False))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_next_batch_is_made_while_the_step_runs(accumulate):
    making, overlapped = threading.Semaphore(0), []

    def batches():
        for number in range(1, 5):
            time.sleep(0.005)
            yield (np.ones(2),)
            if number % accumulate == 0:
                making.release(accumulate)  # the step on the batches before waits for this

    x = nf.watch(
        nf.placeholder(("batch",)), into=lambda _: overlapped.append(making.acquire(timeout=9))
    )
    trainer = nf.Trainer(nf.variable(1.0) * nf.mean(x), nf.optim.SGD(0.1), accumulate=accumulate)
    trainer.fit(batches())
    assert overlapped == [True] * 4


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_slow_iterable_sees_the_weights_of_the_step_before_and_its_nan_is_traced(
    session, accumulate
):
    x, w, seen = nf.placeholder(("batch",)), nf.variable(0.0), []

    def batches():
        for number in range(8):
            seen.append(session.run(w))
            time.sleep(0.002)
            yield {x: [1, 1 if number < 2 * accumulate else np.nan]}

    trainer = nf.Trainer(-w * nf.mean(x), nf.optim.SGD(1.0), session=session, accumulate=accumulate)
    with pytest.raises(nf.FeedError, match=r"(?s)In step 2,.*in row 1"):
        trainer.fit(batches())
    assert seen[: 3 * accumulate : accumulate] == [0, 1, 2]


def test_a_stop_during_a_slow_generator_loses_no_batch():
    def slow():
        for number, pair in enumerate(pairs()):
            if number == 2:
                press_ctrl_c()
                time.sleep(0.6)  # beyond the time that a callback would be given
            yield pair

    cut = model()
    with pytest.raises(KeyboardInterrupt):
        cut.fit(slow())
    assert cut.trainer.step == 2
    cut.trainer.resume()
    assert_same_run(cut, model().fit(pairs()))


def test_a_generator_that_has_died_is_not_taken_for_finished():
    def dying():
        yield pairs()[0]
        raise KeyboardInterrupt

    cut = model()
    with pytest.raises(KeyboardInterrupt):
        cut.fit(dying())
    with pytest.raises(nf.FeedError, match="ended by a KeyboardInterrupt"):
        cut.trainer.resume()
    cut.trainer.resume(iter(pairs()[1:]))
    assert_same_run(cut, model().fit(pairs()))


def test_frames_are_matched_by_their_columns_after_a_load_too(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcde"))
    first, turned = model(), frame[list("edcba")]
    first.fit(first.fed(frame, Y), validation=first.fed(turned, Y))
    assert_same_run(first, plain_run("reference", validation="data"))
    nf.save(tmp_path / "run", first.trainer)
    nf.load(tmp_path / "run", (second := model()).trainer)
    assert second.trainer.evaluate([(turned, Y)]) == first.trainer.evaluate([(X, Y)])
    with pytest.warns(UserWarning, match=r"\['z'\] where the training data had \['a'\]"):
        second.trainer.evaluate(second.fed(frame.rename(columns={"a": "z"}), Y))
    with pytest.warns(UserWarning, match="same index in different orders"):
        second.fit(second.fed(frame, (frame["a"] > 0)[::-1]))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_single_batch_is_sent_to_the_device_once(accumulate, monkeypatch):
    sent, upload = [], HostMemory.upload

    def counting(self, target, source):
        sent.append(target.shape)
        upload(self, target, source)

    monkeypatch.setattr(HostMemory, "upload", counting)
    x, session = nf.placeholder(("batch", 7)), nf.Session("cpu")
    loss = nf.variable(1.0) * nf.mean(x)
    trainer = nf.Trainer(loss, nf.optim.SGD(0.1), session=session, accumulate=accumulate)
    trainer.fit({x: np.ones((9, 7))}, batch_size=9, epochs=5)
    assert sent.count((9, 7)) == 1
