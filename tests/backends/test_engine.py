"""The native engine: stopping on the way, forks, and what generated code asks of the system."""

import _thread
import os
import signal
import subprocess
import sys
import threading

import llvmlite.binding as llvm
import numpy as np
import pytest

import nbflow as nf
from nbflow.backends.cpu import backend, engine, jit
from nbflow.backends.cpu.llvm_text import FunctionText

pytestmark = pytest.mark.timeout(200, method="thread")  # a signal would not end a native call


def many_tiles(a):
    return nf.sum(nf.sin(a[:, None] + a), axis=1)


def one_long_reduction(a):
    return nf.sum(nf.sin(nf.variable(1.0) + nf.arange(a.shape[0] * a.shape[0], dtype="float32")))


def calls_of_the_c_library(a):
    return nf.sum(a[:, None] ** a)


def a_long_loop(a):
    return nf.scan(lambda total, x: (nf.sin(total + x), x), a, a)[0]


ENDLESS = [many_tiles, one_long_reduction, calls_of_the_c_library, a_long_loop]
"""On `LONG` elements, each takes from many minutes to hours."""

LONG = 1_000_000


@pytest.fixture
def interrupt_once_it_runs(monkeypatch):
    """One interrupt arrives soon after the engine is first called."""
    finish, timers = engine.Table.finish, [threading.Timer(0.1, _thread.interrupt_main)]

    def watched(*args, **options):
        run = finish(*args, **options)
        return lambda: (timers and timers.pop().start(), run())

    monkeypatch.setattr(engine.Table, "finish", watched)


def counting_step(session, endless):
    a, steps, total = nf.placeholder(("n",)), nf.variable(0), nf.variable(0.0)
    updates = {steps: steps + 1, total: nf.sum(endless(a))}
    return a, session.compile(None, updates=updates), [steps, total]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("endless", ENDLESS)
def test_an_interrupt_ends_a_long_step_and_commits_nothing(
    endless, threads, interrupt_once_it_runs
):
    with nf.Session("cpu", config=nf.DeviceConfig(threads=threads)) as session:
        a, step, state = counting_step(session, endless)
        with pytest.raises(KeyboardInterrupt):
            step({a: np.ones(LONG, "float32")})
        assert session.run(state) == [0, 0]
        step({a: np.ones(3, "float32")})
        assert session.run(state[0]) == 1


def test_a_submitted_step_stops_inside_its_kernel(interrupt_once_it_runs):
    with nf.Session("cpu") as session:
        a, step, state = counting_step(session, many_tiles)
        with pytest.raises(KeyboardInterrupt):
            step.submit({a: np.ones(LONG, "float32")}).result()
        assert session.run(state) == [0, 0]


def test_a_loop_that_was_stopped_starts_from_its_beginning():
    """Its body counts its calls, and sets the stop flag in the third."""
    text = FunctionText()
    count = text.fresh("load i64, ptr %args")
    counted = text.fresh(f"add i64 {count}, 1")
    text.do(f"store i64 {counted}, ptr %args")
    text.do(f"store i64 {counted}, ptr {text.argument(1)}")
    third = text.fresh(f"zext i1 {text.fresh(f'icmp eq i64 {counted}, 3')} to i64")
    text.do(f"store i64 {third}, ptr %stop")
    calls, table = np.zeros(1, np.int64), engine.Table()
    table.call("body", [0, calls.ctypes.data])
    table.jump(table.call("again", [0], 10), 0)
    run = table.finish(loaded(text, "body"), engine.Pool(1), long=True)
    run()
    assert calls[0] == 3
    run()
    assert calls[0] == 13


def test_a_commit_that_has_begun_ends_whole(monkeypatch):
    """The stop flag is set just after the commit has looked for faults."""
    text = FunctionText()
    text.do("store i64 1, ptr %stop")
    stopping, address = loaded(text, "stopping"), jit.Library.address
    monkeypatch.setattr(
        jit.Library,
        "address",
        lambda code, name: address(
            *(stopping, "stopping") if name == "if_faulted" else (code, name)
        ),
    )
    monkeypatch.setattr(backend, "_LONG_SLOTS", -1)
    large, small = nf.variable(np.zeros(2**23, "float32")), nf.variable(0.0)
    with nf.Session("cpu") as session:
        session.run(None, updates={large: nf.cos(large) * 2 - large, small: small + 2})
        got = session.run([large, small])
    np.testing.assert_allclose(np.append(*got), 2, rtol=1e-6)


def loaded(text, name):
    engine.library()
    return jit.Library([jit.object_code(text.module(name), jit.host_processor())])


def test_a_kernel_may_have_a_frame_of_many_pages():
    """Windows grows a stack page by page, so LLVM calls a probe, which the linker has to find."""
    text = FunctionText()
    frame = text.stack_array("i64", 10_000)
    text.do(f"store volatile i64 7, ptr {frame}")
    text.do(f"store i64 {text.fresh(f'load volatile i64, ptr {frame}')}, ptr {text.argument(0)}")
    result, table = np.zeros(1, np.int64), engine.Table()
    table.call("deep", [result.ctypes.data])
    table.finish(loaded(text, "deep"), engine.Pool(1), long=True)()
    assert result[0] == 7


def test_threads_see_each_others_results():
    """Each iteration reads what other threads wrote in the one before."""
    start = nf.placeholder((512, 512), "int32")
    end, _ = nf.scan(lambda x, _: (nf.transpose(x)[::-1] + 1, _), start, nf.zeros(400))
    data = np.arange(512 * 512, dtype="int32").reshape(512, 512)
    with nf.Session("cpu", config=nf.DeviceConfig(threads=4)) as session:
        assert np.array_equal(session.run(end, {start: data}), data + 400)


def workers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("nbflow-cpu")}


def test_workers_end_with_their_pool():
    before, pool = workers(), engine.Pool(3)
    pool.start()
    started = workers() - before
    assert len(started) == 2
    del pool
    for thread in started:
        thread.join()


def test_one_thread_runs_all_long_tables_and_ends_with_its_pool():
    pool, runners = engine.Pool(1), []
    for _ in range(3):
        pool.run_stoppably(lambda: runners.append(threading.current_thread()))
    assert runners == [runners[0]] * 3 and runners[0] in workers()
    del pool
    runners[0].join()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_compiles_and_has_its_own_workers():
    x, data = nf.placeholder((512, 512)), np.ones((512, 512), "float32")
    compiling, forked = threading.Event(), threading.Event()

    def compile_meanwhile():
        with llvm.ffi.lib._lock:
            compiling.set()
            forked.wait()

    with nf.Session("cpu", config=nf.DeviceConfig(threads=3)) as session:
        old = session.compile(x @ x)
        old({x: data})
        threading.Thread(target=compile_meanwhile).start()
        compiling.wait()
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(150)
                results = old({x: data}), session.run(x @ x + 1, {x: data}) - 1
                os._exit(0 if np.all(np.equal(results, 512)) and len(workers()) == 2 else 1)
            finally:
                os._exit(2)
        forked.set()
        assert os.waitpid(child, 0)[1] == 0


def test_loaded_code_can_be_collected_in_a_cycle():
    """The collector finalises in any order. glibc is asked to spoil what has been freed."""
    code = """
import gc
from nbflow.backends.cpu.jit import Library
for _ in range(50):
    cycle = [Library([])]
    cycle.append(cycle)
    del cycle
    gc.collect()
"""
    spoiling = {**os.environ, "MALLOC_PERTURB_": "165"}
    subprocess.run([sys.executable, "-c", code], check=True, env=spoiling)
