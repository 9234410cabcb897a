"""Memory limits, and changing the set-up while a model trains."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nbflow as nf
from nbflow.backends.host_memory import HostMemory
from tests.runtime.machines import MIB, Model, cpus, name, split


def usage(session):
    return [(device.live_bytes, device.cached_bytes) for device in session.devices]


def megabytes(count):
    return np.zeros(int(count * MIB) // 4, "float32")


def test_a_step_that_does_not_fit_is_explained_and_loses_nothing(backend):
    with nf.Session(backend, split(backend, 4)) as session:
        model = Model(width=256)
        model.train(session, 2)
        before, weights = usage(session), session.read(model.weights)
        with pytest.raises(nf.OutOfMemoryError) as caught:
            model.train(session, 1, batch=50_000)
        message = str(caught.value)
        assert name(backend, 0) in message and "limit is 4 MiB" in message
        assert re.search(r"48.83 MiB .*\(50000, 256\) +machines.py, line \d+:  hidden = ", message)
        assert usage(session) == before
        np.testing.assert_equal(session.read(model.weights), weights)
        fitting = int(re.search(r"batch size of (\d+) would fit", message)[1])
        model.train(session, 1, batch=fitting)
        assert 2 * MIB < session.devices[0].peak_bytes <= 4 * MIB


@pytest.mark.parametrize(("power", "most_plans"), [(1, 4), (2, 10)])
def test_the_advised_batch_is_nearly_the_largest_and_takes_few_plans(compiled, power, most_plans):
    x = nf.placeholder(("batch", 64))
    y = nf.exp(x) if power == 1 else x @ x.T
    with nf.Session("cpu", split("cpu", 4)) as session:
        with pytest.raises(nf.OutOfMemoryError) as caught:
            session.run(y, {x: np.ones((30_000, 64))})
        assert len(compiled) <= most_plans
    fitting = int(re.search(r"batch size of (\d+) would fit", str(caught.value))[1])
    with nf.Session("cpu", split("cpu", 4)) as session:
        session.run(y, {x: np.ones((fitting, 64))})
        assert session.devices[0].peak_bytes > 3 * MIB


def test_variables_feeds_and_put_data_are_all_charged(backend):
    with nf.Session(backend, split(backend, 4)) as session:
        x, big = nf.placeholder((None,)), nf.variable(megabytes(5), name="big")
        with pytest.raises(nf.OutOfMemoryError, match=r"(?s)5 MiB  big.*smaller batch would not"):
            session.run(nf.sum(big) + nf.sum(x), {x: [1, 2]})
        with pytest.raises(nf.OutOfMemoryError):
            session.run(nf.sum(x), {x: megabytes(5)})
        held = session.put(megabytes(3))
        with pytest.raises(nf.OutOfMemoryError, match=r"needs 2 MiB on .pu:0, which has 1 MiB"):
            session.put(megabytes(2))
        assert session.devices[0].live_bytes == held.nbytes
        del held
        assert session.devices[0].live_bytes == 0


def test_cached_plans_and_garbage_go_before_anything_is_refused(backend):
    with nf.Session(backend, split(backend, 4)) as session:
        gc.disable()
        try:
            session.compile(nf.max(nf.variable(megabytes(2))))()
            x = nf.placeholder((None,))
            steps = [session.compile(nf.max(x) + n) for n in range(3)]
            assert [step({x: megabytes(3)}) for step in steps * 2] == [0, 1, 2] * 2
        finally:
            gc.enable()
        assert session.devices[0].peak_bytes <= 4 * MIB


def test_a_limit_is_a_cap_and_not_a_reservation(backend):
    with nf.Session(backend, split(backend, 2048)) as session:
        w = nf.variable(megabytes(1))
        session.run(nf.sum(w))
        assert MIB <= session.devices[0].peak_bytes < 1.1 * MIB


def test_work_from_another_thread_is_charged_to_the_same_device(backend):
    with nf.Session(backend, split(backend, 4)) as session, ThreadPoolExecutor() as threads:
        held = threads.submit(session.put, megabytes(3)).result()
        assert session.devices[0].live_bytes == held.nbytes
        refusal = threads.submit(session.put, megabytes(3)).exception()
        assert isinstance(refusal, nf.OutOfMemoryError)


def test_memory_stays_flat_over_many_batch_sizes():
    x = nf.placeholder(("batch", 64))
    with nf.Session("reference") as session:
        step = session.compile(-x)
        for batch in range(500, 0, -1):
            step({x: np.zeros((batch, 64), "float32")})
        assert session.devices[0].peak_bytes < 10 * 2 * 500 * 64 * 4


def test_training_goes_on_bit_for_bit_through_changes_and_a_release(backend):
    with nf.Session(backend, split(backend, 256, threads=1)) as session:
        expected, model = Model().train(session, 6), Model()
        feeds = {x: session.put(array) for x, array in model.feeds().items()}
        step = session.compile(model.loss, updates=model.updates)
        losses = [step(feeds), step(feeds)]
        session.configure(config=split(backend, 512, threads=1))
        assert session.devices[0].memory_limit_bytes == 512 * MIB and usage(session)[0][0] > 0
        losses += [step(feeds), step(feeds)]
        session.release()
        assert set(usage(session)) == {(0, 0)}
        assert [*losses, step(feeds), step(feeds)] == expected


def test_a_change_of_back_end_keeps_the_weights_and_the_configuration(backend):
    with nf.Session("reference", cpus(8, 8)) as session:
        model = Model(devices=("cpu:0", "cpu:1"))
        first = model.train(session, 3)
        weights = session.read(model.weights)
        session.configure(backend)
        assert (session.backend, session.config) == (backend, cpus(8, 8))
        np.testing.assert_equal(session.run(model.weights), weights)
        assert model.train(session, 1)[0] < first[-1]


def test_a_limit_below_live_use_is_refused_and_the_old_one_stays(backend):
    with nf.Session(backend, split(backend, 8)) as session:
        w = nf.variable(megabytes(2), name="w")
        session.run([], updates={w: w + 1})
        with pytest.raises(nf.DeviceError, match=r"(?s)needs 2 MiB.*limit is 1 MiB.*2 MiB  w "):
            session.configure(config=split(backend, 1))
        assert session.devices[0].memory_limit_bytes == 8 * MIB
        assert session.run(nf.min(w)) == 1


@pytest.mark.parametrize("released", [False, True])
def test_a_device_with_variables_vanishes_only_under_soft_placement(backend, released):
    with nf.Session(backend, split(backend, 8, 8)) as session:
        with nf.device(name(backend, 1)):
            w = nf.variable(1.0)
        data = session.put(2.0, name(backend, 1))
        session.run([], updates={w: w + 1})
        if released:
            session.release()
        with pytest.raises(nf.DeviceError, match=r"w is placed on .pu:1"):
            session.configure(config=split(backend, 8))
        assert session.config == split(backend, 8, 8)
        x = nf.placeholder(())
        with pytest.warns(UserWarning, match="soft placement"):
            session.configure(config=split(backend, 8, soft_placement=True))
            assert session.run(w * x, {x: data}) == 4


def test_put_data_follows_when_its_device_vanishes():
    with nf.Session("cpu", cpus(8, 8)) as session:
        x, data = nf.placeholder((2,), "int64"), session.put([1.0, 2.0], "cpu:1")
        assert usage(session) == [(0, 0), (16, 0)]
        session.configure(config=cpus(8))
        assert session.run(nf.sum(x), {x: data}) == 3
        with pytest.raises(nf.DeviceError, match="no cpu:1"):
            session.put([1.0], "cpu:1")


def test_a_move_that_fails_half_way_leaves_the_old_set_up(monkeypatch):
    with nf.Session("cpu", cpus(8)) as session:
        a, b = nf.variable(megabytes(1)), nf.variable(megabytes(1))
        session.run([], updates={a: a + 1, b: b + 2})
        old, allocate = session.devices[0].backend, HostMemory.allocate

        def fail_at_the_second(self, nbytes):
            if self is not old and nbytes == MIB and session.devices[0].live_bytes:
                raise MemoryError
            return allocate(self, nbytes)

        monkeypatch.setattr(HostMemory, "allocate", fail_at_the_second)
        with pytest.raises(nf.OutOfMemoryError):
            session.configure("reference", cpus(16))
        assert (session.backend, usage(session)) == ("cpu", [(2 * MIB, 0)])
        assert session.run(nf.min(a + b)) == 3


def test_a_site_sets_the_back_end_and_caps_the_whole_process(tmp_path, monkeypatch):
    gc.collect()
    file = tmp_path / "hub.toml"
    file.write_text(
        f"backend = 'reference'\nthreads = 1\ncpu_memory_mb = 64\nledger = '{tmp_path}'"
    )
    monkeypatch.setenv("NBFLOW_SITE", str(file))
    with nf.Session() as first, nf.Session("cpu") as second:
        assert (first.backend, first.devices[0].memory_limit_bytes) == ("reference", 64 * MIB)
        with pytest.raises(nf.DeviceError, match=r"cpu_memory_mb = 64 in .*hub\.toml"):
            first.configure(config=cpus(65))
        x = nf.placeholder((None,))
        first.run(nf.max(x), {x: megabytes(40)})
        held = second.put(megabytes(40))  # the other session's plan makes way
        with pytest.raises(nf.OutOfMemoryError, match=r"cpu_memory_mb = 64 in .*hub\.toml"):
            first.put(megabytes(40))
        assert usage(first) + usage(second) == [(0, 0), (held.nbytes, 0)]


def test_out_of_memory_in_a_real_kernel(kernel):
    kernel.run(
        "import nbflow as nf, numpy as np\n"
        "session = nf.Session('cpu', nf.DeviceConfig(cpu=nf.VirtualDevices([16])))\n"
        "x, w = nf.placeholder(('batch', 8)), nf.variable(np.ones((8, 512)))\n"
        "hidden = nf.tanh(x @ w)\n"
        "step = session.compile(hidden, updates={w: w - nf.grad(nf.mean(hidden), w)})\n"
        "step({x: np.ones((4, 8))}); (device,) = session.devices"
    )
    state = "device.live_bytes, device.cached_bytes, session.read([w])[0].sum().item()"
    before = kernel.evaluate(state)
    error = kernel.run("step({x: np.ones((100_000, 8))})", may_fail=True).error
    assert error["ename"] == "OutOfMemoryError"
    assert "line 4:  hidden = nf.tanh(x @ w)" in error["evalue"]
    assert kernel.evaluate("__import__('sys').last_traceback is not None")
    assert kernel.evaluate(state) == before
    batch = int(re.search(r"batch size of (\d+)", error["evalue"])[1])
    assert kernel.evaluate(f"step({{x: np.ones(({batch}, 8))}}).shape") == (batch, 512)
