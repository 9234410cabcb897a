"""Sweeps on a real scheduler with two worker processes."""

import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import nbflow as nf
from nbflow.backends.cuda.cards import find_cards
from nbflow.sweeps import displays

distributed = pytest.importorskip("distributed")
pytest.importorskip("cloudpickle").register_pickle_by_value(sys.modules[__name__])

POINTS = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")


@pytest.fixture(scope="module")
def client():
    from nbflow.sweeps.cluster import Share, local_client

    with local_client(Share(workers=2, threads=1, cards=0)) as opened:
        yield opened


def model(activation=nf.tanh):
    net = nf.nn.Sequential(nf.nn.Dense(3, 4), activation, nf.nn.Dense(4, 3))
    x = nf.placeholder(("batch", 3))
    return net, x, nf.mean(nf.square(net(x) - x))


def fit(lr, activation=nf.tanh, epochs=3, callbacks=()):
    _, x, loss = model(activation)
    trainer = nf.Trainer(loss, nf.optim.SGD(lr))
    trainer.fit({x: POINTS}, epochs=epochs, validation={x: POINTS}, callbacks=callbacks)
    return trainer


def serial(lr):
    nf.seed(0)
    return fit(lr).history


def test_a_killed_workers_trial_runs_again_and_all_equal_a_serial_loop(client, tmp_path):
    class KillOnce:
        def on_epoch(self, trainer):
            if not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os._exit(1)

    rates = [0.3, 0.1, 0.03, 0.01]
    result = nf.sweep(
        lambda lr: fit(lr, callbacks=[KillOnce()] * (lr == 0.1)), {"lr": rates}, client
    )
    assert (tmp_path / "killed").exists()
    assert [trial.error for trial in result.trials] == [None] * 4
    assert [t.history.steps for t in result.trials] == [serial(lr).steps for lr in rates]
    best = result.best("val_loss")
    assert best.params == {"lr": 0.3}
    assert result.best("val_loss", "max").params == {"lr": 0.01}
    net, x, loss = model()
    best.load_into(net)
    assert nf.run(loss, {x: POINTS}) == pytest.approx(best.results["val_loss"])
    assert result.to_frame()["val_loss"].idxmin() == 0
    assert "0: lr=0.3" in [line.get_label() for line in result.plot().axes[0].lines]


def test_failures_are_recorded_and_the_others_go_on(client):
    def trial(case):
        return {
            "raises": lambda: 1 / 0,
            "diverges": lambda: fit(1e12, nf.relu),
            "too big": lambda: nf.run(nf.ones((2**20, 2**20)) * nf.variable(2.0)),
            "exits": sys.exit,
            "returns nothing": lambda: None,
            "returns a tensor": lambda: {"loss": nf.ones(2)},
            "nan": lambda: {"loss": np.nan},
            "fine": lambda: {"trainer": fit(0.1), "extra": np.float32(2)},
        }[case]()

    errors = {
        "raises": "ZeroDivisionError",
        "diverges": "NonFiniteError",
        "too big": "OutOfMemoryError",
        "exits": "SystemExit",
        "returns nothing": "DTypeError",
        "returns a tensor": "GraphError",
        "nan": None,
        "fine": None,
    }
    result = nf.sweep(trial, [{"case": case} for case in errors], client)
    assert [t.error and t.error.partition(":")[0] for t in result.trials] == list(errors.values())
    assert "1 / 0" in result.trials[0].traceback
    assert result.trials[1].history.steps["loss"]
    assert result.best("loss").results["extra"] == 2
    with pytest.raises(nf.GraphError, match="results have loss, val_loss, extra"):
        result.best("accuracy")
    with pytest.raises(nf.GraphError, match="no weights, because it ended with ZeroDivision"):
        result.trials[0].load_into(model()[0])


@pytest.mark.slow
def test_a_trial_that_kills_every_worker_takes_no_other_with_it():
    result = nf.sweep(lambda n: {"n": n} if n else os._exit(1), {"n": range(3)}, workers=1)
    assert "KilledWorker" in result.trials[0].error
    assert [trial.results for trial in result.trials[1:]] == [{"n": 1}, {"n": 2}]


