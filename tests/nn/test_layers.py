"""Norms, padded sequences, attention masks and augmentation."""

import numpy as np
import pytest

import nbflow as nf
from nbflow import nn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def rows(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def close(got, expected):
    np.testing.assert_allclose(got, expected, atol=2e-5, equal_nan=False)


def test_norms_and_the_rnn_agree_with_pytorch(session):
    torch = pytest.importorskip("torch")
    group, rms, rnn = nn.GroupNorm(2, 6), nn.RMSNorm(4), nn.RNN(4, 4)
    for variable in (group.scale, group.bias, rms.scale, rnn.bias):
        session.assign(variable, rows(*variable.shape))
    x = nf.placeholder(("batch", 6, 4))
    y = rnn(rms(group(x)))
    got = session.run([y, nf.grad(nf.sum(nf.sin(y)), x)], {x: rows(3, 6, 4)})

    def copy(variable):
        return torch.tensor(session.run(variable))

    peer, leaf = torch.nn.RNN(4, 4, batch_first=True), torch.tensor(rows(3, 6, 4)).requires_grad_()
    theirs = [copy(rnn.weight).T, copy(rnn.recurrent).T, copy(rnn.bias), torch.zeros(4)]
    peer.load_state_dict(dict(zip(peer.state_dict(), theirs, strict=True)))
    h = torch.nn.functional.group_norm(leaf, 2, copy(group.scale), copy(group.bias))
    h, _ = peer(torch.nn.functional.rms_norm(h, (4,), copy(rms.scale)))
    close(got, [h.detach(), *torch.autograd.grad(h.sin().sum(), leaf)])


@pytest.mark.parametrize(("kind", "reverse"), [(nn.LSTM, False), (nn.LSTM, True), (nn.GRU, True)])
def test_a_padded_batch_gives_what_its_sequences_give_alone(session, kind, reverse):
    layer, lengths, data = kind(2, 3, reverse=reverse), [4, 2, 0], rows(3, 4, 2)
    x, n = nf.placeholder(("batch", "time", 2)), nf.placeholder(("batch",), "int64")
    padded = np.where(np.arange(4)[:, None] < np.reshape(lengths, (3, 1, 1)), data, np.nan)

    def results(**options):
        y, state = layer(x, return_state=True, **options)
        last = state[1] if kind is nn.LSTM else state
        return y, last, nf.grad(nf.sum(y) + nf.sum(last), layer.weight)

    together, alone = results(lengths=n), results()
    y, last, slope = session.run(together, {x: padded, n: lengths})
    singles = [session.run(alone, {x: data[i : i + 1, :k]}) for i, k in enumerate(lengths[:2])]
    for i, (y_alone, last_alone, _) in enumerate(singles):
        close(y[i], np.pad(y_alone[0], ((0, 4 - lengths[i]), (0, 0))))
        close(last[i], last_alone[0])
    close([*y[2], last[2]], 0)
    close(slope, sum(single[2] for single in singles))
    with pytest.raises(nf.FeedError, match="length 5"):
        session.run(together, {x: padded, n: [5, 1, 1]})


def test_a_padding_mask_is_read_by_its_batch_dim(session):
    x, mask = nf.placeholder(("batch", "time", 4)), nf.placeholder(("batch", "time"), "bool")
    attend, real = nn.MultiHeadAttention(4, heads=2), np.tri(3, dtype=bool)[::-1]
    both = [attend(x, mask=mask[:, None]), *attend(x, mask=mask, return_weights=True)]
    expected, got, weights = session.run(both, {x: rows(3, 3, 4), mask: real})
    close(got, expected)
    close(weights.sum(-1), 1)
    assert np.array_equal(weights > 0, np.broadcast_to(real[:, None, None], (3, 2, 3, 3)))


def test_a_mask_that_could_mean_either_is_a_warning():
    attend = nn.MultiHeadAttention(4, heads=2)
    for x, mask in [((3, 3, 4), (3, 3)), ((None, None, 4), (None, None))]:
        with pytest.warns(UserWarning, match="whether the mask starts with the batch") as seen:
            attend(nf.placeholder(x), mask=nf.placeholder(mask, "bool"))
        assert len(seen) == 1
    attend(nf.ones((3, 3, 4)), mask=nf.tril(nf.ones((3, 3), "bool")))
    for x, mask in [
        (("batch", 3, 4), (3, 3)),
        (("batch", "t", 4), ("t", "t")),
        ((2, 3, 4), (3, 3)),
    ]:
        attend(nf.placeholder(x), mask=nf.placeholder(mask, "bool"))


@pytest.mark.parametrize("count", [0, 1])
def test_a_batch_without_a_variance_uses_the_running_statistics(session, count):
    x, norm = nf.placeholder(("batch", 2)), nn.BatchNorm(2)
    y, statistics = norm(x), [norm.running_mean, norm.running_var]
    session.run(y, {x: rows(8, 2) + 3}, training=True)
    before, feeds = session.run(statistics), {x: rows(count, 2)}
    assert before[0].min() > 0.2
    close(session.run(y, feeds, training=True), session.run(y, feeds))
    close(session.run(statistics), before)


def test_each_image_is_flipped_or_not_by_itself(session):
    images = np.tile(np.uint8([1, 2]), (200, 1, 1, 1))
    y = nn.RandomFlip()(images)
    first, second = (session.run(y, training=True) for _ in range(2))
    assert {tuple(image.flat) for image in first} == {(1, 2), (2, 1)}
    assert 70 < np.sum(first[..., 0] == 2) < 130
    assert not np.array_equal(first, second)
    assert np.array_equal(session.run(y), images)


def test_a_crop_is_any_window_in_training_and_else_the_middle(session):
    image = np.arange(1, 25, dtype="float32").reshape(2, 3, 4)
    x, padded = nf.placeholder(("batch", 2, 3, 4)), np.pad(image, ((0, 0), (1, 1), (1, 1)))
    y, feeds = nn.RandomCrop((3, 4), 1)(x), {x: np.stack([image] * 200)}
    windows = {padded[:, i : i + 3, j : j + 4].tobytes() for i in range(3) for j in range(3)}
    assert {crop.tobytes() for crop in session.run(y, feeds, training=True)} == windows
    assert np.array_equal(session.run(y, feeds), feeds[x])


def test_a_seeded_layer_repeats_with_its_program_but_not_between_its_calls():
    layers = [nn.Dropout(keep_prob=0.5, seed=1) for _ in range(2)]
    one, other = nf.run([[f(nf.ones(99)), f(nf.ones(99))] for f in layers], training=True)
    assert np.array_equal(one, other)
    assert not np.array_equal(*one)


@pytest.mark.parametrize(
    ("layer", "shape", "words"),
    [
        (
            lambda: nn.Conv2D(4, 8, 3, groups=2),
            (3, 8, 8),
            "Conv2D needs 4 channels.*layer 3 inputs",
        ),
        (lambda: nn.ConvTranspose1D(4, 8, 3), (3, 8), "1D needs 4 channels.*layer 3 inputs"),
        (lambda: nn.Conv2D(1, 8, 3), (8, 8, 1), "needs 1 channel .*moveaxis"),
        (lambda: nn.Conv2D(1, 8, 3), (64,), r"x.reshape\(-1, 1, height, width\)"),
    ],
)
def test_a_convolution_says_what_it_needs_in_the_layers_terms(layer, shape, words):
    with pytest.raises(nf.ShapeError, match=f"(?s){words}"):
        layer()(nf.placeholder(("batch", *shape)))
