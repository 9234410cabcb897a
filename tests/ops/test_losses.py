"""The options of the losses, and what losses and metrics refuse or warn about."""

import itertools

import numpy as np
import pytest

import nbflow as nf
from nbflow.compiler.tasks import walk
from tests.compiler.planning import plan_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(2, 3, 4))
IDS = np.array([[3, 0, 1], [2, 1, 1]])
SOFT = RANDOM.dirichlet(np.ones(4), (2, 3))
WEIGHTS = np.array([0.5, 2.0, 0.0, 1.0])


@pytest.mark.parametrize(
    ("labels", "ignored"), [(IDS, None), (IDS, 1), (np.where(IDS, IDS, -100), -100), (SOFT, None)]
)
def test_the_options_of_the_cross_entropy_give_pytorchs_values(session, labels, ignored):
    torch = pytest.importorskip("torch")
    x, ours, theirs = nf.placeholder(("batch", "time", 4), "float64"), [], []
    for smoothing, weight, reduction in itertools.product(
        [0, 0.2], [None, WEIGHTS], ["mean", "sum", "none"]
    ):
        options = {"label_smoothing": smoothing, "reduction": reduction}
        loss = nf.softmax_cross_entropy(x, labels, ignore_index=ignored, weight=weight, **options)
        ours += [loss, nf.grad(nf.sum(nf.sin(loss)), x)]
        leaf, target = torch.tensor(LOGITS, requires_grad=True), torch.tensor(labels)
        loss = torch.nn.functional.cross_entropy(
            leaf.movedim(-1, 1),
            target.movedim(-1, 1) if labels is SOFT else target,
            None if weight is None else torch.tensor(weight),
            ignore_index=-100 if ignored is None else ignored,
            **options,
        )
        theirs += [loss.detach(), *torch.autograd.grad(loss.sin().sum(), leaf)]
    for got, expected in zip(session.run(ours, {x: LOGITS}), theirs, strict=True):
        np.testing.assert_allclose(got, expected.numpy(), atol=1e-12, strict=True)


def test_ignored_rows_may_hold_anything(session):
    logits = nf.constant([[1.0, 2.0], [np.nan, np.inf]])
    loss = nf.softmax_cross_entropy(logits, [1, -1], ignore_index=-1)
    right = nf.accuracy(logits, [1, -1], ignore_index=-1)
    value, slope, share = session.run([loss, nf.grad(loss, logits), right])
    np.testing.assert_allclose([value, share], [0.313262, 1], rtol=1e-5)
    np.testing.assert_allclose(slope, [[0.268941, -0.268941], [0, 0]], rtol=1e-5)


def test_a_fit_goes_on_past_a_batch_of_padding():
    x, y = data(2), data(dtype="int64")
    loss = nf.softmax_cross_entropy(nf.nn.Dense(2, 3)(x), y, ignore_index=0)
    trainer, rows = (
        nf.Trainer(loss, nf.optim.SGD(0), quiet=True),
        {x: np.eye(4, 2, -2), y: [0, 0, 1, 2]},
    )
    got = trainer.fit(rows, batch_size=2, shuffle=False)["loss"][0]
    assert np.isfinite(got)
    assert trainer.evaluate(rows, batch_size=2)["loss"] == pytest.approx(nf.run(loss, rows))


@pytest.mark.parametrize(
    "loss", [nf.mean_squared_error, nf.sigmoid_cross_entropy, nf.categorical_cross_entropy]
)
def test_a_reduction(loss):
    a, b = SOFT, SOFT[::-1]
    each, total, mean = nf.run([loss(a, b, reduction=r) for r in ("none", "sum", "mean")])
    assert each.shape == (a.shape[:-1] if loss is nf.categorical_cross_entropy else a.shape)
    np.testing.assert_allclose([total, mean], [each.sum(), each.mean()], rtol=1e-5)
    with pytest.raises(nf.GraphError, match='"mean", "sum" or "none"'):
        loss(a, b, reduction="batchmean")