def test_each_trial_has_fresh_defaults_within_its_workers_limits(client):
    data = np.zeros(2)

    def trial(n, big):
        data[0] += 1
        session, weight = nf.default_session(), nf.nn.Dense(1, 1).weight
        (*_, cpu), limit = session.devices, distributed.get_worker().memory_manager.memory_limit
        seen = [cpu.live_bytes, cpu.memory_limit_bytes < limit, session.config.threads, data[0]]
        return {"seen": [*seen, nf.run(weight).item(), big.sum()]}

    nf.set_default_float("float64")
    big = client.scatter(np.ones(1000), broadcast=True)
    result = nf.sweep(trial, {"n": range(4), "big": [big]}, client, seed=7)
    nf.seed(7)
    expected = [0, True, 1, 1, nf.run(nf.nn.Dense(1, 1).weight).item(), 1000]
    assert [trial.results.get("seen", trial.error) for trial in result.trials] == [expected] * 4


def test_data_that_the_trial_refers_to_is_sent_once_and_then_freed(client, monkeypatch):
    data, sent, encode = np.ones(250_000), [], distributed.comm.tcp.to_frames

    async def counting(*args, **options):
        frames = await encode(*args, **options)
        sent.extend(memoryview(frame).nbytes for frame in frames)
        return frames

    # The scheduler is in this process too, and passes it on to each of its two workers.
    monkeypatch.setattr(distributed.comm.tcp, "to_frames", counting)
    result = nf.sweep(lambda n: {"total": n * data.sum()}, {"n": range(12)}, client)
    assert [trial.results["total"] for trial in result.trials] == [n * 250_000 for n in range(12)]
    assert data.nbytes < sum(sent) < 3.5 * data.nbytes
    assert "nbflow" not in str(client.run(lambda dask_worker: list(dask_worker.plugins)))


@pytest.mark.slow
def test_a_worker_with_many_threads_gives_way_to_one_that_joins_later(tmp_path):
    def trial(n):
        (tmp_path / str(n)).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        return {"process": os.getpid()}

    def scale_up():
        while not any(tmp_path.iterdir()):
            time.sleep(0.01)
        cluster.scale(2)

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 4}
    with distributed.LocalCluster(n_workers=1, **options) as cluster, cluster.get_client() as own:
        threading.Thread(target=scale_up, daemon=True).start()
        result = nf.sweep(trial, {"n": [0, 1]}, own)
    assert len({trial.results["process"] for trial in result.trials}) == 2


