"""Steps whose sizes change: few compilations, the results of `reference`, and flat memory."""

import json
import warnings

import numpy as np
import pytest

import nbflow as nf
from nbflow import nn
from nbflow.compiler.padding import bounds, estimates
from nbflow.runtime.feeds.conversion import bind_sizes
from nbflow.runtime.memory import eviction
from nbflow.runtime.size_history import FitHistory

pytestmark = pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


@pytest.fixture
def small_bounds(monkeypatch):
    """The bounds are 4, 8, 16 and so on."""
    monkeypatch.setattr(bounds, "_LARGEST_SHARED", 4)
    monkeypatch.setattr(bounds, "_FINER", ())


@pytest.fixture
def waste_by_rows(monkeypatch):
    """Each padded row wastes 1/1024 of a compilation in a run."""

    def waste(self, sizes, bounds):
        return (bounds["n"] - sizes["n"]) / 1024

    monkeypatch.setattr(bounds.PaddedStep, "waste", waste)


def bound_of(step, x, n):
    return step.prepare({x: np.ones((1, n))})[2].bounds["n"]


def with_limit(backend, megabytes):
    limit = nf.VirtualDevices([megabytes])
    if backend == "cpu":
        return nf.DeviceConfig(cpu=limit)
    return nf.DeviceConfig(gpus=[limit], visible_gpus=[0])


