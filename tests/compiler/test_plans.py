import itertools

import numpy as np

import nbflow as nf
from nbflow.compiler.tasks import Launch, Repeat, Transfer
from tests.compiler.planning import plan_of


def layers(depth):
    h, weights = nf.placeholder((256, 64)), [nf.variable(np.eye(64)) for _ in range(depth)]
    for weight in weights:
        h = nf.tanh(h @ weight)
    return h, weights


def test_the_memory_of_a_forward_pass_does_not_grow_with_its_depth():
    shallow, deep = (plan_of(layers(depth)[0]).arenas["cpu:0"].nbytes for depth in (3, 30))
    assert deep == shallow


def test_buffers_that_are_alive_together_do_not_overlap():
    y, weights = layers(6)
    plan = plan_of(*nf.grad(nf.sum(y), weights))
    offsets, lives = plan.arenas["cpu:0"].offsets, {}
    for time, task in enumerate(plan.tasks):
        for buffer in set(task.reads + task.writes) & offsets.keys():
            lives.setdefault(buffer, []).append(time)
    for buffer in plan.fetches:
        lives[buffer].append(len(plan.tasks))
    together = [
        sorted((a, b), key=offsets.get)
        for a, b in itertools.combinations(lives, 2)
        if lives[a][0] <= lives[b][-1] and lives[b][0] <= lives[a][-1]
    ]
    assert together
    assert all(offsets[low] + low.nbytes <= offsets[high] for low, high in together)


def test_a_value_crosses_to_a_device_once_however_many_read_it_there():
    h = nf.exp(nf.placeholder((8, 8)))
    with nf.device("cpu:1"):
        fetches = h @ h, nf.sum(h, axis=0)
    tasks = plan_of(*fetches, devices=("cpu:0", "cpu:1")).tasks
    assert sum(isinstance(task, Transfer) for task in tasks) == 1
    local = [task for task in tasks if not isinstance(task, Transfer)]
    assert all(buffer.device == task.device for task in local for buffer in task.reads)


def test_a_device_begins_its_share_of_a_sum_without_the_others():
    x, y = nf.placeholder((64, 8)), nf.placeholder((64, 8))
    with nf.device("cpu:1"):
        theirs = y.T @ y, nf.sum(y, axis=0)
    totals = x.T @ x + theirs[0], nf.sum(x, axis=0) + theirs[1]
    tasks = [t for t in plan_of(*totals, devices=("cpu:0", "cpu:1")).tasks if t.device == "cpu:0"]
    arrival = next(at for at, task in enumerate(tasks) if isinstance(task, Transfer))
    assert [bool(task.kernel.inner) for task in tasks[:arrival]] == [True, True]


def test_work_that_is_the_same_at_every_turn_leaves_the_loop():
    w, xs = nf.placeholder((4, 4)), nf.placeholder((9, 4))
    last, _ = nf.scan(lambda h, x: (h @ nf.exp(w) + x, None), nf.zeros(4), xs)
    (loop,) = [task for task in plan_of(last).tasks if isinstance(task, Repeat)]
    inside = [
        code.op for task in loop.body if isinstance(task, Launch) for code in task.kernel.code
    ]
    assert "reduce" in inside
    assert "exp" not in inside


def gelu_gradients(depth):
    rng = np.random.default_rng(0)
    h = x = nf.placeholder((2048, 128))
    weights = [nf.variable(rng.normal(size=(128, 128)) / 8) for _ in range(depth)]
    for weight in weights:
        h = nf.gelu(h @ weight)
    return nf.grad(nf.mean(h * h), weights), {x: rng.normal(size=x.shape)}


def test_a_gelu_layer_keeps_one_value_for_the_backward_pass_and_not_two():
    shallow, deep = (plan_of(*gelu_gradients(n)[0]).arenas["cpu:0"].nbytes for n in (10, 20))
    assert (deep - shallow) / 10 < 1.5 * 2048 * 128 * 4


def test_values_that_are_computed_again_give_the_same_gradients(session):
    gradients, feeds = gelu_gradients(8)
    exact = nf.Session("reference").run(gradients, feeds)
    for result, expected in zip(session.run(gradients, feeds), exact, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4 * abs(expected).max())
