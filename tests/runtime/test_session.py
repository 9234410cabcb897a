"""Fetches, feeds and updates, on every back end."""

import sys
from collections import namedtuple
from contextlib import nullcontext
from decimal import Decimal

import numpy as np
import pytest

import nbflow as nf
from nbflow.backends.cuda.cards import Card
from nbflow.backends.reference import ReferenceBackend
from nbflow.runtime import setup
from tests.runtime.machines import calling, repeat_until_interrupted

CLEAN = np.arange(6, dtype="float32").reshape(2, 3)


def read_only(array):
    array.flags.writeable = False
    return array


def test_fetches_come_back_in_their_structure_as_the_callers_own_arrays(session):
    pair, w = namedtuple("Pair", "a b"), nf.variable([1.0, 2.0])
    fetches = {"w": [w, (w + 1,)], "pair": pair(nf.sum(w), None)}
    first = session.run(fetches)
    np.testing.assert_equal(first, {"w": [[1, 2], ([2, 3],)], "pair": (3, None)})
    assert type(first["pair"]) is pair and type(first["w"][1]) is tuple
    first["w"][0][:] = 0
    assert session.run(fetches)["w"][0].tolist() == [1, 2]
    assert session.run([]) == []


def test_only_what_is_needed_is_fed_and_run(session):
    calls = []
    x = nf.placeholder((2,))
    y = nf.placeholder(("batch", 2))
    h = calling(lambda: calls.append(1), x)
    assert session.run(2 * x, {x: [1, 2], y: [[0, 0]]}).tolist() == [2, 4]
    assert session.run(2 * h, {h: [3, 4]}).tolist() == [6, 8] and not calls
    session.run([h + 1, h * 2], {x: [1, 2]})
    assert calls == [1]
    with pytest.raises(nf.FeedError, match=r"(?s)y \(batch, 2\).*line \d+:  y = nf.placeholder"):
        session.run(x + y, {x: [1, 2]})


def test_updates_see_the_old_values_and_commit_together(session):
    a, b = nf.variable(1.0), nf.variable(2.0)
    assert session.run([a, b], updates={a: b, b: a}) == [1, 2]
    assert session.run([a, b]) == [2, 1]
    session.assign(a, 7)
    assert session.run(a) == 7
    with nf.Session("reference") as other:
        assert other.run(a) == 1


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.tolist(),
        CLEAN.astype("float64"),
        CLEAN.astype("uint8"),
        CLEAN.astype(">f4"),
        CLEAN.astype(">i8"),
        read_only(CLEAN.copy()),
        np.asfortranarray(CLEAN),
        np.repeat(CLEAN, 2, 1)[:, ::2],
        CLEAN[::-1].copy()[::-1],
        np.ma.array(CLEAN),
    ],
)
def test_data_in_any_form_gives_the_clean_result(session, data):
    x, before = nf.placeholder(("batch", 3)), np.array(data)
    step = session.compile(x @ nf.arange(3.0))
    for result in (step({x: data}), step({x: session.put(data)}), step.submit({x: data}).result()):
        assert result.dtype == "float32" and result.tolist() == [5, 14]
    np.testing.assert_array_equal(data, before)


def test_pandas_objects_are_fed_and_their_faults_located(session):
    pd = pytest.importorskip("pandas")
    x, frame = nf.placeholder(("batch", 3)), pd.DataFrame(CLEAN).astype({1: "Int64"})
    np.testing.assert_equal(session.run(-x, {x: frame}), -CLEAN)
    np.testing.assert_equal(session.run(-x, {x: session.put(frame)}), -CLEAN)
    frame.iloc[1, 1] = None
    with pytest.raises(nf.FeedError, match="missing value in column 1, row 1"):
        session.run(-x, {x: frame})


