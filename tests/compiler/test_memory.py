"""What keeps a large step small: attention in blocks, `nf.recompute`, and forwarding."""

import numpy as np
import pytest

import nbflow as nf
from nbflow import nn
from nbflow.compiler.tasks import Launch
from tests.compiler.planning import plan_of


def arena(*fetches):
    return plan_of(*fetches).arenas["cpu:0"].nbytes


@pytest.mark.parametrize("causal", [False, True])
def test_the_memory_of_attention_and_its_gradient_is_linear_in_the_length(causal):
    def needed(length):
        x = nf.placeholder((1, 2, length, 16))
        return arena(nf.grad(nf.sum(nf.attention(x, 2 * x, 3 * x, causal=causal) ** 2), x))

    assert needed(16_384) < 4.5 * needed(4096)
    assert needed(16_384) < 2 * 16_384**2 * 4 / 10


def deep_gradients(wrap, rows, depth):
    nf.seed(0)
    blocks = [
        nn.Sequential(
            nn.Dense(32, 256),
            nn.BatchNorm(256),
            nf.tanh,
            nn.Dropout(keep_prob=0.8),
            nn.Dense(256, 32),
        )
        for _ in range(depth)
    ]
    h = x = nf.placeholder((rows, 32))
    for block in blocks:
        h = h + wrap(block)(h)
    return list(nf.optim.SGD().gradients(nf.mean(h**2)).values()), x, blocks


def test_recompute_keeps_only_the_arguments_of_each_call():
    def needed(wrap):
        gradients, x, _ = deep_gradients(wrap, 2048, 12)
        with nf.Session("cpu") as session:
            plan = session.compile(gradients, training=True).plan({x: np.zeros(x.shape)})
        return plan.arenas["cpu:0"].nbytes

    assert needed(nf.recompute) < 0.5 * needed(lambda block: block)


def test_recompute_changes_no_gradient_draw_or_statistic(backend):
    def results(wrap):
        gradients, x, blocks = deep_gradients(wrap, 16, 3)
        with nf.Session(backend) as session:
            got = session.run(gradients, {x: np.sin(np.arange(512)).reshape(16, 32)}, training=True)
            return [*got, session.run(blocks[0][1].running_var)]

    for got, expected in zip(results(nf.recompute), results(lambda block: block), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def test_recompute_works_inside_a_loop_and_to_second_order(session):
    w = nf.variable([0.3, -0.7], "float64")

    def derivatives(wrap):
        cell = wrap(lambda h: nf.tanh(nf.sin(h * w) + w))
        h, _ = nf.scan(lambda h, _: (cell(h), None), cell(w), length=3)
        return nf.grad(nf.sum(h), w), nf.hessian(nf.sum(h), w)

    got, expected = session.run([derivatives(nf.recompute), derivatives(lambda fn: fn)])
    np.testing.assert_allclose(np.vstack(got), np.vstack(expected), rtol=1e-12)


def test_a_normalisation_written_by_hand_stores_only_its_result_and_its_gradient():
    x, g = nf.placeholder((8192, 64)), nf.placeholder((8192, 64))
    y = (x - x.mean(0)) / nf.sqrt(x.var(0) + 1e-5)
    launches = [task for task in plan_of(y, nf.grad(y, x, g)).tasks if isinstance(task, Launch)]
    assert sum(buffer.size == x.size for task in launches for buffer in task.writes) == 2
    assert sum(task.kernel.rows * task.kernel.width == x.size for task in launches) <= 5
