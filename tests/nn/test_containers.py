"""What a module holds: freezing it, copying it, slicing it, and other libraries' habits."""

import copy
import dataclasses
import pickle
import warnings

import numpy as np
import pytest

import nbflow as nf
from nbflow import nn
from nbflow.nn.keys import variables_by_key

X = np.array([[1.0, 2.0], [-1.0, 0.5]], "float32")
COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x))}


def train(loss, steps=3, **options):
    nf.Trainer(loss, nf.optim.SGD(0.05), quiet=True, **options).fit(steps=steps)


def changed(module):
    values = nf.run(module.variables())
    return {p for p, v in module.variables().items() if not np.array_equal(values[p], v.initial)}


class Tied(nn.Module):
    def __init__(self):
        self.inner = nn.Sequential(nn.Dense(2, 2), nf.relu, nn.BatchNorm(2), nf.softmax)
        self.back = self.inner[0].weight.T * nf.constant([1.0, 2.0])

    def __call__(self, x):
        return self.inner(x) @ self.back


@pytest.mark.parametrize(
    "freeze",
    [
        nn.Module.freeze,
        lambda module: setattr(module, "trainable", False),
        lambda module: setattr(module, "requires_grad", False),
    ],
)
def test_a_frozen_module_is_left_alone_until_it_is_unfrozen(freeze):
    body, head = nn.Sequential(nn.Dense(2, 2)), nn.Dense(2, 1)
    loss = nf.mean((head(body(X)) - 3) ** 2)
    freeze(body)
    train(loss)
    assert (changed(body), changed(head)) == (set(), {"weight", "bias"})
    assert "6 parameters, frozen" in repr(body)
    assert body.unfreeze() is body
    assert getattr(body, "trainable", True)
    train(loss)
    assert changed(body) == set(body.variables())


def test_unfreezing_does_not_make_statistics_trainable():
    assert not nn.BatchNorm(2).freeze().unfreeze().running_mean.trainable


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_has_the_trained_weights_and_goes_its_own_way(way):
    net = Tied()
    train(nf.mean((net(X) - 5) ** 2))
    net.inner[2].freeze()
    trained, twin = nf.run(net(X)), COPIES[way](net)
    assert twin.inner[1] is nf.relu
    assert not twin.inner[2].scale.trainable
    np.testing.assert_array_equal(nf.run(twin(X)), trained)
    train(nf.mean(twin(X) ** 2))
    assert not np.array_equal(nf.run(twin(X)), trained)
    np.testing.assert_array_equal(nf.run(net(X)), trained)


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_of_a_variable_has_its_value_at_that_time(way):
    w = nf.variable(1.0, "float64")
    nf.default_session().assign(w, 2)
    twin = COPIES[way]({"w": w})["w"]
    nf.default_session().assign(w, 3)
    assert (nf.run(twin), twin.dtype) == (2, "float64")


def test_a_module_of_another_session_is_not_copied_untrained():
    net, session = nn.Dense(2, 1), nf.Session("reference")
    train(nf.mean(net(X) ** 2), session=session)
    with pytest.raises(nf.GraphError, match="trained in another"):
        copy.deepcopy(net)


@pytest.mark.parametrize("called", [False, True])
def test_weights_that_a_module_does_not_hold_are_reported(tmp_path, called):
    inner = nn.Dense(2, 2)
    net = nn.Sequential(nn.Dense(2, 2), lambda h: h + inner(h))
    if called:
        net(X)
    actions = {
        "saved": lambda module: nf.save(tmp_path / "m", module),
        "loaded": lambda module: nf.load(tmp_path / "m", module),
        "copied": copy.deepcopy,
        "frozen": nn.Module.freeze,
    }
    for word, action in actions.items():
        with pytest.warns(UserWarning, match=f"(?s)are not {word}.*inner = nn.Dense"):
            action(net)
    net.inner = inner
    with warnings.catch_warnings(action="error"):
        nf.save(tmp_path / "m", net)