def test_masked_classes_leave_gradients_finite(session):
    student, teacher = nf.constant([[1.0, 2.0, 3.0]]), nf.constant([[2.0, 1.0, 0.0]])
    mask, slopes = np.array([0, 0, -np.inf]), []
    for reduction in ("mean", "sum"):
        for a, b in [(student + mask, teacher + mask), (student[:, :2], teacher[:, :2])]:
            loss = nf.softmax_cross_entropy(a, nf.softmax(b), reduction=reduction)
            slopes.append(nf.grad(loss, [student, teacher]))
    first, *others = session.run(slopes)
    np.testing.assert_allclose(others, [first] * 3, atol=1e-6, equal_nan=False)


def test_an_infinite_logit_on_the_right_side_costs_nothing(session):
    logits = nf.constant([np.inf, -np.inf])
    loss = nf.sigmoid_cross_entropy(logits, [1, 0])
    assert np.hstack(session.run([loss, nf.grad(loss, logits)])).tolist() == [0, 0, 0]


@pytest.mark.parametrize("shape", [(4, 1), (4,)])
@pytest.mark.parametrize("squash", [lambda x: x, nf.sigmoid])
def test_the_accuracy_of_one_column_is_that_of_a_binary_classifier(session, squash, shape):
    logits = nf.constant([[0.3], [3.0], [-3.0], [-0.3]])
    assert session.run(nf.accuracy(squash(logits), np.reshape([1, 0, 1, 1], shape))) == 0.25


@pytest.mark.parametrize(
    ("loss", "bad", "words"),
    [
        (nf.sigmoid_cross_entropy, [[0, 255]], "255 as a target"),
        (nf.sigmoid_cross_entropy, [[-1, 1]], "-1 as a target"),
        (nf.softmax_cross_entropy, [[0, 3]], "3 as a target"),
        (nf.softmax_cross_entropy, [[-0.5, 0.5]], "the target the second"),
        (nf.categorical_cross_entropy, [[0, 255]], "255 as a target"),
        (lambda p, y: nf.categorical_cross_entropy(y, p), [[2, -1]], "For logits"),
        (nf.accuracy, [[1, 1]], "several labels"),
        (lambda p, y: nf.accuracy(p[:, :1], y[:, :1]), [[2, 0]], "2 as a target"),
    ],
)
def test_values_out_of_range_fail_the_step(session, loss, bad, words):
    w, y = nf.variable([[0.25, 0.75]]), nf.placeholder((1, 2))
    value = loss(w, y)
    with pytest.raises(nf.FeedError, match=f"(?s){words}"):
        session.run(value, {y: bad}, updates={w: w / 2})
    assert session.run(w).tolist() == [[0.25, 0.75]]
    assert np.isfinite(session.run(value, {y: [[0, 1 + 1e-6]]}))


def learnt(columns=3):
    return nf.nn.Dense(2, columns)(nf.placeholder(("batch", 2)))


def data(*shape, dtype=None):
    return nf.placeholder(("batch", *shape), dtype)


