"""Each check passes a right answer, and says what it saw in a wrong one."""

import numpy as np
import pytest

import nbflow as nf
from nbflow import nn
from nbflow.testing import homework as hw

ROWS = np.random.default_rng(0).normal(size=(4, 4))


def fails(text):
    return pytest.raises(hw.CheckError, match=text)


@pytest.mark.parametrize(
    ("answer", "explanation"),
    [
        (lambda x: x[0], r"shape \(4,\), and needs \(4, 4\)"),
        (lambda x: -x, "sign is reversed"),
        (lambda x: x.T, "12 of 16 elements are wrong, first .0, 1.. .* wrong places"),
        (lambda x: x / 4, "too small by the same factor"),
        (lambda x: x + 1, "too high"),
        (lambda x: nf.sqrt(x), "NaN or infinity"),
        (lambda x: None, "NoneType, not a tensor"),
        (lambda x: (x, x), "has to be one tensor"),
    ],
)
def test_wrong_values_are_explained(answer, explanation):
    with fails(explanation):
        hw.check_values(answer, ROWS, ROWS)


def test_a_pass_suits_nbgrader_and_a_failure_has_the_hint(capsys):
    assert hw.check_values(lambda x: 1 / (1 + nf.exp(-x)), [0, 1], [-1e3, 1e3]) is None
    assert capsys.readouterr() == ("Passed: the values are right.\n", "")
    with fails("^The value is wrong. It is too low.\nHint: Count again.$"):
        hw.check_values(lambda: 3, 4, hint="Count again.")


def test_a_ruled_out_op_is_found_inside_an_op_of_the_same_name():
    def made_with(forward):
        def sigmoid(x):
            return forward(x), lambda g: g

        return nf.custom_gradient(sigmoid)(nf.placeholder((2,)))

    hw.check_ops(made_with(nf.exp), uses="exp", avoids="sigmoid")
    with fails("uses sigmoid"):
        hw.check_ops(made_with(nf.sigmoid), avoids=["sigmoid"])
    with fails("has no tanh"):
        hw.check_ops(made_with(nf.exp), uses=["tanh"])
    with pytest.raises(nf.GraphError, match="No op is called 'sigmod'"):
        hw.check_ops(made_with(nf.exp), avoids=["sigmod"])


def test_a_gradient_has_to_be_right_and_written_by_hand():
    def square(rule):
        return nf.custom_gradient(lambda x: (x * x, lambda g: rule(x, g)))

    scaled = nf.custom_gradient(lambda x, by: (x * by, lambda g: (g * by, None)))
    hw.check_backward(lambda x: scaled(x, ROWS), ROWS)
    with fails("finite differences give"):
        hw.check_backward(square(lambda x, g: g * x), ROWS)
    with fails("calls nf.grad"):
        hw.check_backward(square(lambda x, g: nf.grad(x * x, x, g)), ROWS)
    with fails("no gradient of its own"):
        hw.check_backward(nf.square, ROWS)


def test_a_leak_from_the_future_is_found_without_a_gradient():
    hw.check_causal(lambda x: nf.cumsum(x, axis=0), ROWS, axis=0)
    with fails("Output 0 changes with the later input 3"):
        hw.check_causal(lambda x: nf.cumsum(x, axis=1) + nf.stop_gradient(x[:, 3:]), ROWS)
    with fails("Output 1 does not change with the input 0"):
        hw.check_causal(nf.tanh, ROWS)
    with fails("NaN"):
        hw.check_causal(nf.log, ROWS)


@pytest.mark.parametrize(("std", "explanation"), [(1e-3, "fades"), (100, "blows up")])
def test_the_layer_that_spoils_the_signal_is_named(std, explanation):
    x = nf.placeholder((4, 4))
    net = nn.Sequential(nn.LayerNorm(4), nn.Dense(4, 4, init=nn.normal(std)))
    with fails(f"{explanation}: after layers.1"):
        hw.check_activations(net(x), {x: ROWS})


def test_weights_that_no_gradient_reaches_are_named():
    x, net = nf.placeholder((4, 4)), nn.Sequential(nn.Dense(4, 4), nn.Dense(4, 4))
    with fails("No path leads from layers.0.weight, layers.0.bias"):
        hw.check_gradient_flow(nf.sum(net[1](x)), net, {x: ROWS})
    with fails("dies before it reaches layers.0"):
        hw.check_gradient_flow(nf.sum(net[1](nf.stop_gradient(net[0](x)))), net, {x: ROWS})
    with fails("NaN"):
        hw.check_gradient_flow(nf.sum(nf.sqrt(-nf.abs(net(x)))), net, {x: ROWS})


def test_a_score_is_taken_at_the_trained_weights_and_nan_fails():
    score = nf.variable(0.0)
    with fails("The score is 0, and has to reach 0.9"):
        hw.check_score(score, {}, at_least=0.9)
    nf.default_session().assign(score, 1)
    hw.check_score(score, {}, at_least=0.9)
    with fails("nan"):
        hw.check_score(nf.log(-score), {}, at_least=0.9)