def rows(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def dense_with_batch_norm():
    x = nf.placeholder(("n", 3))
    h = nf.dropout(nf.tanh(nn.BatchNorm(4)(nn.Dense(3, 4)(x))), keep_prob=0.7)
    return x, nf.softmax(h, 0) * nf.mean(h / nf.norm(x, 1, keepdims=True))


def sequences():
    x = nf.placeholder((2, "n", 3))
    h = nf.dropout(nn.Dense(3, 4)(x.reshape((-1, 3))).reshape((2, x.shape[1], 4)), keep_prob=0.7)
    return x, nf.attention(h, h, h) + nf.attention(h, h, h, causal=True)


def recurrence():
    x, cell = nf.placeholder(("n", 3)), nn.Dense(3, 3)
    last, ys = nf.scan(lambda h, row: (nf.tanh(cell(h) + row), h), nf.ones(3), x)
    return x, ys + last


def convolution():
    x = nf.placeholder((2, 2, "n"))
    h = nf.conv1d(nf.exp(x), nf.variable(rows(3, 2, 3) / 4), padding=1)
    return x, nf.max_pool1d(
        nf.conv1d(h, nf.variable(rows(2, 3, 3) / 4), stride=2, padding=1), 3, 1, 1
    )


@pytest.mark.parametrize("model", [dense_with_batch_norm, sequences, recurrence, convolution])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's own, about empty means
def test_training_equals_the_reference_either_side_of_each_bound(
    session, model, compiled, small_bounds
):
    x, y = model()
    loss = nf.sum(nf.sin(y))
    updates = nf.optim.SGD(0.01).updates(loss)
    reference = nf.Session("reference")
    steps = [s.compile([y, loss], updates=updates, training=True) for s in (session, reference)]
    for n in (6, 3, 4, 5, 7, 8, 2, 6, 1, 0):
        feeds = {x: rows(*(n if dim == "n" else dim for dim in x.shape))}
        try:
            wanted = steps[1](feeds)
        except nf.NbflowError as error:
            assert n < 2
            with pytest.raises(type(error)):
                steps[0](feeds)
            continue
        for mine, theirs in zip(steps[0](feeds), wanted, strict=True):
            np.testing.assert_allclose(mine, theirs, rtol=2e-4, atol=2e-5, strict=True)
    for mine, theirs in zip(session.read(updates), reference.read(updates), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=2e-4, atol=2e-5)
    assert [shape[x.shape.index("n")] for shape in compiled if all(shape)] == [6, 4, 8]


def test_ten_thousand_shapes_take_few_plans_and_flat_memory(backend, compiled):
    x, y = nf.placeholder(("n", 4)), nf.placeholder(("m",))
    with nf.Session(backend) as session:
        step = session.compile(nf.sum(x) - nf.sum(y))
        ones, charged = np.ones((100, 4), "float32"), set()
        for n in range(100, 0, -1):
            for m in range(1, 101):
                assert step({x: ones[:n], y: ones[:m, 0]}) == 4 * n - m
            charged.add(session.devices[0].cached_bytes)
    assert len(compiled) <= 3 and len(charged) <= 2


def test_an_empty_feed_leaves_the_other_dims_padded(session, compiled):
    x, cache = nf.placeholder(("n",)), nf.placeholder(("m",))
    step = session.compile(nf.mean(nf.concatenate([cache, x])))
    for n in range(1, 20):
        m = 0 if n % 2 else n
        assert step({x: np.full(n, 3.0), cache: np.ones(m)}) == pytest.approx(2 if m else 3)
    assert len(compiled) == 3


def test_the_plans_of_a_step_share_their_temporaries(session, small_bounds):
    x = nf.placeholder(("n", 1))
    wide = nf.tanh(x @ nf.ones((1, 512))) @ nf.ones((512, 512))
    step, device = session.compile(nf.sum(wide @ wide.T)), session.devices[0]
    step({x: rows(64, 1)})
    alone = device.cached_bytes
    assert step.prepare({x: rows(30, 1)})[2].bounds == {"n": 64}  # a short batch, until n varies
    results = [step({x: rows(n, 1)}) for n in (9, 30, 9, 30)]
    assert [step.prepare({x: rows(n, 1)})[2].bounds["n"] for n in (9, 30)] == [16, 32]
    assert results[:2] == results[2:] and device.cached_bytes < 1.1 * alone


@pytest.mark.usefixtures("small_bounds", "waste_by_rows")
@pytest.mark.parametrize(("lent", "calls", "runs"), [(32, 256, 64), (64, 1, 3), (256, 1, 0)])
def test_a_larger_plan_is_borrowed_until_that_has_wasted_enough(session, lent, calls, runs):
    """That is a whole compilation, or in a step's first calls an eighth of one."""
    x = nf.placeholder((1, "n"))
    step = session.compile(nf.mean(x))
    step({x: np.ones((1, 3))})
    assert {bound_of(step, x, lent - n % 16) for n in range(calls)} == {lent}
    found = [bound_of(step, x, 9 + n % 8) for n in range(70)]
    assert found[:runs] == [lent] * runs and set(found[runs:]) == {16}


@pytest.mark.usefixtures("small_bounds")
def test_a_borrowed_plan_gives_the_true_result_but_a_fit_borrows_none(session, compiled):
    x = nf.placeholder((1, "n"))
    for in_fit in False, True:
        step = session.compile(nf.mean(x))
        step.sizes = FitHistory([x], short=False) if in_fit else step.sizes
        for n in 3, 60, 9, 2:
            assert step({x: [np.arange(n)]}) == pytest.approx((n - 1) / 2)
    assert [n for _, n in compiled] == [3, 64, 3, 64, 16, 4]


@pytest.mark.usefixtures("small_bounds")
@pytest.mark.parametrize(
    ("megabytes", "bounds"), [(16, [512]), (1, [512, 64]), (0.25, [512, 300, 64])]
)
def test_a_plan_that_takes_much_of_the_memory_is_not_lent(backend, compiled, megabytes, bounds):
    x = nf.placeholder((100, "n"))
    with nf.Session(backend, with_limit(backend, megabytes)) as session:
        step = session.compile(-x)
        for n in 5, 300, 40:
            np.testing.assert_array_equal(step({x: rows(100, n)}), -rows(100, n))
    assert [n for _, n in compiled[1:]] == bounds


@pytest.mark.usefixtures("small_bounds")
def test_one_warning_says_that_two_steps_push_out_each_others_plans(backend):
    x = nf.placeholder((100, "n"))
    with nf.Session(backend, with_limit(backend, 0.5)) as session:
        steps = [session.compile(y) for y in (-x, x + 1)]
        with pytest.warns(UserWarning, match="no room to keep its plans for each n") as caught:
            for n in 5, *range(300, 320):
                for step in steps:
                    step({x: rows(100, n)})
    assert len(caught) == len(steps)


def test_a_bound_that_does_not_fit_gives_way_to_an_exact_plan(backend, compiled):
    x = nf.placeholder(("n", 100))
    with nf.Session(backend, with_limit(backend, 1)) as session:
        step = session.compile(-x)
        for n in (5, 1290):
            np.testing.assert_array_equal(step({x: rows(n, 100)}), -rows(n, 100))
        assert compiled[-1] == (1290, 100) and session.devices[0].peak_bytes <= 2**20


def test_sizes_that_repeat_get_an_exact_plan_but_a_rare_short_batch_does_not(session, compiled):
    x = nf.placeholder(("n",))
    step = session.compile(nf.mean(x))
    for _ in range(20):
        for n in [20] * 10 + [3]:
            step({x: rows(n)})
    assert compiled == [(20,)]
    for n in [7] * 9 + [20, 11] * 60:
        step({x: rows(n)})
    assert compiled[2:] == [(7,), (11,)]


def test_a_narrow_range_of_cheap_sizes_stays_padded_for_long(session, compiled):
    x = nf.placeholder((2, "n"))
    step = session.compile(nf.mean(x))
    for laps, plans in (250, 2), (10, 3):
        for n in [20, 21, 22, 23] * laps:
            step({x: rows(2, n)})
        assert len(compiled) == plans
    assert compiled[2] == (2, 21)


def test_the_shared_bound_is_larger_if_the_first_size_came_near_it(session):
    def bound(first):
        x = nf.placeholder((8, "time", 64))
        step = session.compile(nf.attention(x, x, x))
        *_, padding = [step.prepare({x: np.ones((8, n, 64))})[2] for n in (first, 1)]
        return padding.bounds["time"]

    assert bound(bound(2)) == 2 * bound(2)


@pytest.mark.parametrize("dim", ["batch", None])
@pytest.mark.parametrize("way", ["compile", "run"])
@pytest.mark.parametrize("trains", [True, False])
def test_a_short_last_batch_in_a_loop_needs_no_plan_of_its_own(session, compiled, dim, way, trains):
    x, y = nf.placeholder((dim, 3)), nf.placeholder((dim,), "int64")
    logits = nn.BatchNorm(4)(nn.Dense(3, 4)(x))
    loss = nf.softmax_cross_entropy(logits, y)
    updates = nf.optim.SGD(0.1).updates(loss) if trains else None
    options, reference = {"updates": updates, "training": bool(updates)}, nf.Session("reference")
    step = session.compile([logits, loss], **options)
    for n in [16, 16, 5] * 30:
        feeds = {x: rows(n, 3), y: np.arange(n) % 4}
        found = session.run([logits, loss], feeds, **options) if way == "run" else step(feeds)
        wanted = reference.run([logits, loss], feeds, **options)
        for mine, theirs in zip(found, wanted, strict=True):
            np.testing.assert_allclose(mine, theirs, rtol=1e-3, atol=1e-4, strict=True)
    assert compiled == [(16, 3)]


def test_picking_from_each_row_does_not_cost_a_short_batch_a_plan(session, compiled):
    x, y = nf.placeholder(("batch", 3)), nf.placeholder(("batch",), "int64")
    picked = nf.mean(x[nf.arange(x.shape[0]), y])
    for n in 16, 5, 16:
        data, ids = rows(n, 3), np.arange(n) % 3
        wanted = pytest.approx(data[np.arange(n), ids].mean(), abs=1e-6)
        assert session.run(picked, {x: data, y: ids}) == wanted
    assert compiled == [(16, 3)]


def test_a_batch_is_masked_beside_other_leading_dims_and_when_it_is_shuffled(session, compiled):
    x, weights, other = (nf.placeholder(shape) for shape in [("batch", 3), (None, 1), (None,)])
    mixed = nf.mean(x * x[nf.argsort(x[:, 0])] * weights) + nf.sum(other)
    reference = nf.Session("reference")
    for n in 16, 5, 16:
        feeds = {x: rows(n, 3), weights: rows(n, 1), other: rows(7)}
        np.testing.assert_allclose(session.run(mixed, feeds), reference.run(mixed, feeds), 1e-5)
    assert compiled == [(16, 3)]


def time_major(dim="batch"):
    tokens, table = nf.placeholder((4, dim), "int64"), nf.variable(rows(5, 3))
    first = nf.zeros((tokens.shape[1], 3))
    _, hs = nf.scan(lambda h, x: (nf.tanh(h + x),) * 2, first, table[tokens])
    loss = nf.softmax_cross_entropy(hs.reshape((-1, 3)) @ table.T, tokens.reshape((-1,)))
    return loss, lambda n: {tokens: np.arange(4 * n).reshape(4, n) % 5}


def time_major_without_a_name():
    return time_major(None)


def in_columns():
    x, y = nf.placeholder((3, None)), nf.placeholder((2, None))
    loss = nf.mean((nf.variable(rows(2, 3)) @ x - y) ** 2)
    return loss, lambda n: {x: rows(3, n), y: rows(2, n)}


def in_columns_with_labels():
    x, y = nf.placeholder((3, None)), nf.placeholder((None,), "int64")
    loss = nf.softmax_cross_entropy((nf.variable(rows(2, 3)) @ x).T, y)
    return loss, lambda n: {x: rows(3, n), y: np.arange(n) % 2}


def as_many_steps_as_examples():
    x, y = nf.placeholder((None, "batch")), nf.placeholder((2, None))
    last, _ = nf.scan(lambda h, row: (nf.tanh(h + row),) * 2, x[0] * nf.variable(1.0), x)
    return nf.mean(last * y), lambda n: {x: rows(16, n), y: rows(2, n)}


def time_major_of_any_length():
    x, y = nf.placeholder((None, None, 3)), nf.placeholder((None, 3))
    first = nf.zeros((x.shape[1], 3)) + nf.variable(rows(3))
    last, _ = nf.scan(lambda h, row: (nf.tanh(h + row), None), first, x)
    return nf.mean(last * y), lambda n: {x: rows(6, n, 3), y: rows(n, 3)}


def beside_a_fed_table():
    x, table = nf.placeholder((None, 3)), nf.placeholder((None, 2))
    loss = nf.mean(nf.logsumexp(nn.Dense(3, 2)(x) @ table.T, 1))
    return loss, lambda n: {x: rows(n, 3), table: rows(7, 2)}


def paired_by_ids(dim="batch"):
    x, partners = nf.placeholder((dim, 3)), nf.placeholder((dim,), "int64")
    h = nn.Dense(3, 2)(x)
    return nf.mean(h * h[partners]), lambda n: {x: rows(n, 3), partners: -np.arange(n)}


def paired_without_a_name():
    return paired_by_ids(None)


@pytest.mark.parametrize(
    "model",
    [
        time_major,
        time_major_without_a_name,
        in_columns,
        in_columns_with_labels,
        as_many_steps_as_examples,
        time_major_of_any_length,
        beside_a_fed_table,
        paired_by_ids,
        paired_without_a_name,
    ],
)
def test_a_short_batch_that_is_not_plain_rows_needs_no_plan_either(session, compiled, model):
    loss, feeds = model()
    updates = nf.optim.SGD(0.5).updates(loss)
    step, reference = (s.compile(loss, updates=updates) for s in (session, nf.Session("reference")))
    for n in [16, 5] * 3:
        assert step(feeds(n)) == pytest.approx(reference(feeds(n)), rel=1e-4)
    assert len(compiled) == 1


@pytest.mark.parametrize("model", [time_major, time_major_without_a_name])
def test_nor_does_a_fit_over_time_major_batches_need_one(session, compiled, model):
    loss, feeds = model()
    nf.Trainer(loss, nf.optim.SGD(0.1), session=session).fit([feeds(n) for n in (16, 16, 5)])
    assert {shape for shape in compiled if shape} == {(4, 16)}


def test_a_smaller_size_that_is_no_mere_last_batch_gets_an_exact_plan(session, compiled):
    x = nf.placeholder(("batch",))
    for sizes in [64] + [2] * 9, [64, 2] * 257:
        step = session.compile(nf.mean(x))
        for n in sizes:
            assert step({x: np.full(n, 3)}) == 3
    assert compiled == [(64,), (2,)] * 2


def test_a_few_rows_do_not_run_at_the_size_of_a_step_that_takes_long(session):
    x = nf.placeholder(("n",))
    step = session.compile(nf.sum(nf.sin(x[:, None] + x), 1))
    bounds = [step.prepare({x: np.ones(n)})[2].bounds["n"] for n in (1_000_000, 3)]
    assert bounds[0] == 1_000_000 and bounds[1] <= 4096


def test_only_rows_are_masked_from_the_start(session):
    x, ids = nf.placeholder(("n", 3)), nf.placeholder(("m",), "int64")

    def masked(y, feeds):
        return session.compile(y).prepare(feeds)[2] is not None

    assert masked(nf.sum(x), {x: rows(5, 3)})
    assert masked(nf.scan(lambda h, row: (h + row, h), nf.ones(3), x)[0], {x: rows(5, 3)})
    tokens, weights = nf.placeholder((2, None), "int64"), nf.placeholder((2, None))
    assert not masked(nf.sum(weights * tokens), {tokens: [[0], [1]], weights: rows(2, 1)})
    assert masked(x[ids], {x: rows(5, 3), ids: np.arange(5)})
    assert not masked(nf.sum(x) + nf.sum(nf.cast(ids, "float32")), {x: rows(5, 3), ids: [1, 2]})


def test_bits_do_not_depend_on_what_is_cached(backend):
    x, w = nf.placeholder(("n", 30)), nf.variable(rows(30, 30))
    y = nf.mean(nf.tanh(x @ w) ** 2, 0)

    def results(forget):
        with nf.Session(backend) as session:
            step = session.compile(y)
            return [(step({x: rows(n, 30)}), forget(session))[0] for n in (90, 70, 90, 33, 70)]

    np.testing.assert_array_equal(results(nf.Session.release), results(lambda session: None))


def test_a_fits_short_batch_shares_the_plan_and_its_history_can_be_saved(session, compiled):
    x = nf.placeholder((None, None))
    step = session.compile(nf.mean(x))
    step.sizes = FitHistory([x], short=True)
    for n in (8, 8, 5, 8, 5):
        assert step({x: np.full((n, 3), 2)}) == 2
    assert compiled == [(8, 3)]
    step({x: rows(8, 4)})
    other = nf.placeholder((None, None))
    again = FitHistory([other], short=True, saved=json.loads(json.dumps(step.sizes.saved())))

    def choice(history, fed, shape):
        padded = history.padding(bind_sizes([fed], [shape]))
        return [padded.get(dim.symbol, "exact") for dim in fed.shape]

    shapes = (5, 3), (8, 9), (6, 3), (8, 3)
    wanted = [[8, "exact"], [8, None], [None, None], [8, "exact"]]
    assert [choice(step.sizes, x, shape) for shape in shapes] == wanted
    assert [choice(again, other, shape) for shape in shapes] == wanted


def test_the_padding_trips_no_check_and_true_elements_still_do(session):
    x, ids = nf.placeholder(("n",)), nf.placeholder(("m",), "int64")
    step = session.compile([x[ids - 50], nf.constant([1.0, 2.0, 3.0])[ids - 50]])
    for n, given in (3, [50]), (4, [52, 49]), (2, [51, 48, 50]):
        picked, _ = step({x: np.arange(n), ids: given})
        assert picked.tolist() == np.arange(n)[np.array(given) - 50].tolist()
    with pytest.raises(IndexError, match=r"(?s)index 2 .* size 2\..*from -2 to 1\."):
        step({x: np.arange(2), ids: [50, 52]})
    with pytest.raises(IndexError, match=r"index 3 .* size 3"):
        step({x: np.arange(9), ids: [50, 53]})


def test_a_failed_check_among_queued_steps_of_several_sizes_gives_no_size(session, monkeypatch):
    monkeypatch.setattr(session.devices[0].backend, "asynchronous", True)
    x, ids = nf.placeholder((1, None)), nf.placeholder((), "int64")
    step = session.compile([], updates={nf.variable(0.0): x[0, ids]})
    with pytest.raises(IndexError, match=r"index 4 .* the size that was fed"):
        for n in 9, 8, 7, 3, 6:
            step({x: np.ones((1, n)), ids: 4})
        session.synchronize()


def test_sizes_that_fit_only_once_padded_are_refused(session):
    a, b = nf.placeholder(("n",)), nf.placeholder(("m",))
    step = session.compile([a + b, a[2]])
    for n in (9, 5):
        assert step({a: np.ones(n), b: np.ones(n)})[0].tolist() == [2] * n
    with pytest.raises(nf.ShapeError, match=r"\(5,\) and b is \(6,\)"):
        step({a: np.ones(5), b: np.ones(6)})
    with pytest.raises(nf.ShapeError, match="must fit"):
        step({a: np.ones(2), b: np.ones(2)})


def test_a_table_of_positions_caps_the_bound(session, compiled):
    x = nf.placeholder(("time",))
    step = session.compile(nf.mean(x + nf.constant(np.arange(50.0))[: x.shape[0]]))
    for n in range(1, 51):
        assert step({x: np.zeros(n)}) == pytest.approx((n - 1) / 2)
    assert compiled == [(1,), (50,)]
    with pytest.raises(nf.ShapeError):
        step({x: np.zeros(51)})


def test_resident_feeds_and_submitted_steps_are_padded_too(session, compiled):
    x = nf.placeholder(("n", "m"))
    step, arrays = session.compile(x / nf.sum(x * x)), [rows(n, n + 1) for n in range(1, 6)]
    futures = [step.submit({x: session.put(array)}) for array in arrays]
    for future, array in zip(futures, arrays, strict=True):
        np.testing.assert_allclose(future.result(), array / np.sum(array**2), rtol=1e-5)
    assert len(compiled) == 2


def test_numpy_code_sees_only_the_true_elements(session, compiled):
    x, shapes = nf.placeholder(("n", 2)), []
    double = nf.numpy_op("double", lambda a: shapes.append(a.shape) or 2 * a)
    step = session.compile(nf.sort(double(x), 0))
    for n in range(1, 6):
        np.testing.assert_array_equal(step({x: rows(n, 2)}), np.sort(2 * rows(n, 2), 0))
    assert shapes == [(n, 2) for n in range(1, 6)] and len(compiled) == 2


def test_sizes_that_go_together_are_padded_together(session, compiled):
    past, new, mask = (nf.placeholder((dim,)) for dim in ("past", "new", "total"))
    step = session.compile(nf.mean(nf.concatenate([past, new]) * mask))
    for before, added in [(0, 5), *((n, 1) for n in range(5, 20))]:
        feeds = {past: np.zeros(before), new: np.ones(added), mask: np.ones(before + added)}
        assert step(feeds) == pytest.approx(added / (before + added))
    assert len(compiled) == 2


def test_one_warning_names_the_dim_and_the_op_that_keep_a_step_compiling(session):
    x = nf.placeholder(("length",))
    step = session.compile(nf.sum(nf.constant(np.ones(20))[x.shape[0] :]))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for n in range(1, 13):
            assert step({x: np.ones(n)}) == 20 - n
            assert n > 4 or not seen
    (message,) = (str(warning.message) for warning in seen)
    assert "dim length, because slice " in message and "np.ones(20)" in message


def test_one_warning_names_the_dims_that_need_more_plans_than_are_kept(
    session, small_bounds, monkeypatch
):
    monkeypatch.setattr(eviction, "_MOST_PROGRAMS", 2)
    x = nf.placeholder((2, "time", "width"))
    step = session.compile(nf.sum(x))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for call, (n, m) in enumerate([(1, 1), *[(3, 3), (3, 7), (7, 3)] * 5]):
            assert step({x: np.ones((2, n, m))}) == 2 * n * m
            assert call > 7 or not seen
    (message,) = (str(warning.message) for warning in seen)
    assert "because time, width vary in more ways" in message


def test_a_small_dim_beside_large_ones_is_not_padded_to_the_shared_bound(session):
    x = nf.placeholder(("batch", "time", 64))
    step = session.compile(nf.attention(x, x, x))
    feeds = [{x: np.ones((*sizes, 64))} for sizes in ((2, 5), (3, 6), (1, 7), (3, 4000))]
    *_, light, heavy = (step.prepare(each)[2].bounds["batch"] for each in feeds)
    assert heavy <= 4 < light


def test_an_error_in_a_padded_step_names_the_users_tensor(session):
    x = nf.placeholder(("time",))
    places = nf.nn.Embedding(4, 2)(nf.arange(x.shape[0]))
    session.run(places, {x: np.ones(2)})
    with pytest.raises(IndexError, match="token id 4 in the arange result"):
        session.run(places, {x: np.ones(5)})


def test_a_feed_that_misfits_a_dynamic_dim_is_told_why(session):
    a, square = nf.placeholder(("n",)), nf.placeholder(("k", "k"))
    twice = nf.placeholder((2 * a.shape[0],))
    with pytest.raises(nf.ShapeError, match=r"In these feeds, 2\*n is 10"):
        session.run([a, twice], {a: rows(5), twice: rows(12)})
    with pytest.raises(nf.ShapeError, match="Give the axes called k one size"):
        session.run(square, {square: rows(5, 6)})


@pytest.mark.parametrize("way", ["run", "predict"])
def test_a_shared_bound_that_does_not_fit_gives_way_to_a_near_one(
    backend, compiled, monkeypatch, way
):
    monkeypatch.setattr(estimates, "_COMPILE", 10**18)
    x = nf.placeholder((100, "n"))
    with nf.Session(backend, with_limit(backend, 0.25)) as session:
        y, trainer = -x, nf.Trainer(nf.variable(1.0), nf.optim.SGD(), session=session)
        run = session.run if way == "run" else trainer.predict
        for n in range(100, 125):
            np.testing.assert_array_equal(run(y, {x: rows(100, n)}), -rows(100, n))
    assert [n for _, n in compiled] == [100, 4096, 128]


@pytest.mark.parametrize(("way", "start"), [("loop", 4096), ("fit", 512), ("limited", 512)])
def test_where_padding_is_skipped_a_loop_starts_at_a_roomier_bound(
    backend, monkeypatch, way, start
):
    session = nf.Session(backend, with_limit(backend, 64 if way == "limited" else 1024))
    monkeypatch.setitem(estimates.COSTS, "cpu", estimates.COSTS["gpu"])
    x, w = nf.placeholder((1, "n")), nf.variable(rows(512, 512) / 512)
    y = nf.mean((x[..., None] * w[0]) @ w @ w)
    step = session.compile(y)
    step.sizes = FitHistory([x], short=False) if way == "fit" else step.sizes
    for feeds in {x: rows(1, 2)}, {x: rows(1, 3)}:
        assert step(feeds) == pytest.approx(nf.Session("reference").run(y, feeds), abs=1e-7)
    first, *_, last = (bound_of(step, x, 4 + n % 16) for n in range(5000))
    assert (first, last) == (start, 512)