DOUBTFUL = [
    (lambda: nf.sigmoid_cross_entropy(nf.sigmoid(learnt(1))[:, 0], data()), "sigmoid itself"),
    (lambda: nf.sigmoid_cross_entropy(nf.softmax(learnt()), data(3)), "before the softmax"),
    (lambda: nf.softmax_cross_entropy(nf.sigmoid(learnt()), data(3)), "before the sigmoid"),
    (
        lambda: nf.softmax_cross_entropy(nf.vmap(nf.softmax)(learnt()), data(3)),
        "before the softmax",
    ),
    (
        lambda: nf.softmax_cross_entropy(nf.dropout(nf.softmax(learnt()), keep_prob=0.5), data(3)),
        "before the softmax",
    ),
    (lambda: nf.softmax_cross_entropy(nf.log_softmax(nf.softmax(learnt())), data(3)), "itself"),
    (lambda: nf.categorical_cross_entropy(nf.softmax(nf.softmax(learnt())), data(3)), "Leave one"),
    (lambda: nf.mean_squared_error(nf.sigmoid(nf.sigmoid(learnt())), data(3)), "Leave one"),
    (lambda: nf.categorical_cross_entropy(nf.softmax(learnt(), 0), data(3)), "over axis 0"),
    (lambda: nf.sigmoid(learnt(1)) - data(dtype="int64"), "all pairs"),
    (lambda: nf.placeholder((None, 1)) - nf.placeholder((None, 2)) @ nf.ones(2), "all pairs"),
    (lambda: nf.where(data("time") > 0, data("time", "time"), 0), "batch to equal time"),
    (lambda: learnt() / nf.sum(learnt(), 1), "batch to equal 3"),
    (lambda: nf.nn.BatchNorm(3)(data("time", 3)), "features on axis 1"),
    (lambda: nf.nn.RandomFlip()(data(8, 8, 3)), "channels are last"),
    (lambda: nf.softmax_cross_entropy(learnt(1), data(1)), "two classes"),
    (lambda: nf.softmax_cross_entropy(learnt(1)[:, 0], data()), "two classes"),
    (lambda: nf.accuracy(nf.softmax(learnt(1)), data(1)), "two classes"),
    (lambda: nf.accuracy(learnt(1)[:, 0], data()), r"logits\[:, None\]"),
    (lambda: nf.sigmoid_cross_entropy(data(3), learnt()), "Swap"),
    (lambda: nf.categorical_cross_entropy(data(3), nf.softmax(learnt())), "Swap"),
    (lambda: nf.softmax_cross_entropy(nf.one_hot(data(dtype="int64"), 3), learnt()), "Swap"),
]


@pytest.mark.parametrize(("build", "words"), DOUBTFUL)
def test_what_cannot_be_meant_is_a_warning_at_the_users_line(build, words):
    with pytest.warns(UserWarning, match=words) as seen:
        build()
    assert [warning.filename for warning in seen] == [__file__]


def test_correct_losses_are_built_in_silence():
    losses = [
        nf.softmax_cross_entropy(nf.log_softmax(learnt()), data(dtype="int64")),
        nf.softmax_cross_entropy(learnt(), nf.softmax(learnt())),
        nf.softmax_cross_entropy(data(3), data(3)),
        nf.sigmoid_cross_entropy(learnt(), nf.sigmoid(learnt())),
        nf.categorical_cross_entropy(nf.softmax(learnt()), data(3)),
        nf.mean_squared_error(data(3), nf.sigmoid(learnt())),
        nf.accuracy(nf.softmax(learnt()), data(3)),
        nf.sum(2 * data()[:, None] - learnt(1)[:, 0]),
        nf.sum(learnt(1) - learnt(1)[:, 0]),
        nf.sum(data("batch") - data()),
    ]
    assert {loss.shape for loss in losses} == {()}


def test_arguments_in_another_librarys_order_are_refused():
    for loss in (nf.softmax_cross_entropy, nf.categorical_cross_entropy, nf.accuracy):
        with pytest.raises(nf.ShapeError, match="Swap the two"):
            loss(data(dtype="int64"), learnt())
    with pytest.raises(nf.ShapeError, match=r"moveaxis\(logits, 1, -1\)"):
        nf.softmax_cross_entropy(data(5, "time"), data("time", dtype="int64"))


@pytest.mark.parametrize("options", [{}, {"ignore_index": 0, "label_smoothing": 0.1}])
def test_a_vocabulary_stores_only_its_logits_and_their_gradient(options):
    h, w, y = (nf.placeholder(*a) for a in [[(8192, 8)], [(8, 50304)], [(8192,), "int64"]])
    loss = nf.softmax_cross_entropy(h @ w, y, **options)
    tasks = walk(plan_of(loss, *nf.grad(loss, [h, w])).tasks)
    written = [buffer.shape for task in tasks for buffer in task.writes]
    assert written.count((8192, 50304)) == 2


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_long_rows_give_what_distributions_give(session, smoothing):
    logits = nf.constant(np.random.default_rng(0).normal(100, 3, (2, 3, 5000)))
    ids, results = IDS * 1666, []
    for labels in (ids, nf.one_hot(ids, 5000)):
        loss = nf.softmax_cross_entropy(logits, labels, label_smoothing=smoothing)
        results.append([loss, nf.grad(loss, logits)])
    for got, expected in zip(*session.run(results), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-8)
