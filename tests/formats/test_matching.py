"""Loading a part, under other names, or into a model that was built in another way."""

import json
import warnings

import numpy as np
import pytest

import nbflow as nf
from nbflow import nn
from nbflow.formats import checkpoint_file
from nbflow.formats.files import require_writable
from tests.train.models import assert_same_arrays

safetensors = pytest.importorskip("safetensors.numpy")
X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def trainer_of(y, lr=0.05, steps=0):
    trainer = nf.Trainer(nf.mean((y - 1) ** 2), nf.optim.Adam(lr), quiet=True)
    if steps:
        trainer.fit(steps=steps)
    return trainer


def assert_same_weights(a, b):
    assert_same_arrays(nf.run(a.variables()), nf.run(b.variables()))


class Pair(nn.Module):
    def __init__(self):
        self.decode, self.encode = nn.Dense(3, 3), nn.Dense(3, 3)


def test_a_file_loads_whatever_the_model_has_been_wrapped_in(path):
    old, new = nn.Sequential(nn.Dense(3, 2)), nn.Sequential(nn.Dense(3, 2))
    nf.save(path, trainer_of(old(X), steps=2))
    y = new(X)
    nn.Sequential(new, nf.softmax)(X)
    nf.load(path, trainer_of(y))
    assert_same_weights(new, old)


def test_a_file_without_a_layout_keeps_the_keys_of_a_wrapper(path):
    old, new = nn.Dense(3, 2), nn.Dense(3, 2)
    nf.save(path, trainer_of(nn.Sequential(old)(X), steps=2))
    contents = checkpoint_file.read(path)
    checkpoint_file.write(path, contents.arrays, contents.notes)
    y = new(X)
    nn.Sequential(new)(X)
    nf.load(path, trainer_of(y))
    assert_same_weights(new, old)


def test_layers_that_were_made_in_another_order_get_their_own_weights_and_state(path):
    first, second, new_second, new_first = (nn.Dense(3, 3) for _ in range(4))
    saved, loaded = trainer_of(second(first(X)), steps=2), trainer_of(new_second(new_first(X)))
    nf.save(path, saved)
    nf.load(path, loaded)
    saved.fit(steps=2)
    loaded.fit(steps=2)
    assert_same_weights(new_first, first)
    assert_same_weights(new_second, second)


def test_layers_that_nothing_tells_apart_are_not_guessed(path):
    a, b, new_b, new_a = (nn.Dense(3, 3, bias=False) for _ in range(4))
    nf.save(path, trainer_of(a(X) - b(X)))
    loaded, swap = trainer_of(new_a(X) - new_b(X)), {"weight": "weight#2", "weight#2": "weight"}
    with pytest.raises(nf.FormatError, match="another order") as caught:
        nf.load(path, loaded)
    assert f"rename={swap}" in str(caught.value)
    nf.load(path, loaded, rename=swap)
    assert_same_weights(new_a, a)


def test_a_trainers_file_loads_into_a_module_whose_parts_were_called(path):
    old, new = Pair(), Pair()
    nf.save(path, trainer_of(old.decode(old.encode(X)), steps=2))
    nf.load(path, new)
    assert_same_weights(new, old)


def test_one_of_two_networks_is_found_in_a_trainers_file_or_asked_for(path):
    def build():
        return [nn.Sequential(nn.Dense(3, n)) for n in (3, 3, 1)]

    (a, b, c), (new_a, _, new_c) = build(), build()
    nf.save(path, trainer_of(c(b(a(X)))))
    nf.load(path, new_c, strict=False)
    assert_same_weights(new_c, c)
    with pytest.raises(nf.FormatError, match="2 modules like this one"):
        nf.load(path, new_a, strict=False)


def test_a_partial_load_says_what_it_left(path):
    old = nn.Sequential(nn.Dense(3, 4), nn.Dense(4, 2, bias=False), nn.LayerNorm(2))
    new = nn.Sequential(nn.Dense(3, 4), nn.Dense(4, 5))
    nf.save(path, old)
    report = nf.load(path, new, strict=False)
    assert report == (
        ["layers.0.weight", "layers.0.bias"],
        ["layers.1.bias"],
        ["layers.2.bias", "layers.2.scale"],
        ["layers.1.weight"],
    )
    assert "another shape or type: layers.1.weight" in repr(report)
    assert_same_weights(new[0], old[0])
    with pytest.raises(nf.FormatError, match="nothing was loaded"):
        nf.load(path, Pair(), strict=False)