def test_labels_are_whole_numbers_in_range(session):
    logits, labels = nf.placeholder(("batch", 3)), nf.placeholder(("batch",), "int64")
    loss = nf.softmax_cross_entropy(logits, labels)
    step = session.compile(loss)
    assert step({logits: CLEAN, labels: [2.0, 0.0]}) == step({logits: CLEAN, labels: [2, 0]})
    with pytest.raises(nf.FeedError, match=r"1\.5 at position \[1\]"):
        step({logits: CLEAN, labels: [2, 1.5]})
    with pytest.raises(IndexError, match=r"(?s)label 3 in labels.*line \d+:  loss = nf.softmax"):
        step({logits: CLEAN, labels: [3, 0]})


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (lambda x, y: {x: CLEAN[0], y: [1]}, r"x is \(batch, 3\).*shape \(3,\)"),
        (lambda x, y: {x: CLEAN, y: [1]}, "batch is 2 in the feed for x, but 1 in the feed for y"),
        (lambda x, y: {x: [[1, 2, 3], [4]], y: [1, 2]}, "rows of unequal length"),
        (lambda x, y: {x: CLEAN, y: [1, "two"]}, "the text 'two' at position"),
        (lambda x, y: {x: CLEAN, y: None}, "given None"),
        (lambda x, y: {"x": CLEAN}, "keys of feeds are tensors"),
        (lambda x, y: [CLEAN], "Feeds are a dict"),
    ],
)
def test_a_bad_feed_is_named(session, feeds, message):
    x, y = nf.placeholder(("batch", 3)), nf.placeholder(("batch",))
    with pytest.raises(nf.FeedError, match=message):
        session.run(nf.sum(x, 1) + y, feeds(x, y))


def test_sizes_that_clash_only_when_fed_name_the_defining_line(session):
    a, b = nf.placeholder((None,)), nf.placeholder((None,))
    total = a + b
    with pytest.raises(nf.ShapeError, match=r"(?s)a is \(2,\).*b is \(3,\).*total = a \+ b"):
        session.run(nf.sum(total), {a: [1, 2], b: [1, 2, 3]})


def test_a_failed_step_without_fetches_vetoes_those_behind_it(session):
    index, total = nf.placeholder((), "int64"), nf.variable(0.0)
    step = session.compile([], updates={total: total + nf.take(nf.arange(3.0), index, axis=0)})
    step({index: 1})
    with pytest.raises(IndexError):
        step({index: 3})
        step({index: 2})
        session.synchronize()
    assert session.run(total) == 1


def test_no_interrupt_tears_the_state(session):
    counts = [nf.variable(0.0) for _ in range(20)]
    step = session.compile([], updates={count: count + 1 for count in counts})
    step()
    for _ in range(30):
        repeat_until_interrupted(0.001, step)
        assert len({float(value) for value in session.read(counts)}) == 1


def test_put_data_belongs_to_its_session_and_is_a_copy(session):
    x, array = nf.placeholder((2, 3)), CLEAN.copy()
    data = session.put(array)
    array[:] = 0
    np.testing.assert_equal(session.run(x, {x: data}), CLEAN)
    with nf.Session("reference") as other, pytest.raises(nf.FeedError, match="another session"):
        other.run(x, {x: data})


def test_a_closed_session_has_freed_everything_and_says_so(backend):
    with nf.Session(backend) as session:
        step, devices = session.compile(nf.variable([1.0, 2.0]) * 2), session.devices
        step()
    assert [device.live_bytes + device.cached_bytes for device in devices] == [0] * len(devices)
    for call in (step, step.submit, session.synchronize, session.configure):
        with pytest.raises(nf.DeviceError, match="closed"):
            call()
    session.close()


def test_mistaken_arguments_are_named():
    with pytest.raises(nf.DeviceError, match="'tpu' is not a back end"):
        nf.Session("tpu")
    with pytest.raises(nf.DeviceError, match=r"config is an nf\.DeviceConfig"):
        nf.Session("cpu", nf.VirtualDevices([1]))
    with pytest.raises(nf.GraphError, match="precision"):
        nf.Session("cpu", precision="half")
    with pytest.raises(nf.DTypeError, match="Fetches are tensors"):
        nf.run("loss")
    with pytest.raises(nf.GraphError, match="Only a variable can be updated"):
        nf.run([], updates={nf.ones(()): 1})


def test_without_cupy_auto_is_the_cpu_and_gpu_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    with nf.Session() as session:
        with pytest.raises(nf.DeviceError, match="pip install"):
            session.configure("gpu")
        assert session.backend == "cpu"


def test_bfloat16_without_the_hardware_is_said_once_and_runs_in_float32():
    w = nf.variable([1.0, 1 + 2**-20])
    with pytest.warns(UserWarning, match="cpu back end has no bfloat16") as seen:
        session = nf.Session("cpu")
        step = session.compile(w @ w, updates={w: 2 * w})
        first = step()
        session.configure(precision="bfloat16")
        session.configure("reference")
        assert session.precision == "bfloat16" and step() == 4 * first != 8
    assert len(seen) == 1
    with pytest.raises(nf.GraphError, match="float32, tf32, bfloat16"):
        session.configure(precision="float16")
    assert session.precision == "bfloat16"


