"""Short programs from research, written with public names, against PyTorch or SciPy."""

import numpy as np
import pytest
from scipy import stats

import nbflow as nf
from nbflow import nn


@pytest.fixture(autouse=True)
def doubles():
    nf.set_default_float("float64")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def close(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        theirs = theirs.detach() if hasattr(theirs, "detach") else theirs
        np.testing.assert_allclose(ours, np.asarray(theirs), rtol=1e-8, atol=1e-11)


def twins(torch, inputs, outputs):
    """A small network with its weights, and the same in PyTorch."""
    net = nn.Sequential(nn.Dense(inputs, 6), nf.tanh, nn.Dense(6, outputs))
    weights = list(net.variables().values())

    def peer(p, x):
        return torch.tanh(torch.as_tensor(x) @ p[0] + p[1]) @ p[2] + p[3]

    return net, weights, peer, [torch.tensor(w.initial, requires_grad=True) for w in weights]


def test_a_step_of_dp_sgd(session, torch):
    net, weights, peer, p = twins(torch, 4, 3)
    x, y = nf.placeholder(("batch", 4)), nf.placeholder(("batch",), "int64")
    each = nf.vmap(lambda x, y: nf.grad(nf.softmax_cross_entropy(net(x), y), weights))(x, y)
    lengths = nf.sqrt(sum(nf.sum(nf.flatten(g) ** 2, 1) for g in each))
    scales = nf.minimum(1, 1.5 / lengths)
    noise = [nf.random_normal(w.shape, std=0.3) for w in weights]
    updates = {
        w: w - 0.1 * (nf.einsum("b,b...->...", scales, g) + z) / x.shape[0]
        for w, g, z in zip(weights, each, noise, strict=True)
    }
    rows, labels = normal(7, 4), np.arange(7) % 3
    drawn, factors = session.compile([noise, scales], updates=updates)({x: rows, y: labels})
    assert factors.min() < 1 == factors.max()

    totals = [torch.tensor(z) for z in drawn]
    for row, label in zip(rows, torch.tensor(labels), strict=True):
        gs = torch.autograd.grad(torch.nn.functional.cross_entropy(peer(p, row), label), p)
        scale = min(1, 1.5 / torch.cat([g.flatten() for g in gs]).norm())
        totals = [total + scale * g for total, g in zip(totals, gs, strict=True)]
    close(session.run(weights), [w - 0.1 * total / 7 for w, total in zip(p, totals, strict=True)])


def test_a_step_of_second_order_maml(session, torch):
    net, weights, peer, p = twins(torch, 2, 1)
    x, y = nf.placeholder(("batch", 2)), nf.placeholder(("batch", 1))
    loss = nf.mean_squared_error(net(x), y)

    def after_adapting(support_x, support_y, query_x, query_y):
        slopes = nf.grad(nf.substitute(loss, {x: support_x, y: support_y}), weights)
        adapted = {w: w - 0.3 * g for w, g in zip(weights, slopes, strict=True)}
        return nf.substitute(loss, adapted | {x: query_x, y: query_y})

    tasks = normal(3, 5, 2), normal(3, 5, 1), normal(3, 4, 2), normal(3, 4, 1)
    got = session.run(nf.grad(nf.mean(nf.vmap(after_adapting)(*tasks)), weights))

    total = 0
    for sx, sy, qx, qy in zip(*map(torch.tensor, tasks), strict=True):
        gs = torch.autograd.grad(((peer(p, sx) - sy) ** 2).mean(), p, create_graph=True)
        total += ((peer([w - 0.3 * g for w, g in zip(p, gs, strict=True)], qx) - qy) ** 2).mean()
    close(got, torch.autograd.grad(total / 3, p))


def test_the_marginal_likelihood_of_a_gaussian_process(session):
    x, y, logs = nf.placeholder(("n",)), nf.placeholder(("n",)), nf.variable([0.2, -0.3, -2.0])
    height, reach, noise = nf.exp(logs)
    kernel = height * nf.exp(-((x[:, None] - x) ** 2) / reach) + noise * nf.eye(x.shape[0])
    lower = nf.linalg.cholesky(kernel)
    white = nf.linalg.solve_triangular(lower, y, lower=True)
    evidence = -nf.sum(white**2 / 2 + nf.log(nf.diagonal(lower)) + np.log(2 * np.pi) / 2)
    xs = normal(12)
    value, slope = session.run([evidence, nf.grad(evidence, logs)], {x: xs, y: np.sin(xs)})

    def theirs(logs):
        height, reach, noise = np.exp(logs)
        kernel = height * np.exp(-((xs[:, None] - xs) ** 2) / reach) + noise * np.eye(12)
        return stats.multivariate_normal(cov=kernel).logpdf(np.sin(xs))

    assert value == pytest.approx(theirs(logs.initial), rel=1e-10)
    central = [
        (theirs(logs.initial + d) - theirs(logs.initial - d)) / 2e-5 for d in 1e-5 * np.eye(3)
    ]
    assert slope == pytest.approx(central, rel=1e-6)


def test_an_empirical_neural_tangent_kernel(session, torch):
    net, weights, peer, p = twins(torch, 3, 2)
    x = nf.placeholder(("batch", 3))
    blocks = nf.vmap(lambda row: nf.jacobian(net(row), weights))(x)
    features = nf.concatenate([block.reshape(x.shape[0], 2, -1) for block in blocks], -1)
    got = session.run(nf.einsum("aip,bjp->abij", features, features), {x: normal(5, 3)})

    blocks = torch.autograd.functional.jacobian(lambda *p: peer(p, normal(5, 3)), tuple(p))
    features = torch.cat([block.flatten(2) for block in blocks], -1)
    close([got], [torch.einsum("aip,bjp->abij", features, features)])


def test_a_graph_attention_layer(session, torch):
    x, edges = nf.placeholder(("nodes", 4)), nf.placeholder((2, "edges"), "int64")
    w, a = nf.variable(normal(4, 3)), nf.variable(normal(2, 3))
    (source, target), h = edges, x @ w
    scores = nf.leaky_relu(h[source] @ a[0] + h[target] @ a[1], 0.2)
    attention = nf.segment_softmax(scores, target, x.shape[0])
    y = nf.segment_sum(attention[:, None] * h[source], target, x.shape[0])
    linked = (normal(6, 6) > 0.3) | np.eye(6, dtype=bool)
    feeds = {x: normal(6, 4), edges: np.stack(linked.nonzero())}
    got = session.run([y, *nf.grad(nf.sum(y**2), [w, a])], feeds)

    w, a = (torch.tensor(v.initial, requires_grad=True) for v in (w, a))
    h = torch.tensor(feeds[x]) @ w
    scores = torch.nn.functional.leaky_relu((h @ a[0])[:, None] + h @ a[1], 0.2)
    y = scores.masked_fill(torch.tensor(~linked), -np.inf).softmax(0).T @ h
    close(got, [y, *torch.autograd.grad((y**2).sum(), [w, a])])


def test_a_padded_batch_has_the_loss_of_its_sequences_one_by_one(session, torch):
    tokens, targets = (nf.placeholder(("batch", "time"), "int64") for _ in range(2))
    h = nn.Embedding(5, 4)(tokens)
    logits = nn.Dense(4, 5)(nf.attention(h, h, h, causal=True))
    loss = nf.softmax_cross_entropy(logits, targets, ignore_index=-100)
    texts = [[1, 2, 3, 4, 0], [3, 1], [2, 2, 4]]
    inputs = np.array([text[:-1] + [0] * (5 - len(text)) for text in texts])
    following = np.array([text[1:] + [-100] * (5 - len(text)) for text in texts])
    got, scores = session.run([loss, logits], {tokens: inputs, targets: following})

    alone = [session.run(loss, {tokens: [text[:-1]], targets: [text[1:]]}) for text in texts]
    theirs = torch.nn.functional.cross_entropy(torch.tensor(scores).mT, torch.tensor(following))
    close([got, got], [np.average(alone, weights=[4, 1, 2]), theirs])