@pytest.mark.parametrize(
    "rename",
    [
        {"encode": "layers.0", "decode": "layers.1"},
        {"": "layers.1", "encode.": "layers.0.", "decode": "layers.1."},
        lambda key: key.replace("encode", "layers.0").replace("decode", "layers.1"),
    ],
)
def test_keys_are_renamed(path, rename):
    old, new = Pair(), nn.Sequential(nn.Dense(3, 3), nn.Dense(3, 3))
    nf.save(path, old)
    nf.load(path, new, rename=rename)
    assert_same_weights(new[0], old.encode)
    assert_same_weights(new[1], old.decode)


def test_a_rename_that_cannot_be_meant_is_refused(path):
    nf.save(path, Pair())
    with pytest.raises(nf.FormatError, match="the file has no 'enc'"):
        nf.load(path, nn.Dense(3, 3), rename={"enc": ""})
    with pytest.raises(nf.GraphError, match="for both"):
        nf.load(path, nn.Dense(3, 3), rename={"encode": "", "decode": ""})


def adapted(seed=0):
    nf.seed(seed)
    return nn.add_lora(nn.Sequential(nn.Dense(3, 50), nf.tanh, nn.Dense(50, 1)), 1)


def test_a_file_of_adapters_loads_onto_the_same_base_only(path):
    old, new, other = adapted(), adapted(), adapted(seed=1)
    trainer_of(old(X), steps=3)
    nf.save(path, old, trainable_only=True)
    assert {key.rpartition(".")[2] for key in safetensors.load_file(path)} == {"lora_a", "lora_b"}
    nf.load(path, new)
    assert_same_weights(new, old)
    with pytest.raises(nf.FormatError, match=r"layers\.0\.weight was left out of the file"):
        nf.load(path, other)
    assert nf.load(path, other, strict=False).missing == ["layers.0.weight", "layers.2.weight"]


def test_a_trainer_resumes_from_a_file_of_adapters(path):
    old, new = adapted(), adapted()
    saved, loaded = trainer_of(old(X), steps=3), trainer_of(new(X))
    nf.save(path, saved, trainable_only=True)
    assert not any(key.endswith("weight") for key in safetensors.load_file(path))
    nf.load(path, loaded)
    assert saved.fit(steps=2)["loss"] == loaded.fit(steps=2)["loss"]


def test_statistics_that_training_moved_count_as_trained(path):
    net = nn.Sequential(nn.Dense(3, 3).freeze(), nn.BatchNorm(3))
    trainer_of(net(X), steps=1)
    nf.save(path, net, trainable_only=True)
    assert set(safetensors.load_file(path)) == set(net[1:].variables())


def test_a_rate_that_a_load_changes_is_told(path, capsys):
    saved = trainer_of(nf.variable(0.0), lr=0.5)
    saved.set_learning_rate(0.25)
    nf.save(path, saved)
    with warnings.catch_warnings(action="error"):
        nf.load(path, saved)
        assert not capsys.readouterr().out
        nf.load(path, trainer_of(nf.variable(0.0), lr=0.5))
    assert "rate is now 0.25" in capsys.readouterr().out
    with pytest.warns(UserWarning, match=r"now 0\.25.*set_learning_rate\(0\.001\)"):
        nf.load(path, trainer_of(nf.variable(0.0), lr=0.001))


def test_bfloat16_is_read_and_an_unknown_type_is_named(path):
    def write(dtype, count):
        header = json.dumps({"w": {"dtype": dtype, "shape": [count], "data_offsets": [0, 4]}})
        path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + b"\xc0\xbf\x20\x41")

    write("BF16", 2)
    nf.load(path, {"w": (w := nf.variable([0, 0]))})
    assert nf.run(w).tolist() == [-1.5, 10]
    write("F8_E4M3", 4)
    with pytest.raises(nf.FormatError, match="has the type F8_E4M3"):
        nf.load(path, {"w": w})


def test_a_failed_save_names_the_users_file(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    for target in tmp_path / "file" / "model", tmp_path / "folder":
        with pytest.raises(OSError) as caught:
            nf.save(target, Pair())
        assert (caught.value.filename, caught.value.filename2) == (str(target), None)
    with pytest.raises(NotADirectoryError, match="is a file"):
        require_writable(tmp_path / "file")
    assert sorted(file.name for file in tmp_path.rglob("*")) == ["file", "folder"]


def test_the_options_may_be_given_by_position(tmp_path):
    file, net = (
        tmp_path / "part.safetensors",
        nf.nn.Sequential(nf.nn.Dense(2, 2), nf.nn.Dense(2, 3)),
    )
    net[0].freeze()
    nf.save(file, net, True)
    report = nf.load(file, nf.nn.Dense(2, 3), False, {"layers.1": ""})
    assert (sorted(report.loaded), report.unexpected) == (["bias", "weight"], [])
    assert nf.load(file, net, nf.default_session()) is None
