"""Placement, steps over several devices, and submitted steps. Events order the threads."""

import threading
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest
import threadpoolctl

import nbflow as nf
from nbflow.compiler.tasks import Transfer
from tests.runtime.machines import (
    Model,
    calling,
    cpus,
    interrupt,
    name,
    repeat_until_interrupted,
    split,
)

PATIENCE = 30


@pytest.fixture
def two(backend):
    with nf.Session(backend, split(backend, 64, 64)) as session:
        yield session


@pytest.fixture
def devices(backend):
    return name(backend, 0), name(backend, 1)


def counter(device=None):
    with nf.device(device):
        count = nf.variable(0.0)
        return count, {count: count + 1}


def test_a_model_on_two_devices_trains_as_on_one(two, devices, backend):
    with nf.Session(backend) as one:
        expected = Model().train(one, 5)
    model = Model(devices=devices)
    np.testing.assert_allclose(model.train(two, 5), expected, rtol=1e-5)
    for weight, device in zip(model.weights, devices, strict=True):
        assert two.state.find(weight).device.name == device


def test_a_tensor_is_sent_once_however_many_read_it(two, devices):
    x = nf.placeholder((3,))
    h = nf.exp(x)
    with nf.device(devices[1]):
        results = [nf.sum(h), nf.max(h), h * 2]
    plan = two.compile(results).plan({x: [0, 0, 0]})
    assert [task.device for task in plan.tasks if isinstance(task, Transfer)] == [devices[1]]
    assert two.run(results, {x: [0, 0, 0]})[:2] == [3, 1]


def test_transfers_between_cpu_devices_are_part_of_a_native_call():
    def pieces(count):
        parts = [nf.variable([float(n)]) for n in range(count)]
        with nf.device("cpu:1"):
            total = sum(parts[1:], parts[0])
        with nf.Session("cpu", split("cpu", 16, 16)) as session:
            step = session.compile(total)
            assert step() == sum(range(count))
            return len(step.prepare({})[0].pieces)

    assert pieces(12) == pieces(2)


@pytest.mark.parametrize("remote_first", [False, True])
def test_ready_nodes_on_two_devices_run_at_the_same_time(two, devices, remote_first):
    both = threading.Barrier(2, timeout=PATIENCE)
    x = nf.placeholder(())
    trunk = calling(list, x)
    here = calling(both.wait, trunk)
    with nf.device(devices[1]):
        there = calling(both.wait, trunk)
    there = calling(list, there)  # waiting for this must not hold up `here`
    assert two.run(there + here if remote_first else here + there, {x: 2}) == 4


@pytest.mark.parametrize("priority", [(0, -1), (-1, 0)])
def test_the_urgent_cpu_device_goes_first(priority):
    order, branches = [], []
    for number in range(2):
        with nf.device(f"cpu:{number}"):
            branches.append(calling(lambda n=number: order.append(priority[n]), nf.ones(2)))
    with nf.Session("cpu", cpus(1, 1, priority=priority, threads=1)) as session:
        session.run(branches)
    assert order == [-1, 0]


def test_a_missing_device_fails_only_the_runs_that_need_it(session):
    x = nf.placeholder(())
    with nf.device("/device:GPU:7"):
        y = x + 1
    assert session.run(2 * x, {x: 1}) == 2
    assert session.run(2 * y, {y: 1}) == 2
    with pytest.raises(nf.DeviceError, match=r"(?s)placed on gpu:7.*y = x \+ 1.*soft_placement"):
        session.run(y, {x: 1})
    session.configure(config=nf.DeviceConfig(soft_placement=True))
    with pytest.warns(UserWarning, match="gpu:7") as told:
        assert session.run([y, 2 * y], {x: 1}) == [2, 4]
    assert len(told) == 1


def test_the_first_error_stops_the_step_and_nothing_commits(two, devices):
    (a, step_a), (b, step_b) = counter(devices[0]), counter(devices[1])
    index, reached = nf.placeholder((), "int64"), []
    with nf.device(devices[1]):
        picked = nf.take(nf.arange(3.0), index, axis=0)
    step = two.compile(calling(lambda: reached.append(1), picked), updates=step_a | step_b)
    with pytest.raises(IndexError, match="out of range"):
        step({index: 3})
    assert not reached and two.run([a, b]) == [0, 0]
    assert step({index: 2}) == 2 and two.run([a, b]) == [1, 1]


def test_an_interrupt_stops_the_step_and_nothing_commits(two, devices):
    (a, step_a), (b, step_b) = counter(devices[0]), counter(devices[1])
    interrupted = threading.Event()
    with nf.device(devices[1]):
        slow = calling(lambda: (interrupt(), interrupted.wait(PATIENCE)), b)
    with pytest.raises(KeyboardInterrupt):
        two.run(slow, updates=step_a | step_b)
    interrupted.set()
    assert two.run([a, b]) == [0, 0]
    two.run([], updates=step_a | step_b)
    assert two.run([a, b]) == [1, 1]


