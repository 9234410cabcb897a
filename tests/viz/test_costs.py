"""Plans, overlays and devices in the picture."""

import re

import numpy as np
import pytest

import nbflow as nf
from benchmarks import workloads
from tests.viz.graphs import lines, mlp, titles

pytest.importorskip("pygraphviz", exc_type=ImportError)


@pytest.fixture
def cpu():
    with nf.Session("cpu", nf.DeviceConfig(cpu_count=2)) as opened:
        yield opened


def test_a_plan_shows_what_was_fused_and_its_code(cpu):
    x = nf.placeholder(("n",))
    y = nf.tanh(nf.exp(x) * 2 + 1)
    picture = nf.draw(y, feeds={x: np.ones(100)}, plan=True, session=cpu)
    assert sorted(titles(picture)) == ["kernel 1", "x", "y"]
    assert lines(picture, "kernel 1") == ["exp", "multiply", "add", "tanh"]
    assert lines(picture, "x") == ["(100,)"]
    assert "define" in picture.source(1)
    with pytest.raises(nf.GraphError, match="Its kernels are: kernel 1"):
        picture.source(2)


@pytest.mark.parametrize("overlay", [None, "time", "memory"])
def test_a_training_step_has_a_plan_on_every_back_end(session, overlay):
    loss, feeds = mlp()
    updates = nf.optim.SGD(0.1).updates(loss)
    picture = nf.draw(
        loss, feeds=feeds, updates=updates, plan=True, overlay=overlay, session=session, depth=9
    )
    assert "grad of matmul" in picture.dot
    assert ("commit" in titles(picture)) == (overlay != "time")
    assert any(box.heat == 1 for box in picture.diagram.boxes) == bool(overlay)


def test_the_plan_of_a_loop_is_a_block(cpu):
    loss, feeds = workloads.graph("lstm")
    assert "scan x64" in nf.draw(loss, feeds=feeds, plan=True, session=cpu).dot


def test_memory_is_that_of_the_fed_sizes():
    x = nf.placeholder(("batch", 256))
    total = nf.sum(nf.exp(x.T), axis=0)
    picture = nf.draw(total, feeds={x: np.ones((4, 256))}, overlay="memory")
    assert lines(picture, "exp") == ["4 KiB, 50%"]
    assert lines(picture, "transpose") == []
    assert lines(picture, "total")[-1] == "16 B"


def test_time_is_credited_to_the_ops_and_their_gradients(session):
    loss, feeds = mlp()
    updates = nf.optim.SGD(0.1).updates(loss)
    picture = nf.draw(loss, feeds=feeds, updates=updates, overlay="time", session=session)
    timed = {box.title for box in picture.diagram.boxes if box.heat}
    assert {"matmul", "relu", "loss", "updates"} <= timed
    assert timed.isdisjoint({"x", "weight"})
    assert "Time: " in picture._repr_html_()
    assert "Time: " not in repr(picture)


@pytest.mark.parametrize("plan", [False, True])
def test_devices_have_colours_and_transfers_are_marked(cpu, plan):
    x = nf.placeholder((3,))
    first = nf.exp(x)
    with nf.device("cpu:1"):
        second = nf.tanh(first) * np.ones(3)
    picture = nf.draw(second, feeds={x: [1, 2, 3]}, plan=plan, session=cpu)
    (transfer,) = [arrow for arrow in picture.diagram.arrows if arrow.flow == "transfer"]
    assert (transfer.label, transfer.tail.device, transfer.head.device) == ("(3,) to cpu:1", 0, 1)
    assert "on cpu:1" in picture.dot


def test_a_missing_device_can_still_be_drawn():
    x = nf.placeholder(())
    with nf.device("gpu:7"):
        y = nf.exp(x)
    assert "on gpu:7" in lines(nf.draw(y), "y")


def test_a_repeat_has_the_memory_of_all_its_rounds():
    h = x = nf.placeholder((1, 16))
    for _ in range(10):
        h = nf.tanh(h @ nf.variable(np.eye(16), name="w"))
    picture = nf.draw(h, feeds={x: np.ones((1, 16))}, overlay="memory")
    assert lines(picture, "w")[-1].startswith("10 KiB")


def test_a_kernel_that_updates_in_place_writes_to_its_variables():
    w = nf.variable(np.ones((512, 512)), name="w")
    with nf.Session("cpu") as session:
        picture = nf.draw(updates={w: w * 0.5}, plan=True, session=session)
        (write,) = [a for a in picture.diagram.arrows if (a.flow, a.head.title) == ("write", "w")]
        assert lines(picture, write.tail.title) == ["update in place"]
        assert "define" in picture.source(write.tail.title)


def test_every_kernel_of_a_plan_leads_somewhere():
    """The ragged end of this sum is a kernel of its own, which writes a part of the same buffer."""
    x = nf.placeholder((16, 64, 256))
    loss = nf.mean(nf.nn.ConvTranspose1D(64, 4, 4, stride=2)(x) ** 2)
    dot = nf.draw(loss, feeds={x: np.ones(x.shape)}, plan=True, session=nf.Session("cpu")).dot
    starts, ends = map(set, zip(*re.findall(r"(\w+) -> (\w+)", dot), strict=True))
    assert len(ends - starts) == 1
