"""`nf.save` and `nf.load`."""

import json
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nbflow as nf
from tests.train.models import AtStep, Model, assert_same_arrays, assert_same_run

safetensors = pytest.importorskip("safetensors.numpy")

ROOT = Path(__file__).parents[2]
VERSION_1 = Path(__file__).with_name("checkpoint_version_1.safetensors")
"""`Model().fit(epochs=3)`, stopped after step 6. It is never to be written again."""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_module_moves_to_another_back_end_under_its_paths(session, path):
    trained, fresh = Model(session, noisy=True).fit(), Model(nf.Session("reference"), noisy=True)
    nf.save(path, trained.net, session)
    nf.load(str(path), fresh.net, fresh.session)
    assert_same_arrays(fresh.weights(), trained.weights())
    assert_same_arrays(safetensors.load_file(path), trained.weights())


def test_a_dict_keeps_every_type_shape_and_name(path):
    values = {
        "scalar": np.float64(np.nan),
        "empty": np.zeros((0, 3), "float32"),
        "น้ำหนัก/a::b": np.arange(6, dtype="int32").reshape(2, 3).T,
        "optimizer/mask": np.array([True, False]),
        "trainer/pixels": np.array([255], "uint8"),
    }
    nf.save(path, {name: nf.variable(a, a.dtype) for name, a in values.items()})
    blank = {name: nf.variable(np.zeros_like(a), a.dtype) for name, a in values.items()}
    nf.load(path, blank)
    assert_same_arrays(nf.run(blank), {name: np.asarray(a) for name, a in values.items()})


def test_a_part_loads_from_a_trainer_and_from_another_program(path):
    trained, fresh = Model().fit(), Model()
    nf.save(path, trained.trainer)
    nf.load(path, {"layers.0.bias": fresh.net.layers[0].bias})
    expected = Model().weights() | {"layers.0.bias": trained.weights()["layers.0.bias"]}
    assert_same_arrays(fresh.weights(), expected)
    safetensors.save_file({"w": np.array([1.5, 2], "float16")}, path)
    w = nf.variable([0, 0])
    nf.load(path, {"w": w})
    assert nf.run(w).tolist() == [1.5, 2]


def test_a_new_process_resumes_to_the_bits_of_an_unbroken_run(backend, path):
    broken, whole = (Model(nf.Session(backend), noisy=True, seed=5) for _ in range(2))
    broken.fit(epochs=4, validation=broken.validation, callbacks=[AtStep(6, nf.Trainer.stop)])
    nf.save(path, broken.trainer)
    done = python(
        "import sys, nbflow as nf; from tests.train.models import Model\n"
        "model = Model(nf.Session(sys.argv[2]), noisy=True); nf.load(sys.argv[1], model.trainer)\n"
        "model.trainer.resume(model.data, validation=model.validation)\n"
        "nf.save(sys.argv[1], model.trainer)",
        *(path, backend),
    )
    assert done.returncode == 0, done.stderr
    nf.load(path, broken.trainer)
    assert_same_run(broken, whole.fit(epochs=4, validation=whole.validation))


def test_resume_after_a_load_asks_for_the_data(path):
    model = Model()
    model.fit(epochs=2, validation=model.validation, callbacks=[AtStep(2, nf.Trainer.stop)])
    nf.save(path, model.trainer)
    nf.load(path, (fresh := Model()).trainer)
    with pytest.raises(nf.FeedError, match=r"resume\(data=..., validation=...\)"):
        fresh.trainer.resume()


def test_the_version_1_file_still_loads_and_resumes():
    model = Model()
    nf.load(VERSION_1, model.trainer)
    assert (model.trainer.step, len(model.trainer.history.statistics)) == (6, 1)
    unbroken = [1.23804, 1.07073, 0.95846]  # the same fit, when the file was written
    assert model.trainer.resume(model.data)["loss"] == pytest.approx(unbroken, rel=1e-4)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on file sizes to set")