def test_an_interrupt_ends_an_endless_loop_on_a_worker():
    with nf.Session("cpu", cpus(1, 1)) as session, nf.device("cpu:1"):
        start = calling(interrupt, nf.ones(()))
        endless = nf.while_loop(lambda n: n > 0, lambda n: n + 1, start)
        with pytest.raises(KeyboardInterrupt):
            session.run(endless)
        assert session.run(nf.ones(()) + 1) == 2


def test_submit_returns_at_once_copies_its_feeds_and_keeps_the_order(session):
    go, x, total = threading.Event(), nf.placeholder(()), nf.variable(0.0)
    following = 10 * total + calling(lambda: go.wait(PATIENCE), x)
    step = session.compile({"total": following}, updates={total: following})
    feed, futures = np.zeros((), "float32"), []
    four = session.put(np.float32(4))
    for digit in (1, 2, 3):
        feed[...] = digit
        futures.append(step.submit({x: feed}))
    futures.append(step.submit({x: four}))
    del four
    assert session.devices and not any(future.done() for future in futures)
    go.set()
    assert step({x: 5}) == {"total": 12345}
    assert [future.result(PATIENCE)["total"] for future in futures] == [1, 12, 123, 1234]


def test_a_submitted_step_that_fails_or_is_cancelled_commits_nothing(session):
    go, (count, updates), index = threading.Event(), counter(), nf.placeholder((), "int64")
    table = calling(lambda: go.wait(PATIENCE), nf.arange(3.0))
    step = session.compile(nf.take(table, index, axis=0), updates=updates)
    good, bad, cancelled, last = (step.submit({index: n}) for n in (1, 9, 1, 2))
    assert isinstance(step.submit({}).exception(), nf.FeedError)
    assert cancelled.cancel()
    go.set()
    session.synchronize()
    assert (good.result(0), last.result(0)) == (1, 2)
    assert isinstance(bad.exception(0), IndexError)
    with pytest.raises(CancelledError):
        cancelled.result(0)
    assert session.run(count) == 2


def test_a_busy_device_does_not_hold_up_another(two, devices):
    began, go = threading.Event(), threading.Event()
    busy = calling(lambda: (began.set(), go.wait(PATIENCE)), nf.ones(()))
    thread = threading.Thread(target=two.run, args=(busy,))
    thread.start()
    assert began.wait(PATIENCE)
    with nf.device(devices[1]):
        assert two.run([nf.ones(()) + 1, calling(list, nf.ones(()))]) == [2, 1]
    assert thread.is_alive()
    go.set()
    thread.join()


def test_a_callback_can_use_the_session(session):
    go, (count, updates), seen = threading.Event(), counter(), []
    step = session.compile(calling(lambda: go.wait(PATIENCE), count), updates=updates)
    first, _ = step.submit(), step.submit()
    called = threading.Event()
    first.add_done_callback(lambda _: (seen.extend(session.read([count])), called.set()))
    go.set()
    assert called.wait(PATIENCE) and seen == [2]


def test_an_op_that_waits_for_its_own_session_is_refused(two):
    with pytest.raises(nf.NbflowError, match="cannot wait for a session"):
        two.run(calling(two.synchronize, nf.ones(())))


def test_steps_from_many_threads_lose_no_update(two, devices):
    (a, step_a), (b, step_b) = counter(devices[0]), counter(devices[1])
    steps = [two.compile([], updates=u) for u in (step_a, step_b, step_a | step_b)]
    calls = [call for step in steps for call in (step, step.submit)]
    threads = [threading.Thread(target=lambda c=c: [c() for _ in range(50)]) for c in calls]
    for thread in threads:
        thread.start()
    two.release()
    for thread in threads:
        thread.join()
    assert two.run([a, b]) == [200, 200]


def test_numpy_keeps_to_the_thread_budget():
    def blas():
        found = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        return [library["num_threads"] for library in found]

    before, during = blas(), []
    with nf.Session("cpu", nf.DeviceConfig(threads=1)) as session:
        session.run(calling(lambda: during.extend(blas()), nf.ones(())))
    assert min(during) == 1 and blas() == before


def test_a_thread_that_waits_gets_in_before_the_next_step_of_a_loop():
    began, (count, updates) = threading.Event(), counter()

    def until_another_waits():
        began.set()
        while not session._context.lock._door.locked() and not done.is_set():
            time.sleep(0.001)

    with nf.Session("cpu") as session:
        done, step = (
            threading.Event(),
            session.compile(calling(until_another_waits, count), updates=updates),
        )
        thread = threading.Thread(target=lambda: [step() for _ in range(5)])
        thread.start()
        assert began.wait(PATIENCE)
        seen = session.read([count])
        done.set()
        thread.join()
    assert seen == [1]


def test_interrupts_at_any_moment_tear_nothing_and_leave_no_worker_stuck(two, devices):
    (a, step_a), (b, step_b) = counter(devices[0]), counter(devices[1])
    quick = two.compile([], updates=step_a | step_b)
    handed_over = two.compile(calling(list, b), updates=step_a | step_b)
    quick(), handed_over()
    for number in range(100):
        repeat_until_interrupted(number * 1e-5, quick, handed_over, lambda: quick.submit().result())
        assert len({float(count) for count in two.read([a, b])}) == 1
