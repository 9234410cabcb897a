"""What only large buffers get: libraries, 16 bits, vectors, forwarding and updates in place."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.compiler.buffers import BFLOAT16
from nbflow.compiler.tasks import LibraryCall
from tests.backends.large_models import MODELS, built, causal, residual

ON_GPU = [pytest.param("gpu", p, marks=pytest.mark.gpu) for p in ("float32", "tf32", "bfloat16")]
ERROR = {"float32": 2e-3, "tf32": 3e-2, "bfloat16": 8e-2}
"""Of a gradient's length. Most of it is from ties and kinks, where rounding changes the winner."""


def distance(got, expected):
    flat = [np.concatenate([np.ravel(part) for part in parts]) for parts in (got, expected)]
    return np.linalg.norm(flat[0] - flat[1]) / np.linalg.norm(flat[1])


def gradients_of(loss):
    return list(nf.optim.SGD().gradients(loss).values())


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("backend", "precision"), [pytest.param("cpu", "float32", marks=pytest.mark.slow), *ON_GPU]
)
def test_gradients_agree_with_the_reference(model, backend, precision):
    loss, feeds = built(model)
    fetches = [loss, *gradients_of(loss)]
    with nf.Session("reference") as plain, nf.Session(backend, precision=precision) as session:
        expected, got, again = (
            s.run(fetches, feeds, training=True) for s in (plain, session, session)
        )
    assert distance(got[:1], expected[:1]) < ERROR[precision] / 20
    assert distance(got[1:], expected[1:]) < ERROR[precision]
    matrices = [(a, b) for a, b in zip(got, expected, strict=True) if b.ndim > 1]
    assert max(distance([a], [b]) for a, b in matrices) < 3 * ERROR[precision]
    assert all(map(np.array_equal, got, again))


@pytest.mark.gpu
@pytest.mark.parametrize("model", [residual, causal])
def test_bfloat16_goes_through_the_libraries_and_keeps_the_variables_wide(model):
    pytest.importorskip("cudnn")
    loss, feeds = built(model)
    with nf.Session("gpu", precision="bfloat16") as session:
        step = session.compile(loss, updates=nf.optim.Adam().updates(loss), training=True)
        plan = step.plan(feeds)
        losses = [step(feeds) for _ in range(10)]
    calls = [task for task in plan.tasks if isinstance(task, LibraryCall)]
    assert {call.inputs[0].buffer.dtype for call in calls if call.function.library == "cuDNN"} == {
        BFLOAT16
    }
    assert BFLOAT16 not in {buffer.dtype for buffer in [*plan.variables.values(), *plan.fetches]}
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("model", [residual, causal])
@pytest.mark.parametrize(("backend", "precision"), ON_GPU)
def test_second_derivatives_work_in_every_precision(model, backend, precision):
    loss, feeds = built(model)
    gradients = nf.optim.SGD().gradients(loss)
    penalty = sum(nf.sum(nf.square(g)) for g in gradients.values())
    fetches = nf.grad(penalty, list(gradients))
    with nf.Session("cpu") as plain, nf.Session(backend, precision=precision) as session:
        expected, got = (s.run(fetches, feeds, training=True) for s in (plain, session))
    assert distance(got, expected) < 2 * ERROR[precision]


def trained(backend, ids, steps=2):
    """A table that is large enough to be updated in place, after some steps of Adam."""
    table, x = (
        nf.variable(np.random.default_rng(0).normal(size=(4099, 64))),
        nf.placeholder((3,), "int64"),
    )
    updates = nf.optim.Adam(0.1).updates(nf.sum(nf.embedding(table, x) ** 2) + nf.mean(table**2))
    with nf.Session(backend) as session:
        step = session.compile([], updates=updates)
        for _ in range(steps):
            step({x: [0, 1, 4098]})
        before = session.run(list(updates))
        with pytest.raises(nf.NbflowError, match="out of range"):
            step({x: ids}), session.synchronize()
        return before, session.run(list(updates)), step.plan({x: ids})


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_an_update_in_place_is_right_and_is_aborted_by_a_failed_check(backend):
    before, after, plan = trained(backend, [0, 1, 5000])
    assert [len(kernel.stores) for kernel in plan.commits[0].kernels] == [3]
    assert all(map(np.array_equal, before, after))
    assert distance(before, trained("reference", [0, 1, 5000])[0]) < 1e-5


