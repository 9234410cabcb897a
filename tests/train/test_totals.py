"""Values over many batches are those of one run over all the rows."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.train.stepping import totals
from tests.train.models import AtStep

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(23, 3)).astype("float32"), RNG.integers(2, size=23).astype("float32")


def auc(score, y):
    pairs = y[:, None] * (1 - y)
    return nf.sum(pairs * (score[:, None] > score)) / nf.sum(pairs)


METRICS = {
    "masked": lambda s, y: nf.sum(y * s) / nf.sum(y),
    "f1": lambda s, y: 2 * nf.sum(y * (s > 0)) / (nf.sum(y) + nf.sum(s > 0)),
    "auc": auc,
    "rmse": lambda s, y: nf.sqrt(nf.mean_squared_error(s, y)),
    "r2": lambda s, y: 1 - nf.mean((s - y) ** 2) / nf.var(y, ddof=1),
    "range": lambda s, y: nf.max(s) - nf.min(s),
    "errors": lambda s, y: nf.sum(nf.not_equal(s > 0, y > 0)),
    "product": lambda s, y: s @ y / y.shape[0],
    "written out": lambda s, y: nf.sum(s * y) / y.shape[0] + nf.sum(nf.mean(s[:, None], 0)),
    "median": lambda s, y: nf.numpy_op("median", np.median, infer=lambda shape: ())(s),
}


def scored(session=None, lr=0.0, **options):
    x, y, w = nf.placeholder(("batch", 3)), nf.placeholder(("batch",)), nf.variable([1.0, -1, 2])
    metrics = {name: metric(x @ w, y) for name, metric in METRICS.items()}
    loss = nf.sum(y * (x @ w) ** 2) / (nf.sum(y) + 1e-9) + nf.sum(w**2)
    session = session or nf.Session("reference")
    trainer = nf.Trainer(loss, nf.optim.SGD(lr), metrics=metrics, session=session, **options)
    return trainer, {x: X, y: Y}, {"loss": loss, **metrics}


@pytest.mark.parametrize(
    ("backend", "size", "listed"),
    [
        *(("reference", size, listed) for size in (1, 5, 100) for listed in (False, True)),
        pytest.param("cpu", 5, False, marks=pytest.mark.slow),
        pytest.param("gpu", 5, False, marks=pytest.mark.gpu),
    ],
)
def test_a_metric_is_right_at_any_batch_size(backend, size, listed):
    trainer, data, tensors = scored(nf.Session(backend))
    expected = pytest.approx(
        {k: float(v) for k, v in trainer.session.run(tensors, data).items()}, rel=1e-4
    )
    if listed:
        data = [{x: a[n : n + size] for x, a in data.items()} for n in range(0, len(X), size)]
    history = trainer.fit(data, epochs=2, batch_size=size, validation=data)
    assert trainer.evaluate(data) == expected
    assert {name: history[name][1] for name in tensors} == expected
    assert {name: history[f"val_{name}"][1] for name in tensors} == expected


def test_the_totals_of_half_an_epoch_are_saved(tmp_path):
    (whole, data, _), (cut, cut_data, _), (loaded, loaded_data, _) = (
        scored(lr=0.01) for _ in "abc"
    )
    whole.fit(data, epochs=2, batch_size=5)
    cut.fit(cut_data, epochs=2, batch_size=5, callbacks=[AtStep(7, nf.Trainer.stop)])
    nf.save(tmp_path / "run", cut)
    nf.load(tmp_path / "run", loaded)
    assert loaded.resume(loaded_data) == cut.resume() == whole.history


def test_too_many_pairs_are_reported(monkeypatch):
    monkeypatch.setattr(totals, "_MOST_PAIRED_ROWS", 10)
    trainer, data, _ = scored()
    with pytest.warns(UserWarning, match="depends on the batch size"):
        trainer.evaluate(data, batch_size=12)


def trainer_of(loss):
    return nf.Trainer(loss, nf.optim.SGD(0.0), session=nf.Session("reference"))


def test_a_mean_over_tokens_counts_each_token_once():
    x = nf.placeholder(("batch", "time"))
    scores = nf.variable(1.0) * x
    trainer, batches = trainer_of(nf.mean(scores)), [np.ones((2, 1)), np.zeros((2, 3))]
    batches = [{x: batch} for batch in batches]
    assert trainer.fit(batches)["loss"] == [0.25] == [trainer.evaluate(batches)["loss"]]
    with pytest.raises(nf.ShapeError, match=r"one batch gives the shape \(2, 1\), and another"):
        trainer.predict(scores, batches)


def test_a_graph_that_mixes_rows_is_not_cut():
    x, w = nf.placeholder(("time", 2)), nf.variable(1.0)
    _, states = nf.scan(lambda h, row: (h + w * row, h + w * row), nf.zeros(2), x)
    fetches = [
        states,
        nf.softmax(w * x, 0),
        x @ x.T,
        nf.sum(x, 0),
        x[-1],
        nf.arange(x.shape[0]),
        nf.reshape(x.T, -1),
    ]
    trainer, data = trainer_of(nf.mean(states)), {x: X[:, :2]}
    got, expected = trainer.predict(fetches, data, batch_size=5), trainer.session.run(fetches, data)
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5)
    assert trainer.evaluate(data, batch_size=5)["loss"] == pytest.approx(expected[0].mean())
    trainer.fit(data, batch_size=None)
    with pytest.warns(UserWarning, match="If that axis is time"):
        trainer.fit(data, batch_size=5)


def test_a_batch_dim_in_second_place_is_noticed():
    x = nf.placeholder(("time", "batch"))
    with pytest.warns(UserWarning, match="batch dim after the first axis"):
        trainer_of(nf.mean(nf.variable(1.0) * x)).fit({x: X}, batch_size=5)


@pytest.mark.parametrize(
    "slide", [lambda x: nf.cumsum(x, 0), lambda x: nf.conv1d(x.T[None], nf.ones((1, 3, 2)))]
)
def test_sliding_along_the_rows_is_noticed_and_along_another_axis_is_not(slide, recwarn):
    x, w = nf.placeholder(("n", 3)), nf.variable(1.0)
    across = nf.cumsum(nf.conv1d(w * x[:, None], nf.ones((1, 1, 2))), 2)
    trainer_of(nf.mean(across)).fit({x: X}, batch_size=5)
    assert not recwarn
    with pytest.warns(UserWarning, match="runs along the first axis"):
        trainer_of(nf.mean(slide(w * x))).fit({x: X}, batch_size=5)


def test_a_contrastive_loss_keeps_its_batches():
    x = nf.placeholder(("batch", 3))
    loss = nf.mean(nf.logsumexp(nf.variable(1.0) * x @ x.T, 1))
    trainer = trainer_of(loss)
    halves = [trainer.session.run(loss, {x: half}) for half in (X[:10], X[10:20])]
    assert trainer.evaluate({x: X[:20]}, batch_size=10)["loss"] == pytest.approx(np.mean(halves))


def test_predict_draws_new_noise_and_evaluate_does_not():
    x = nf.placeholder(("batch",))
    sample = nf.variable(1.0) * x + nf.random_normal(x.shape)
    trainer, data = trainer_of(nf.mean(sample)), {x: np.zeros(6)}
    draws = [trainer.predict(sample, data, batch_size=3) for _ in range(2)]
    assert len(np.unique(draws)) == 12
    assert trainer.evaluate(data) == trainer.evaluate(data)


@pytest.mark.parametrize("time", [4, "time"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_batches_whose_examples_are_not_the_first_axis_count_by_their_examples(
    session, time, accumulate
):
    x, y = nf.placeholder((time, "batch")), nf.placeholder(("batch",))
    w, data = nf.variable(0.0), np.random.default_rng(0).normal(size=(5, 17)).astype("float32")
    guess = nf.sum(x, 0) * w
    cuts = np.split(data, [8, 16], axis=1)
    batches = [{x: part[:4], y: part[4]} for part in cuts]
    rate = 0.1 if accumulate > 1 else 0
    trainer = nf.Trainer(
        nf.mean((guess - y) ** 2), nf.optim.SGD(rate), session=session, accumulate=accumulate
    )
    trainer.fit(batches)
    assert trainer.history["loss"][0] == pytest.approx(np.mean(data[4] ** 2), rel=1e-5)
    learnt = 2 * rate * np.mean(data[:4].sum(0) * data[4])
    assert session.run(w) == pytest.approx(learnt, rel=1e-4)
    guesses = data[:4].sum(0) * learnt
    np.testing.assert_allclose(trainer.predict(guess, batches), guesses, rtol=1e-3, atol=1e-6)
    assert trainer.evaluate(batches)["loss"] == pytest.approx(np.mean((guesses - data[4]) ** 2))
