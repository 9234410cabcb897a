"""`nn.add_lora` and `nn.merge_lora`."""

import numpy as np
import pytest

import nbflow as nf
from nbflow import nn

X = np.random.default_rng(0).normal(size=(5, 3, 4)).astype("float32")


def build():
    return nn.Sequential(nn.MultiHeadAttention(4, 2), nn.LayerNorm(4), nn.Dense(4, 2))


def trainable(net):
    return [path for path, variable in net.variables().items() if variable.trainable]


def test_adapters_start_as_nothing_are_all_that_trains_and_can_be_merged():
    net = build()
    before, weights = nf.run([net(X), net.variables()])
    assert nn.add_lora(net, 2, alpha=4) is net
    np.testing.assert_allclose(nf.run(net(X)), before, atol=1e-6)
    nf.Trainer(nf.mean((net(X) - 1) ** 2), nf.optim.Adam(0.05), quiet=True).fit(steps=20)
    tuned, now = nf.run([net(X), net.variables()])
    assert np.mean((tuned - 1) ** 2) < np.mean((before - 1) ** 2) / 4
    assert all(np.array_equal(now[path], array) for path, array in weights.items())
    nn.merge_lora(net)
    assert (list(net.variables()), type(net[2])) == (list(weights), nn.Dense)
    np.testing.assert_allclose(nf.run(net(X)), tuned, atol=1e-4)
    added = 2 * now["layers.2.lora_a"] @ now["layers.2.lora_b"]
    np.testing.assert_allclose(nf.run(net[2].weight), weights["layers.2.weight"] + added, atol=1e-6)


@pytest.mark.parametrize(
    ("where", "layers"),
    [
        (["query", "value"], ["layers.0.query", "layers.0.value"]),
        ("layers.2", ["layers.2"]),
        ("layers.*.k*", ["layers.0.key"]),
        (lambda path: path.endswith("output"), ["layers.0.output"]),
    ],
)
def test_where_picks_layers_by_path(where, layers):
    expected = [f"{layer}.lora_{part}" for layer in layers for part in "ab"]
    assert trainable(nn.add_lora(build(), 1, where=where)) == expected


def test_a_subclass_of_dense_keeps_its_own_call():
    class Doubled(nn.Dense):
        def __call__(self, x):
            return 2 * super().__call__(x)

    layer = nn.add_lora(Doubled(4, 2), 1)
    nf.default_session().assign(layer.lora_b, [[1, 1]])
    matrix = layer.weight.initial + layer.lora_a.initial
    np.testing.assert_allclose(nf.run(layer(X)), 2 * X @ matrix, atol=1e-5)
    assert type(nn.merge_lora(layer)) is Doubled


def test_a_mistake_changes_nothing_and_more_adapters_can_be_added():
    net = build()
    with pytest.raises(nf.GraphError, match=r"(?s)matches 'c_attn'.*layers\.\*\.query"):
        nn.add_lora(net, 2, where=["key", "c_attn"])
    with pytest.raises(nf.GraphError, match="rank"):
        nn.add_lora(net, 0)
    assert trainable(net) == list(build().variables())
    nn.add_lora(nn.add_lora(net, 2, where="key"), 2, where="query")
    assert len(trainable(net)) == 4
    with pytest.raises(nf.GraphError, match="adapters already"):
        nn.add_lora(net, 2)
