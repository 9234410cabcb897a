"""Phases, freezing, groups, accumulation and averages: against PyTorch, and across interrupts."""

import subprocess
import sys

import numpy as np
import pytest

import nbflow as nf
from nbflow.formats import checkpoint_file
from nbflow.train.stepping.accumulation import Accumulating
from tests.train import recipes
from tests.train.models import AtStep, assert_same_arrays, interrupt

BACKENDS = [
    "reference",
    pytest.param("cpu", marks=pytest.mark.slow),
    pytest.param("gpu", marks=pytest.mark.gpu),
]
on_each_backend = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def twin(torch, module):
    """Its variables as PyTorch's leaves, by path."""
    variables = module.variables().items()
    return {k: torch.tensor(v.initial, requires_grad="running" not in k) for k, v in variables}


def mlp(weights, x):
    first, first_bias, second, second_bias = weights.values()
    return (x @ first + first_bias).tanh() @ second + second_bias


def batches(torch, job, size, epochs=3):
    arrays = [torch.tensor(array) for array in job.data.values()]
    return [[a[n : n + size] for a in arrays] for n in range(0, recipes.ROWS, size)] * epochs


def descend(optimizer, loss, before_step=lambda: None):
    optimizer.zero_grad()
    loss.backward()
    before_step()
    optimizer.step()
    return loss.item()


def assert_weights(job, module, expected):
    for path, variable in module.variables().items():
        (got,) = job.trainer.session.read([variable])
        np.testing.assert_allclose(got, expected[path].detach(), atol=1e-4, err_msg=path)


@on_each_backend
def test_a_wgan_with_a_gradient_penalty_and_five_critic_steps(backend, torch):
    job = recipes.build("wgan", backend, noisy=False)
    history = recipes.fit(job, shuffle=False, epochs=2)
    generator, critic = twin(torch, job.generator), twin(torch, job.critic)
    for_critic = torch.optim.Adam(critic.values(), 0.01, (0.5, 0.9), 1e-3)
    for_generator = torch.optim.Adam(generator.values(), 0.02, (0.5, 0.9))
    losses = {"critic": [], "generator": []}
    for real, z, mix in batches(torch, job, 8, epochs=2):
        for _ in range(5):
            fake = mlp(generator, z)
            between = mix * real + (1 - mix) * fake
            (slope,) = torch.autograd.grad(mlp(critic, between).sum(), between, create_graph=True)
            gap = mlp(critic, fake).mean() - mlp(critic, real).mean()
            last = descend(for_critic, gap + 10 * ((slope.norm(dim=1) - 1) ** 2).mean())
        losses["critic"].append(last)
        losses["generator"].append(descend(for_generator, -mlp(critic, mlp(generator, z)).mean()))
    assert list(history) == history.losses == ["critic", "generator"]
    for name, values in losses.items():
        np.testing.assert_allclose(history.steps[name], values, atol=1e-3)
    assert_weights(job, job.generator, generator)
    assert_weights(job, job.critic, critic)


@on_each_backend
def test_fine_tuning_frozen_and_then_with_two_rates_and_no_decay_on_biases(backend, torch):
    job = recipes.build("frozen", backend, noisy=False)
    body, head = twin(torch, job.body), twin(torch, job.head)
    weight, scale, bias, mean, variance = body.values()

    def train(optimizer, training):
        losses = []
        for x, y in batches(torch, job, 8):
            h = torch.nn.functional.batch_norm(x @ weight, mean, variance, scale, bias, training)
            logits = h.tanh() @ head["weight"] + head["bias"]
            losses.append(descend(optimizer, torch.nn.functional.cross_entropy(logits, y.long())))
        np.testing.assert_allclose(recipes.fit(job, shuffle=False).steps["loss"], losses, atol=1e-4)
        assert_weights(job, job.body, body)
        assert_weights(job, job.head, head)

    train(torch.optim.Adam(head.values(), 0.01), training=False)
    recipes.unfrozen(job.trainer.session, False, job)
    groups = [
        {"params": [weight, scale], "lr": 0.001},
        {"params": [bias], "lr": 0.001, "weight_decay": 0},
        {"params": [head["weight"]]},
        {"params": [head["bias"]], "weight_decay": 0},
    ]
    train(torch.optim.AdamW(groups, 0.01, weight_decay=0.5), training=True)