@pytest.mark.parametrize("written", [0, 100, 200_000])
def test_a_kill_during_a_save_leaves_the_file_before_it(path, written):
    """The kernel kills the process, with SIGXFSZ, once it has written that many bytes."""
    nf.save(path, {"w": nf.variable(np.ones(100_000))})
    before = path.read_bytes()
    done = python(
        "import resource, signal, sys, numpy as np, safetensors.numpy; from nbflow import *\n"
        "from nbflow import save; w = variable(np.zeros(100_000)); default_session()\n"
        "sys.dont_write_bytecode = True; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)\n"
        "save(sys.argv[1], {'w': w})",
        *(path, written),
    )
    assert done.returncode == -signal.SIGXFSZ, done.stderr
    assert [file.stat().st_size for file in path.parent.glob(".*.partial")] == [written]
    assert path.read_bytes() == before


def test_a_full_disk_leaves_the_file_before_it_and_no_litter(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    nf.save(path, Model().net)
    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        nf.save(path, Model(width=9).net)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def with_metadata(raw, **changes):
    length = int.from_bytes(raw[:8], "little")
    metadata = json.loads(raw[8 : 8 + length])["__metadata__"]
    return safetensors.save(safetensors.load(raw), metadata | changes)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The file was unpickled.",)


DAMAGE = {
    "empty": (lambda raw: b"", "truncated"),
    "cut in the header": (lambda raw: raw[:100], "truncated"),
    "cut in the data": (lambda raw: raw[:-1], "truncated"),
    "one bit": (lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), "checksum"),
    "line ends": (lambda raw: raw.replace(b"\0", b"\r\n"), "damaged"),
    "text": (lambda raw: b"version https://git-lfs.example/spec/v1\n", "not a safetensors file"),
    "newer": (lambda raw: with_metadata(raw, format_version="2"), "version 2, which is newer"),
    "other notes": (lambda raw: with_metadata(raw, notes='{"seed": 1}'), "checksum"),
    "pickle": (lambda raw: pickle.dumps(Trap()), "never unpickles"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_and_changes_nothing(path, damage):
    spoil, cause = DAMAGE[damage]
    path.write_bytes(spoil(VERSION_1.read_bytes()))
    model = Model(nf.Session("reference"))
    with pytest.raises(nf.FormatError, match=cause) as caught:
        nf.load(path, model.trainer)
    assert str(path) in str(caught.value)
    assert_same_run(model, Model(nf.Session("reference")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 9}, r"layers.0.weight has shape \(5, 8\) in the file, but \(5, 9\) here"),
        ({"noisy": True}, "layers.4.weight is missing from the file"),
        ({"optimizer": nf.optim.SGD(0.1)}, "optimizer/SGD/lr is missing from the file"),
    ],
)
def test_a_file_of_another_model_changes_nothing(options, message):
    model = Model(**options)
    before = model.state()
    with pytest.raises(nf.FormatError, match=message):
        nf.load(VERSION_1, model.trainer)
    assert_same_arrays(model.state(), before)
    assert model.trainer.step == 0


def test_weights_from_another_session_are_not_saved_untrained(path):
    model = Model(nf.Session("reference")).fit()
    with pytest.raises(nf.GraphError, match="trained in another session"):
        nf.save(path, model.net)
    assert not path.exists()


def test_other_mistakes_are_named(path):
    model = Model()
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        nf.load(path, model.net)
    with pytest.raises(nf.GraphError, match="The path comes first"):
        nf.save(model.net, path)
    with pytest.raises(nf.GraphError, match="Build the model first"):
        nf.load(path)
    with pytest.raises(nf.GraphError, match="not of a list"):
        nf.save(path, [model.net])
    with pytest.raises(nf.GraphError, match="maps names to variables"):
        nf.save(path, {"loss": model.loss})
    nf.save(path, model.net)
    with pytest.raises(nf.FormatError, match="holds only weights"):
        nf.load(path, model.trainer)