def test_weights_that_are_passed_in_are_not_reported():
    class Apply(nn.Module):
        def __call__(self, x, layer):
            return layer(x)

    apply = Apply()
    apply(nf.variable(X), layer=nn.Dense(2, 2))
    with warnings.catch_warnings(action="error"):
        apply.freeze()


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}, {"unsafe_hash": True}])
def test_a_dataclass_is_a_module(options):
    @dataclasses.dataclass(**options)
    class Chain(nn.Module):
        layers: list

        def __call__(self, x):
            return self.layers[0](x)

    net = Chain([nn.Dense(2, 1)])
    assert {net: 1}[net] == 1
    assert list(net.freeze().variables()) == ["layers.0.weight", "layers.0.bias"]
    np.testing.assert_array_equal(*nf.run([copy.deepcopy(net)(X), net(X)]))


def test_a_sequential_is_indexed_and_sliced_like_a_list():
    net = nn.Sequential([nn.Dense(2, 3), nf.tanh]).add(nn.Dense(3, 1))
    assert (len(net), list(net), net[-1]) == (3, net.layers, net.layers[2])
    np.testing.assert_array_equal(*nf.run([net[1:][1:](net[:2](X)), net(X)]))
    assert list(net[1:][1:].variables()) == ["layers.2.weight", "layers.2.bias"]
    assert nn.Sequential()


@pytest.mark.parametrize(
    ("layer", "remedy"),
    [
        (nn.Flatten, r"Flatten\(\.\.\.\)"),
        ("relu", "nf.relu"),
        (nf.placeholder((1, 2)), "Leave the input out"),
        ([nf.relu], "Unpack"),
        (None, "given None"),
    ],
)
def test_a_sequential_refuses_what_is_no_layer(layer, remedy):
    with pytest.raises(nf.GraphError, match=remedy) as caught:
        nn.Sequential(nn.Dense(2, 2), layer)
    assert "test_containers.py" in str(caught.value)


def test_habits_from_pytorch_and_keras_work_or_are_answered():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.training = nn.Dense(2, 1), True

        def forward(self, x):
            return self.fc(x)

    with warnings.catch_warnings(action="error"):
        net = Net()
        net.training = False
    assert list(variables_by_key([net(X)])) == ["fc.weight", "fc.bias"]
    assert not hasattr(net, "eval")
    with pytest.raises(nf.NbflowError, match=r"variables\(\)"):
        net.parameters()
    with pytest.warns(UserWarning, match="changes nothing"):
        net.fc.training = False
    with pytest.warns(UserWarning, match=r"assign\(layer\.weight"):
        net.fc.weight = np.ones((2, 1))
    with pytest.raises(nf.NbflowError, match="belongs to the run"):
        nn.Sequential(net)(X, training=True)


def test_keys_depend_only_on_the_graph_that_is_asked_about():
    net = nn.Sequential(nn.Dense(2, 2))
    y, _ = nf.scan(lambda h, row: (net(h), None), nf.constant(X), nf.zeros((3,)))
    wrapped = nn.Sequential(net, nf.softmax)(X)
    assert list(variables_by_key([y])) == ["layers.0.weight", "layers.0.bias"]
    assert list(variables_by_key([wrapped])) == [f"layers.0.{key}" for key in net.variables()]


@pytest.mark.parametrize("mode", ["2", "2 --full"])
def test_autoreload_changes_the_call_of_an_existing_module(kernel, tmp_path, mode):
    source = """from nbflow import nn
class Net(nn.Sequential):
    def __call__(self, x):
        return super().__call__(x) * {}
"""
    (tmp_path / "edited.py").write_text(source.format(2))
    kernel.run(f"%load_ext autoreload\n%autoreload {mode}\nfrom edited import Net\nold = Net()")
    kernel.run(
        f"import os, pathlib; file = pathlib.Path('edited.py')\n"
        f"file.write_text({source.format(3)!r}); os.utime(file, (file.stat().st_mtime + 5,) * 2)"
    )
    kernel.run("import nbflow as nf; found = [old(1), Net()(1), old(nf.ones(2)).name]")
    kernel.run("pathlib.Path('result').write_text(str(found))")
    assert (tmp_path / "result").read_text() == "[3, 3, 'Net/multiply']"
