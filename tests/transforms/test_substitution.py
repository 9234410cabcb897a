"""`substitute` and `inspect`."""

import numpy as np
import pytest

import nbflow as nf
from nbflow import nn

ROWS = np.arange(6, dtype="float32").reshape(3, 2)


def test_replacements_happen_at_once_and_keep_the_structure():
    a, b = nf.variable(1.0), nf.variable(10.0)
    untouched = nf.constant(5.0) * 2
    new = nf.substitute({"y": (a - b, untouched), "a": a}, {a: b, b: a + 1})
    assert new["y"][1] is untouched
    assert nf.run([new, a - b]) == [{"y": (8, 10), "a": 10}, -9]


def test_a_new_input_sets_the_dynamic_dims_everywhere(session):
    x, other = nf.placeholder(("batch", 2)), nf.placeholder(("rows", 2))
    w = nf.variable(2.0)
    last = nf.scan(lambda h, _: (h + w * x / x.shape[0], None), nf.zeros(x.shape), length=3)[0]
    copies = [nf.substitute(last, {x: new}) for new in (ROWS, other)]
    assert [y.shape for y in copies] == [(3, 2), ("rows", 2)]
    np.testing.assert_allclose(session.run(copies, {other: ROWS}), [2 * ROWS] * 2, rtol=1e-6)


def test_an_input_that_stays_has_to_fit_the_new_sizes():
    x, y = nf.placeholder(("batch", 2)), nf.placeholder(("batch",))
    new = nf.substitute(nf.sum(x) + nf.sum(y) / y.shape[0], {x: ROWS})
    assert nf.run(new, {y: [1, 2, 3]}) == 17
    with pytest.raises(nf.ShapeError):
        nf.run(new, {y: [1, 2]})


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda x, y: {x: np.ones((3, 5))}, "the old one's shape"),
        (lambda x, y: {x: nf.ones((3, 2), "float64")}, "the old one's type"),
        (lambda x, y: {x: ROWS, y: np.ones(4)}, "one size for batch"),
        (lambda x, y: {"x": ROWS}, "'x' is a str"),
        (lambda x, y: [(x, ROWS)], "needs a dict"),
    ],
)
def test_mistakes_are_explained(replace, message):
    x, y = nf.placeholder(("batch", 2)), nf.placeholder(("batch",))
    with pytest.raises(nf.NbflowError, match=message):
        nf.substitute(nf.sum(x, 1) + y, replace(x, y))


class Twice(nn.Module):
    def __init__(self):
        self.blocks = [nn.Sequential(nn.Dense(2, 2), nf.relu)]

    def __call__(self, x):
        return self.blocks[0](self.blocks[0](x)) + 1


def test_a_module_call_is_found_by_its_path_and_can_be_patched():
    x, net = nf.placeholder(("batch", 2)), Twice()
    y = net(x)
    graph = nf.inspect(y)
    assert graph.outputs.keys() == {"Twice"} | {
        f"blocks.0{inner}{again}" for inner in ("", ".layers.0") for again in ("", "#2")
    }
    assert graph.outputs["Twice"] is y
    assert (graph.placeholders, list(graph.variables)) == ((x,), list(net.variables().values()))
    assert nf.run(nf.substitute(y, {graph.outputs["blocks.0#2"]: 4})[:1], {x: ROWS}).tolist() == [
        [5, 5]
    ]
    copy = nf.inspect(nf.substitute(y, {x: ROWS})).outputs["blocks.0"]
    np.testing.assert_array_equal(nf.run(copy), nf.run(graph.outputs["blocks.0"], {x: ROWS}))


def test_ops_are_counted_under_their_public_names():
    x = nf.placeholder(("batch", 1, 4, 4))
    h = nf.flatten(nf.max_pool2d(nn.Conv2D(1, 2, 3, bias=False)(x), 2))
    y = nf.scan(lambda c, _: (nf.tanh(c), None), nf.softmax(h * 2 * 3)[:, 1:], length=5)[0]
    once = dict.fromkeys(["conv2d", "max_pool2d", "flatten", "softmax", "index", "scan", "tanh"], 1)
    assert nf.inspect([y, h]).ops == once | {"multiply": 2}
    normalised = nf.vmap(nn.BatchNorm(4))(x)
    counted = nf.inspect(nf.grad(nf.sum(normalised**2), x)).ops
    assert {"multiply"} <= counted.keys() <= set(dir(nf))
    with pytest.raises(nf.DTypeError, match="Call it on an input"):
        nf.inspect(nn.Dense(2, 2))