def test_local_workers_divide_the_cards_and_the_sites_caps(tmp_path, monkeypatch):
    from nbflow.sweeps import cluster

    (tmp_path / "site.toml").write_text("threads = 4\ncpu_memory_mb = 400\ngpu_memory_mb = 800")
    monkeypatch.setenv("NBFLOW_SITE", str(tmp_path / "site.toml"))
    monkeypatch.setattr(cluster, "find_cards", lambda: ["first card", "second card"])
    assert cluster.local_share(50, None).workers == 2
    with pytest.raises(nf.DeviceError, match="from 1 to 4"):
        cluster.local_share(50, 5)
    worker = SimpleNamespace(name=3, memory_manager=SimpleNamespace(memory_limit=None))
    cpu, gpu = nf.VirtualDevices([100]), nf.VirtualDevices([200])
    assert cluster.config_for(worker, cluster.local_share(50, 4)) == nf.DeviceConfig(
        cpu, [gpu], [1], 1
    )


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [None, 2])
def test_local_workers_use_the_card_within_their_part_of_its_cap(workers, tmp_path, monkeypatch):
    def trial(lr):
        if lr is None:
            return nf.run(nf.ones((2**14, 2**14)) * nf.variable(2.0))
        session, card = nf.default_session(), nf.default_session().devices[0]
        fresh = [session.backend, card.name, card.live_bytes, card.memory_limit_bytes >> 20]
        return {"fresh": fresh, "trainer": fit(lr), "used": card.peak_bytes}

    (tmp_path / "site.toml").write_text("gpu_memory_mb = 800")
    monkeypatch.setenv("NBFLOW_SITE", str(tmp_path / "site.toml"))
    rates = [0.3, 0.1, 0.03]
    too_big, *trials = nf.sweep(trial, {"lr": [None, *rates]}, workers=workers).trials
    assert too_big.error.startswith("OutOfMemoryError") and "gpu:0" in too_big.error
    fresh = ["gpu", "gpu:0", 0, 800 // (workers or min(len(find_cards()), 4))]
    assert [t.results.get("fresh", t.error) for t in trials] == [fresh] * 3
    assert all(t.results["used"] for t in trials)
    assert [t.history.steps for t in trials] == [serial(lr).steps for lr in rates]


def test_a_folder_skips_what_is_finished(client, tmp_path):
    log, folder = tmp_path / "log", tmp_path / "my sweep"

    def trial(lr, activation):
        with log.open("a") as file:
            print(lr, file=file)
        return {"trainer": fit(lr, activation), "row": POINTS[0]}

    def run(*rates, function=trial):
        log.write_text("")
        result = nf.sweep(function, {"lr": rates, "activation": [nf.tanh]}, client, folder=folder)
        return result.trials, sorted(log.read_text().split())

    (first, _), ran = run(0.1, -1)
    assert ran == ["-1", "0.1"]
    (_, again, _), ran = run(0.2, np.float64(0.1), -1)
    assert ran == ["-1", "0.2"]
    assert again.history == first.history
    np.testing.assert_equal([again.results, again.weights], [first.results, first.weights])
    with pytest.warns(UserWarning, match="different version of the function"):
        assert run(0.1, function=lambda lr, activation: {})[0][0].weights
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    with pytest.warns(UserWarning, match="truncated.*runs again"):
        assert run(0.1)[1] == ["0.1"]


def test_curves_stream_and_an_interrupt_keeps_what_is_finished(client, tmp_path, monkeypatch):
    frames = []

    def screen(frame):
        frames.append(frame["text/html"])
        if "1 finished, 2 running" in frames[-1] and "<svg" in frames[-1]:
            raise KeyboardInterrupt

    def trial(name):
        try:
            return {} if name == "<b>" else fit(0.01, epochs=10**9)
        finally:
            (tmp_path / name).touch()

    client.wait_for_workers(2)
    monkeypatch.setattr(displays, "_new_screen", lambda: screen)
    result = nf.sweep(trial, {"name": ["<b>", *"abcdefg"]}, client)
    assert [trial.status for trial in result.trials] == ["finished"] + ["cancelled"] * 7
    assert "&lt;b&gt;" in frames[-1]
    # The workers are free again, so the endless fits have stopped.
    assert client.gather([client.submit(len, w, workers=[w]) for w in client.nthreads()])
    assert len(list(tmp_path.iterdir())) == 3


def test_a_script_starts_and_ends_its_own_cluster_on_loopback(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, psutil, nbflow as nf\n"
        "def trial(n, parent=os.getpid()):\n"
        "    both = psutil.Process(parent), psutil.Process()\n"
        "    ours = [c for p in both for c in p.net_connections() if c.status == 'LISTEN']\n"
        "    return {'hosts': {c.laddr.ip for c in ours}, 'pid': os.getpid()}\n"
        "found = [t.results for t in nf.sweep(trial, {'n': [1, 2]}).trials]\n"
        "print([(f['hosts'], psutil.pid_exists(f['pid'])) for f in found])\n"
    )
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert printed.strip() == str([({"127.0.0.1"}, False)] * 2)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"lr": 0.1}, r"Write \[0.1\]"),
        ({"lr": "0.1"}, "needs a list"),
        ({"lr": []}, "no values for 'lr'"),
        ({}, "no trials"),
        ([0.1], "list of dicts"),
        ({"rate": [0.1]}, r"cannot be called with \['rate'\]"),
        ({"lr": range(10**4), "epochs": range(10**4)}, "at most 10,000"),
        ({"lr": [nf.optim.SGD(0.1)]}, "Build them inside the trial"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_starts(grid, message):
    with pytest.raises(nf.NbflowError, match=message):
        nf.sweep(fit, grid)


def test_a_trial_is_scored_by_the_weights_that_it_keeps(client):
    def trial(lr):
        y, w = nf.placeholder(("batch",)), nf.variable(0.0, name="w")
        trainer = nf.Trainer(nf.mean((w - y) ** 2), nf.optim.SGD(lr))
        stop = nf.EarlyStopping(patience=2)
        trainer.fit({y: [2.0]}, epochs=9, validation={y: [1.0]}, callbacks=[stop])
        return trainer

    (done,) = nf.sweep(trial, {"lr": [0.25]}, client).trials
    assert (done.weights["w"], done.results["val_loss"]) == (1, 0)
    assert done.history["val_loss"][-1] > 0


def test_a_trial_can_start_processes(client):
    def trial(n):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return {"abs": pool.apply(abs, [n])}

    assert nf.sweep(trial, {"n": [-2]}, client).trials[0].results == {"abs": 2}


def test_trials_have_the_precision_which_a_folder_tells_apart(client, tmp_path):
    def run(**options):
        def trial(n):
            return {"precision": nf.default_session().precision}

        return nf.sweep(trial, {"n": [1, 2]}, client, folder=tmp_path, **options).trials[1].results

    assert run() == {"precision": "float32"}
    with pytest.warns(UserWarning, match="so the trials ran in float32") as warned:
        assert run(precision="bfloat16") == {"precision": "bfloat16"}
    assert len(warned) == 1
    with pytest.raises(nf.GraphError, match="precision is one of"):
        run(precision="half")


CELL = """
import functools, numpy as np
WIDTH, data, unused = 8, np.arange(3), 1
def helper(): return 2
class Net:
    def size(self): return 3
def train(lr=0.5, epochs=1, kind="a"):
    return {"n": len([WIDTH for _ in data]) * helper() * Net().size() * (kind in {"a", "b"})}
trial = functools.partial(train, kind="b")
"""


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("epochs=1", "epochs=50", "epochs"),
        ('kind="b"', 'kind="c"', "kind"),
        ("= 8,", "= 9,", "WIDTH"),
        ("arange(3)", "arange(4)", "data"),
        ("return 2", "return 4", "helper"),
        ("return 3", "return 4", "Net"),
        ("lr=0.5", "lr=0.7", None),
        ('kind="a"', 'kind="c"', None),
        ("(3), 1", "(3), 2\n\n", None),
    ],
)
def test_a_folder_says_what_has_changed_and_nothing_else(client, tmp_path, old, new, named):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        for text in (CELL, CELL.replace(old, new)):
            exec(text, names := {"__name__": "__main__"})
            nf.sweep(names["trial"], {"lr": [0.1]}, client, folder=tmp_path)
    said = [re.search("has changed: (.*?)\\.", str(each.message))[1] for each in warned]
    assert said == [named] * bool(named)


def test_a_trainer_with_phases_comes_back_from_a_folder_whole(client, tmp_path):
    def trial(lr):
        a, b = nf.variable(1.0, name="a"), nf.variable(2.0, name="b")
        phases = [nf.Phase(v.name, v * v, nf.optim.SGD(lr)) for v in (a, b)]
        trainer = nf.Trainer(phases)
        trainer.fit(epochs=2)
        return trainer

    ran, read = (nf.sweep(trial, {"lr": [0.1]}, client, folder=tmp_path).trials[0] for _ in "12")
    assert (read.history, read.results, read.seconds) == (ran.history, ran.results, ran.seconds)
    assert read.history.losses == ["a", "b"]