@pytest.mark.parametrize("shape", [(2**17 + 1,), (2**17 + 8,), (781, 251)])
def test_an_update_in_place_reaches_each_element_of_a_ragged_end_once(compiled, shape):
    first = np.arange(np.prod(shape), dtype="float32").reshape(shape)
    w = nf.variable(first)
    step = compiled.compile([], updates={w: w + 1})
    step(), step()
    assert step.plan().commits[0].kernels
    np.testing.assert_array_equal(compiled.run(w), first + 2)


def test_a_trainer_keeps_a_large_variable_whose_update_is_not_finite(backend):
    w, x = nf.variable(np.ones((512, 512))), nf.placeholder((512, 512))
    with nf.Session(backend) as session:
        trainer = nf.Trainer(nf.sum(nf.sqrt(w * x)), nf.optim.SGD(0.5), session=session, quiet=True)
        ones, with_zero = np.ones((2, 512, 512))
        with_zero[-1, -1] = 0
        with pytest.raises(nf.NonFiniteError):
            trainer.fit([{x: ones}, {x: with_zero}])
        assert np.all(session.run(w) == 0.75)


@pytest.mark.parametrize(
    ("height", "width", "count", "dtype"),
    [
        (3, 1, 5000, "float32"),
        (257, 12, 4096, "float64"),
        (70_000, 7, 9001, "int64"),
        (1, 4, 4097, "int32"),
    ],
)
def test_many_rows_are_added_in_their_order(session, height, width, count, dtype):
    rng = np.random.default_rng(0)
    table, updates = ((100 * rng.normal(size=(n, width))).astype(dtype) for n in (height, count))
    rows = rng.zipf(1.2, count) % height
    holes = [nf.placeholder(array.shape, array.dtype) for array in (table, rows, updates)]
    got = session.run(
        nf.scatter(*holes, add=True), dict(zip(holes, (table, rows, updates), strict=True))
    )
    np.add.at(table, rows, updates)
    assert np.array_equal(got, table)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_blocks_is_attention(session, causal):
    """2,400 queries are some sections that are loops, and a ragged one."""
    rng = np.random.default_rng(0)
    q, k, v = (nf.variable(rng.normal(size=(2, n, 4)), "float64") for n in (2400, 300, 300))
    mask = rng.random((2, 1, 300)) < 0.5
    allowed = mask & np.tri(2400, 300, dtype=bool) if causal else mask
    weights = nf.exp(q @ nf.swapaxes(k, 1, 2) / 2) * allowed
    plain = weights / nf.maximum(nf.sum(weights, -1, keepdims=True), 1e-30) @ v
    both = nf.attention(q, k, v, mask, causal), plain
    got, expected = session.run([[y, *nf.grad(nf.sum(nf.sin(y)), [q, k, v])] for y in both])
    assert distance(got, expected) < 1e-10


@pytest.mark.parametrize("padding", ["same", [(0, 2), (1, 0)]])
@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_large_3x3_convolution_and_its_gradients_keep_five_digits(backend, padding):
    rng = np.random.default_rng(0)
    x, w = (nf.variable(rng.normal(size=shape)) for shape in ((20, 64, 15, 18), (72, 64, 3, 3)))
    y = nf.conv2d(x, w, padding=padding)
    fetches = [y, *nf.grad(y, [x, w], rng.normal(size=y.shape))]
    with nf.Session("reference") as plain, nf.Session(backend) as session:
        for got, expected in zip(session.run(fetches), plain.run(fetches), strict=True):
            assert distance([got], [expected]) < 5e-6
        work = sum(task.work for task in session.compile(y).plan({}).tasks)
        direct = nf.conv2d(nf.cast(x, "float64"), nf.cast(w, "float64"), padding=padding)
        assert work < 0.6 * sum(task.work for task in session.compile(direct).plan({}).tasks)