def test_the_sizes_of_a_pruned_node_are_checked(session):
    a, b = nf.placeholder(("n",)), nf.placeholder(("m",))
    step = session.compile(nf.grad(nf.sum(a + b), a))
    for n in (3, 4):
        assert step({a: np.ones(n), b: np.ones(n)}).tolist() == [1] * n
    with pytest.raises(nf.ShapeError, match="add needs"):
        step({a: np.ones(3), b: np.ones(4)})
    with pytest.raises(nf.ShapeError, match=r"negative, but \(n - 5,\) is \(-2,\)"):
        session.run(nf.zeros(a.shape[0] - 5), {a: np.ones(3)})


def test_fed_sizes_past_the_limit_on_elements_are_refused(session):
    x = nf.placeholder(("n",))
    total = nf.sum(nf.broadcast_to(nf.variable(1.0), x.shape * 3))
    assert session.run(total, {x: np.ones(2)}) == 8
    with pytest.raises(nf.FeedError, match=r"2\*\*40 elements"):
        session.run(total, {x: np.ones(2**14)})


@pytest.mark.parametrize("dim", ["rows", None])
def test_a_size_that_no_feed_gives_names_the_placeholder(session, dim):
    table, w = nf.placeholder((dim, 2)), nf.variable(1.0)
    for y in nf.zeros(table.shape) + w, w / table.shape[0]:
        with pytest.raises(nf.FeedError, match=rf"(?s)the size {dim}.*a feed for table"):
            session.run(y)


def test_habits_of_feeding_work_or_are_explained():
    images = nf.placeholder(("batch",))
    assert nf.run(-images, feed_dict={images: [1]}) == -1
    with pytest.raises(nf.FeedError, match=r"\{images: array\}, not a ndarray"):
        nf.run(-images, np.ones(2))
    rows = nf.placeholder(("batch", 4))
    with pytest.raises(nf.FeedError, match=r"reshape\(len\(array\), -1"):
        nf.run(-rows, {rows: np.ones((3, 2, 2))})
    with pytest.raises(nf.DTypeError, match=r"net\(x\)"):
        nf.run(nf.nn.Dense(2, 2))
    loss, optimizer = nf.variable(1.0) ** 2, nf.optim.Adam(0.1)
    with pytest.warns(UserWarning, match="as updates="):
        nf.run([loss, optimizer.updates(loss)])
    with pytest.raises(nf.DTypeError, match=r"optimizer.updates\(loss\)"):
        nf.run(loss, updates=optimizer)
    for misuse in lambda m: 1 / m, lambda m: 0.5 * m, lambda m: m**0.5, lambda m: m > 1:
        with pytest.raises(nf.DTypeError, match=r"nf.constant\(x.shape"):
            misuse(images.shape[0])


def test_long_integers_among_floats_keep_their_digits():
    pd, long = pytest.importorskip("pandas"), 2**53 + 1
    x, session = nf.placeholder((1, 2), "int64"), nf.Session("reference")
    frames = [
        pd.DataFrame({"id": pd.array([long], kind), "n": other})
        for kind, other in [("int64", [2.0]), ("Int64", [2.0]), ("uint64", [2]), (object, [2.0])]
    ]
    for data in *frames, session.put(frames[0]), [[long, 2.0]], [[Decimal(long), Decimal(2)]]:
        assert session.run(x, {x: data}).tolist() == [[long, 2]]
    with pytest.raises(nf.FeedError, match=r"2\.5"):
        session.run(x, {x: [[long, 2.5]]})


def test_a_feed_that_overflows_its_type_is_reported():
    x = nf.placeholder((2,))
    assert nf.run(x, {x: np.array([np.inf, 1e-300])}).tolist() == [np.inf, 0]
    with pytest.warns(UserWarning, match="too large"):
        nf.run(x, {x: np.array([1, 1e300])})


def test_only_a_card_of_capability_8_is_given_bfloat16(monkeypatch):
    given = []
    monkeypatch.setattr(setup, "_open", lambda *args: given.append(args[2]) or ReferenceBackend())
    for name, capability in ("A100", (8, 0)), ("T4", (7, 5)):
        card = Card(0, name, 2**34, -1, 40)._replace(capability=capability)
        monkeypatch.setattr(setup, "find_cards", lambda card=card: [card])
        with pytest.warns(match="T4.* has no bfloat16") if name == "T4" else nullcontext():
            assert nf.Session("gpu", precision="bfloat16").precision == "bfloat16"
    assert given == ["bfloat16"] * 2 + ["float32"] * 2
