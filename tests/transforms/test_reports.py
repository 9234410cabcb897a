"""Mistakes around derivatives and loops that would otherwise pass without a word."""

import sys

import numpy as np
import pytest

import nbflow as nf
from nbflow import nn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

USES = {
    "grad": nf.grad,
    "jacobian": nf.jacobian,
    "hessian": nf.hessian,
    "hvp": lambda y, x: nf.hvp(y, x, nf.ones_like(x)),
    "jvp": lambda y, x: nf.jvp(y, x, nf.ones_like(x)),
    "substitute": lambda y, x: nf.substitute(y, {x: 0}),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_fresh_slice_or_a_second_call_is_reported(use):
    w, layer = nf.variable(np.ones((2, 2))), nn.Dense(2, 2)
    y = nf.sum(layer(w) ** 2)
    for fresh in (w[0], w.T, w[[1]], layer(w)):
        with pytest.warns(UserWarning, match="not computed from that tensor"):
            use(y, fresh)
    with pytest.warns(UserWarning, match="not computed from that tensor"):
        use(w[0, 0] ** 2, w[0, 0])


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_tensor_that_is_plainly_unused_is_not_reported(use):
    w = nf.variable([1.0, 2.0])
    used, unused = nf.split(w, 2)
    stopped = nf.exp(used)
    y = nf.sum(used**2 + nf.stop_gradient(stopped))
    for x in (unused, nf.sin(w), nf.variable(1.0), stopped):
        assert np.isfinite(nf.run(use(y, x))).all()


def test_a_loop_warns_only_when_it_runs_out_of_steps(session):
    start = nf.placeholder(("n",))

    def count(n, **options):
        return nf.while_loop(lambda n: n < 5, lambda n: n + 1, n, max_steps=5, **options)

    ends = nf.vmap(count)(start)
    assert session.run(ends, {start: [0, 3]}).tolist() == [5, 5]
    assert session.run(count(start[0], warn=False), {start: [-1]}) == 4
    with pytest.warns(UserWarning, match=r"(?s)max_steps=5 .*test_reports.py"):
        assert session.run(ends, {start: [3, -1]}).tolist() == [5, 4]


def test_the_last_look_at_the_condition_cannot_fail_the_step(session):
    values = nf.constant([1.0, 1.0])
    end = nf.while_loop(lambda i: (i < 2) & (values[i] > 0), lambda i: i + 1, 0, max_steps=2)
    assert session.run(end) == 2


@pytest.mark.parametrize("rule", [lambda g, z: z, lambda g, z: abs(g) * z, lambda g, z: g * g * z])
def test_the_checker_finds_a_rule_that_misuses_its_incoming_gradient(rule):
    half_square = nf.custom_gradient(lambda z: (nf.sum(z * z) / 2, lambda g: rule(g, z)))
    with pytest.raises(nf.GradientError, match="incoming gradient is multiplied by -2"):
        nf.check_gradients(half_square, [0.5, -2.0])


def test_the_checker_takes_float32_layers():
    rows = np.random.default_rng(0).normal(size=(2, 2, 2)).astype("float32")
    lstm = nn.LSTM(2, 1)
    nf.check_gradients(nn.Sequential(nn.BatchNorm(2), nn.Dropout(keep_prob=0.7), lstm), rows)
    nf.check_gradients(nn.Embedding(3, 2), np.array([0, 2, 2]))
    assert (lstm.variables().popitem()[1].dtype, nf.constant(1.0).dtype) == ("float32", "float32")


def test_the_checker_finds_a_wrong_gradient_of_a_weight():
    scaled = nf.custom_gradient(lambda x, w: (x * w, lambda g: (g * w, g * x * 1.001)))
    gain = nf.variable([1.0, 2.0], name="gain")
    with pytest.raises(nf.GradientError, match=r"the variable gain, element \[0\]"):
        nf.check_gradients(lambda x: scaled(x, gain), [3.0, 4.0])


def test_autoreload_updates_users_ops(tmp_path, monkeypatch):
    autoreload = pytest.importorskip("IPython.extensions.autoreload")
    source = """import nbflow as nf
custom = nf.custom_gradient(lambda x: (x * {0}, lambda g: g))
in_numpy = nf.numpy_op("scale", lambda x: x * {0})
"""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_ops.py").write_text(source.format(2))
    module = __import__("edited_ops")
    try:
        held = [module.custom, module.in_numpy]
        (tmp_path / "edited_ops.py").write_text(source.format(30))
        autoreload.superreload(module)
    finally:
        del sys.modules["edited_ops"]
    assert nf.run([op(1.0) for op in held]) == [30, 30]
