"""`nf.backprop`: its steps, its rules and its frames."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.viz import palette
from tests.viz.graphs import micro, mlp, rnn, texts, transformer

pytest.importorskip("pygraphviz", exc_type=ImportError)
pytest.importorskip("ipywidgets")

from nbflow.viz.backprop.rules import RULES


def test_the_steps_of_the_classic_example(session):
    loss = micro()
    assert [step.lines for step in nf.backprop(loss, session=session).steps] == [
        ["a = 2", "b = -3", "c = 10"],
        ["v1 = a * b = 2 * (-3) = -6"],
        ["v2 = v1 + c = (-6) + 10 = 4"],
        ["loss = v2**2 = 4**2 = 16"],
        ["grad(loss) = 1"],
        ["grad(v2) = grad(loss) * 2 * v2**(2 - 1) = 1 * 2 * 4**(2 - 1) = 8"],
        ["grad(v1) = grad(v2) = 8", "grad(c) = grad(v2) = 8"],
        ["grad(a) = grad(v1) * b = 8 * (-3) = -24", "grad(b) = grad(v1) * a = 8 * 2 = 16"],
    ]


def test_each_frame_lights_one_node_and_shows_only_what_is_known():
    passes = nf.backprop(micro())
    frames = [passes.svg(step) for step in range(8)]
    assert [frame.count(palette.HIGHLIGHT) for frame in frames] == [0, 1, 1, 1, 1, 1, 1, 1]
    assert ["16" in texts(frame) for frame in frames] == [False] * 3 + [True] * 5
    slopes = [[text for text in texts(frame) if text.startswith("grad")] for frame in frames]
    assert list(map(len, slopes)) == [0, 0, 0, 0, 1, 2, 4, 6]
    assert {"grad -24", "grad 16", "grad 8"} <= set(slopes[-1])


def test_the_shares_of_a_value_that_is_used_twice_add_up():
    a = nf.variable(3.0)
    b = a * a
    loss = b + a
    *_, through_add, through_multiply = nf.backprop(loss).steps
    assert "grad 1 …" in through_add.slopes.values()
    assert through_multiply.lines[-1] == "grad(a) += grad(b) * a = 1 * 3 = 3, which makes 7"
    assert "grad 7" in through_multiply.slopes.values()


def test_a_broadcast_operand_gets_the_sum():
    bias = nf.variable(1.0)
    loss = nf.sum(nf.constant([1.0, 2.0, 3.0]) * bias)
    assert "summed over the axes that were broadcast = 6" in repr(nf.backprop(loss))


def test_a_call_of_many_nodes_is_one_step():
    x = nf.variable([1.0, 2.0, 6.0])
    loss = nf.var(x)
    assert nf.backprop(loss).steps[-1].lines == [
        "grad(x) = grad(loss) through var = [-1.33, -0.667, 2]"
    ]


def looped():
    w = nf.variable(2.0)
    total, _ = nf.scan(lambda c, x: (c * w + x, None), nf.constant(1.0), nf.ones(3))
    return nf.cond(total > 0, lambda t: t * t, lambda t: t, total), {}


@pytest.mark.parametrize("build", [mlp, transformer, lambda: rnn(30), looped])
def test_the_last_frame_is_the_picture_with_all_its_gradients(build):
    passes = nf.backprop(*build())
    assert len(passes.steps) < 80
    assert any(text.startswith("grad") for text in texts(passes.svg()))
    assert texts(passes.svg()) == texts(passes.picture.svg)


@pytest.mark.parametrize("name", RULES)
def test_each_written_rule_agrees_with_the_real_one(name):
    nf.set_default_float("float64")
    value, *shares = RULES[name]
    rng = np.random.default_rng(0)
    low = -2 if name in ("relu", "abs") else 0.5
    a, b = (nf.variable(rng.uniform(low, 2, (3, 3))) for _ in range(2))
    if name == "softmax_cross_entropy":
        b = nf.constant([2, 0, 1])
    operands = [a, b] if len(shares) == 2 or name == "softmax_cross_entropy" else [a]
    y = getattr(nf, name)(*operands)
    g = nf.constant(rng.normal(size=y.shape))
    names = {key: getattr(nf, key) for key in nf.ops.__all__} | {"a": a, "b": b, "g": g, "y": y}
    names |= {"one_hot": lambda b: nf.one_hot(b, 3), "len": lambda a: 3, "size": lambda a: 9}
    written = [eval(text, names) for text in (value, *shares)]
    real = [y, *nf.grad(y, operands[: len(shares)], upstream=g)]
    with nf.Session("reference") as reference:
        for ours, theirs in zip(*reference.run([written, real]), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-10)


def test_a_loss_has_to_be_one_fed_scalar():
    x = nf.placeholder((3,))
    with pytest.raises(nf.GraphError, match=r"nf\.sum"):
        nf.backprop(x * 2, {x: [1, 2, 3]})
    with pytest.raises(nf.FeedError, match="x"):
        nf.backprop(nf.sum(x))
    with pytest.raises(nf.GraphError, match="one loss"):
        nf.backprop([micro(), micro()])


def test_names_stay_text():
    passes = nf.backprop(nf.exp(nf.variable(1.0, name="<i>a b")))
    for page in (passes.html(1), passes._repr_html_()):
        assert "<i>" not in page
        assert "exp(&lt;i&gt;a b)" in page


def test_the_steps_reach_the_whole_gradient_of_folded_repeats():
    a, start = nf.variable(0.9, name="a"), nf.variable(2.0, name="start")
    t = start
    for _ in range(40):
        t = t * a + 1
    lines = repr(nf.backprop(t)).splitlines()
    for variable in (a, start):
        last = [line for line in lines if f"grad({variable.label}) " in line][-1]
        assert f"{nf.run(nf.grad(t, variable)):.4g}" in last


def test_the_weights_of_two_layers_are_told_apart():
    encoder, decoder = nf.nn.Dense(1, 1), nf.nn.Dense(1, 1)
    text = repr(nf.backprop(nf.sum(decoder(encoder(nf.ones((1, 1)))))))
    assert "grad(encoder.weight)" in text and "grad(decoder.weight)" in text
