"""Traced steps."""

import json
import time
from itertools import pairwise

import numpy as np
import pytest

import nbflow as nf
from tests.runtime.machines import Model, calling, name, split


def test_a_profile_is_one_real_step_on_each_devices_timeline(backend, tmp_path):
    devices = [name(backend, 0), name(backend, 1)]
    with nf.Session(backend, split(backend, 64, 64)) as session:
        expected, model = Model(devices=devices).train(session, 2), Model(devices=devices)
        cached = [device.cached_bytes for device in session.devices]
        profile = session.profile(model.loss, model.feeds(), updates=model.updates)
        assert all(d.cached_bytes <= was for d, was in zip(session.devices, cached, strict=True))
        assert [profile.results, *model.train(session, 1)] == expected
    assert {event.device for event in profile.events} == set(devices)
    for device in devices:
        events = [event for event in profile.events if event.device == device]
        assert all(a.start <= a.end <= b.start for a, b in pairwise(events))
        assert all(0 < event.nbytes <= event.live_bytes for event in events)
        assert events[-1].name == "commit"
    assert any(event.name.endswith(f"from {devices[0]}") for event in profile.events)

    profile.save_trace(tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {r["pid"]: r["args"]["name"] for r in records if r["ph"] == "M"}
    spans = [(r["name"], lanes[r["pid"]], r["ts"]) for r in records if r["ph"] == "X"]
    assert spans == [(event.name, event.device, event.start * 1e6) for event in profile.events]


def test_time_and_memory_add_up_by_node_and_by_line(session):
    calls, x = [], nf.placeholder((1000,))
    slow = calling(lambda: (calls.append(1), time.sleep(0.05)), x)
    slow.label = "slow"
    outer = nf.reshape(slow, (1000, 1)) * x
    profile = session.profile(outer, {x: np.ones(1000)})
    assert calls == [1]
    by_node = {row.name: row for row in profile.by_node()}
    assert by_node["slow: calling"].seconds >= 0.05 and by_node["slow: calling"].nbytes == 4000
    (row,) = [row for row in profile.by_line() if "outer = nf.reshape" in row.name]
    assert row.nbytes >= 4_000_000 and row.name in str(profile)
    total = sum(event.end - event.start for event in profile.events)
    for rows in (profile.by_node(), profile.by_line()):
        assert sum(row.seconds for row in rows) == pytest.approx(total)


def test_a_profile_that_fails_commits_nothing_and_keeps_no_plan(session):
    index, count = nf.placeholder((), "int64"), nf.variable(0.0)
    with pytest.raises(IndexError):
        session.profile(nf.take(nf.ones(2), index, axis=0), {index: 2}, updates={count: count + 1})
    assert session.devices[0].cached_bytes == 0 and session.run(count) == 0


def test_a_product_goes_by_the_name_of_the_function_that_made_it():
    x, session = nf.placeholder((2, 3, 8, 8)), nf.Session("cpu")
    y = nf.nn.ConvTranspose2D(4, 3, 3)(nf.nn.Conv2D(3, 4, 3)(x)) @ nf.variable(np.eye(8, 5))
    feeds = {x: np.ones(x.shape)}
    names = " ".join(event.name for event in session.profile(y, feeds).events)
    for text in names, nf.draw(y, feeds=feeds, plan=True, session=session, depth=9).dot:
        assert all(name in text for name in ("conv2d", "conv_transpose2d", "matmul"))
        assert "contract" not in text
