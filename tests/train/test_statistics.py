"""What is measured inside a model, and the flags that come of it."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.train import loop
from tests.train.models import Model, arrays, assert_same_arrays


def norm(arrays):
    return np.sqrt(sum(np.sum(np.square(array, dtype=float)) for array in arrays))


def test_the_statistics_are_those_of_numpy(session):
    model = Model(session, optimizer=nf.optim.SGD(0.1))
    first = model.net.layers[0]
    parts = [first.weight, first.bias]
    weights, gradients, active = session.run(
        [parts, nf.grad(model.loss, parts), nf.relu(first(model.x))], model.data
    )
    (found,) = model.fit(batch_size=None).trainer.history.statistics
    assert (found.step, list(found.gradient_norms)) == (0, ["layers.0", "layers.2"])
    assert found.weight_norms["layers.0"] == pytest.approx(norm(weights), rel=1e-5)
    assert found.gradient_norms["layers.0"] == pytest.approx(norm(gradients), rel=1e-5)
    ratio = 0.1 * norm(gradients) / norm(weights)
    assert found.update_ratios["layers.0"] == pytest.approx(ratio, rel=1e-3)
    for histogram, array in (
        (found.weights["layers.0"], weights[0]),
        (found.gradients["layers.0"], gradients[0]),
        (found.activations["layers.0 relu"], active),
    ):
        counts, edges = np.histogram(array, 32)
        np.testing.assert_allclose(histogram.edges, edges, atol=1e-5)
        assert list(histogram.counts) == counts.tolist()


def test_measuring_changes_no_bit_of_the_training(session, monkeypatch):
    measured = Model(session, noisy=True).fit(epochs=8)
    monkeypatch.setattr(loop, "next_due", lambda statistics: np.inf)
    unmeasured = Model(session, noisy=True).fit(epochs=8)
    assert [len(m.trainer.history.statistics) for m in (measured, unmeasured)] == [4, 0]
    assert_same_arrays(measured.state(), unmeasured.state())


def test_layers_that_are_called_on_their_own_are_told_apart():
    x, gain = nf.placeholder(("batch", 5)), nf.variable(1.0, name="gain")
    loss = nf.mean(nf.nn.Dense(4, 1)(nf.tanh(nf.nn.Dense(5, 4)(x))) * gain)
    (found,) = nf.Trainer(loss, nf.optim.SGD(0.1)).fit({x: arrays()[0]}, steps=1).statistics
    assert list(found.gradient_norms) == ["Dense", "Dense #2", "gain"]
    assert list(found.activations) == ["Dense tanh"]


def flags(activation, depth, scale=1.0, bias=0.0):
    x, y = nf.placeholder(("batch", 5)), nf.placeholder(("batch",), "int64")
    layers = [nf.nn.Dense(32 if number else 5, 32) for number in range(depth)]
    net = nf.nn.Sequential(*(part for layer in layers for part in (layer, activation)))
    session = nf.Session("reference")
    for layer in layers:
        session.write({layer.weight: scale * layer.weight.initial, layer.bias: np.full(32, bias)})
    trainer = nf.Trainer(nf.softmax_cross_entropy(net(x), y), nf.optim.SGD(0.0), session=session)
    return trainer.fit(dict(zip((x, y), arrays(), strict=True)), steps=1).flags


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        ((nf.sigmoid, 12), "Vanishing gradients in layers.0 and"),
        ((nf.relu, 12, 0.0), "Vanishing gradients: all are zero"),
        ((nf.relu, 12, 5.0), "Exploding gradients in layers.0 and"),
        ((nf.relu, 1, 1.0, -2.0), "Dead units in layers.0 relu"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*already the output of a sigmoid")
def test_trouble_is_flagged_in_plain_words(model, flag):
    assert flags(*model)[0].startswith(flag)


def test_healthy_networks_are_not_flagged():
    assert flags(nf.tanh, 12) == flags(nf.relu, 12, 2**0.5) == []
