"""Four ways to train beyond one loss and one optimiser, built the same way every time.

`python -m tests.train.recipes FOLDER BACKEND` finishes the fits that are saved in that folder.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import nbflow as nf
from nbflow import nn

ROWS = 22


def rows(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(ROWS, *shape)).astype("float32")


def mlp(*sizes):
    return nn.Sequential(nn.Dense(*sizes[:2]), nf.tanh, nn.Dense(*sizes[1:]))


def wgan(session, noisy):
    real, z, mix = (nf.placeholder(("batch", n)) for n in (2, 3, 1))
    data = {real: rows(2), z: rows(3, seed=1), mix: abs(rows(1, seed=2)) % 1}
    if noisy:
        z, mix, data = nf.random_normal(z.shape), nf.random_uniform(mix.shape), {real: rows(2)}
    generator, critic = mlp(3, 4, 2), mlp(2, 4, 1)
    fake = generator(z)
    between = mix * real + (1 - mix) * fake
    penalty = nf.mean((nf.norm(nf.grad(nf.sum(critic(between)), between), 1) - 1) ** 2)
    gap = nf.mean(critic(fake)) - nf.mean(critic(real))
    phases = [
        nf.Phase("critic", gap + 10 * penalty, nf.optim.Adam(0.01, (0.5, 0.9), 1e-3), critic, 5),
        nf.Phase("generator", -nf.mean(critic(fake)), nf.optim.Adam(0.02, (0.5, 0.9)), generator),
    ]
    return SimpleNamespace(trainer=nf.Trainer(phases, session=session, quiet=True), **locals())


def classifier(noisy):
    x, y = nf.placeholder(("batch", 3)), nf.placeholder(("batch",), "int64")
    body = nn.Sequential(nn.Dense(3, 4, bias=False), nn.BatchNorm(4), nf.tanh)
    head = nn.Dense(4, 2)
    loss = nf.softmax_cross_entropy(head(nf.dropout(body(x), keep_prob=0.8 if noisy else 1)), y)
    return SimpleNamespace(data={x: rows(3) + 1, y: rows() > 0}, **locals())


def frozen(session, noisy):
    job = classifier(noisy)
    job.body.freeze()
    job.trainer = nf.Trainer(job.loss, nf.optim.Adam(0.01), session=session, quiet=True)
    return job


def unfrozen(session, noisy, job=None):
    job = job or classifier(noisy)
    job.body.unfreeze()
    biases = [job.head.bias, job.body.layers[1].bias]
    adam = nf.optim.AdamW(0.01, weight_decay=0.5).group(job.body, lr_scale=0.1)
    job.trainer = nf.Trainer(
        job.loss, adam.group(biases, weight_decay=0), session=session, quiet=True
    )
    return job


def accumulated(session, noisy, accumulate=4):
    x, y = nf.placeholder(("batch", 3)), nf.placeholder(("batch", 1))
    net = mlp(3, 4, 1)
    guess = net(nf.dropout(nn.BatchNorm(3)(x), keep_prob=0.8) if noisy else x)
    trainer = nf.Trainer(
        nf.mean_squared_error(guess, y),
        nf.optim.SGD(0.1, momentum=0.9, clip_norm=0.5),
        metrics={"worst": nf.max(abs(guess - y)), "spread": nf.var(guess)},
        accumulate=accumulate,
        session=session,
        quiet=True,
    )
    return SimpleNamespace(data={x: rows(3), y: 3 * rows(1, seed=1)}, size=2, **locals())


def diffusion(session, noisy):
    clean, noise, kept = (nf.placeholder(("batch", n)) for n in (2, 2, 1))
    data = {clean: rows(2), noise: rows(2, seed=1), kept: abs(rows(1, seed=2)) % 1}
    if noisy:
        noise, kept = nf.random_normal(noise.shape), nf.random_uniform(kept.shape)
        data = {clean: rows(2)}
    net = mlp(3, 4, 2)
    guess = net(nf.concatenate([nf.sqrt(kept) * clean + nf.sqrt(1 - kept) * noise, kept], 1))
    ema, loss = nf.optim.EMA(net, 0.8), nf.mean_squared_error(guess, noise)
    trainer = nf.Trainer(
        loss, nf.optim.Adam(0.05), updates=ema.updates(), session=session, quiet=True
    )
    return SimpleNamespace(**locals())


RECIPES = {recipe.__name__: recipe for recipe in (wgan, frozen, unfrozen, accumulated, diffusion)}


def build(name, backend, noisy=True, **options):
    nf.seed(0)
    return RECIPES[name](nf.Session(backend), noisy, **options)


def fit(job, **options):
    options = {"epochs": 3, "batch_size": getattr(job, "size", 8)} | options
    return job.trainer.fit(job.data, **options)


def keepers(folder):
    return [nf.CSVLog(folder / "log.csv"), nf.Checkpoint(folder)]


if __name__ == "__main__":
    for folder in Path(sys.argv[1]).glob("*/cut*"):
        job = build(folder.parent.name, sys.argv[2])
        nf.load(folder / "last.safetensors", job.trainer)
        job.trainer.resume(job.data, callbacks=keepers(folder))
        nf.save(folder / "end.safetensors", job.trainer)