@on_each_backend
def test_four_accumulated_batches_are_one_large_one(backend, torch):
    job = recipes.build("accumulated", backend, noisy=False)
    history, net = recipes.fit(job, shuffle=False, batch_size=3), twin(torch, job.net)
    sgd = torch.optim.SGD(net.values(), 0.1, momentum=0.9)

    def clip():
        assert torch.nn.utils.clip_grad_norm_(net.values(), 0.5) > 0.5

    losses = [
        descend(sgd, ((mlp(net, x) - y) ** 2).mean(), clip) for x, y in batches(torch, job, 12)
    ]
    assert history.batch_sizes == [12, 10] * 3  # the last is 3 + 3 + 3 + 1
    np.testing.assert_allclose(history.steps["loss"], losses, rtol=1e-4)
    assert_weights(job, job.net, net)

    small = recipes.fit(recipes.build("accumulated", backend, False), batch_size=3)
    large = recipes.fit(recipes.build("accumulated", backend, False, accumulate=1), batch_size=12)
    for name in large:
        assert small[name] == pytest.approx(large[name], rel=1e-4)


@on_each_backend
def test_a_diffusion_loss_with_averaged_weights_for_sampling(backend, torch):
    job = recipes.build("diffusion", backend, noisy=False)
    history, net = recipes.fit(job, shuffle=False), twin(torch, job.net)
    adam, losses = torch.optim.Adam(net.values(), 0.05), []
    averages = {path: weights.detach() for path, weights in twin(torch, job.net).items()}

    def guess(weights, clean, noise, kept):
        return mlp(weights, torch.cat([kept.sqrt() * clean + (1 - kept).sqrt() * noise, kept], 1))

    for batch in batches(torch, job, 8):
        losses.append(descend(adam, ((guess(net, *batch) - batch[1]) ** 2).mean()))
        averages = {k: 0.8 * averages[k] + 0.2 * net[k].detach() for k in net}
    np.testing.assert_allclose(history.steps["loss"], losses, rtol=1e-4)
    sample = job.trainer.predict(nf.substitute(job.guess, job.ema.averages), job.data)
    expected = guess(averages, *batches(torch, job, recipes.ROWS)[0])
    np.testing.assert_allclose(sample, expected, atol=1e-4)


def interrupt_at_program(monkeypatch, count):
    """Between two of the programs that make up accumulated steps."""
    call, calls = Accumulating._call, iter(range(10**6))

    def counted(*arguments):
        if next(calls) == count:
            raise KeyboardInterrupt
        return call(*arguments)

    monkeypatch.setattr(Accumulating, "_call", counted)


@on_each_backend
def test_each_resumes_bit_for_bit_in_a_new_process_and_logs_each_row_once(
    backend, tmp_path, monkeypatch
):
    for name in recipes.RECIPES:
        job = recipes.build(name, backend)
        recipes.fit(job, callbacks=recipes.keepers(tmp_path / name))
        nf.save(tmp_path / name / "end.safetensors", job.trainer)
        for step in (3, 5):
            job, cut = recipes.build(name, backend), [AtStep(step, interrupt)]
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                if name == "accumulated":
                    cut = interrupt_at_program(patch, {3: 17, 5: 44}[step]) or []
                recipes.fit(job, callbacks=recipes.keepers(tmp_path / name / f"cut{step}") + cut)
            assert 0 < job.trainer.step < 9
    command = [sys.executable, "-m", "tests.train.recipes", tmp_path, backend]
    subprocess.run(command, check=True, timeout=300)
    folders = list(tmp_path.glob("*/cut*"))
    assert len(folders) == 10
    for folder in folders:
        cut, whole = (checkpoint_file.read(f / "end.safetensors") for f in (folder, folder.parent))
        assert_same_arrays(cut.arrays, whole.arrays)
        assert (folder / "log.csv").read_text() == (folder.parent / "log.csv").read_text()
