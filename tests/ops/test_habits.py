"""Lines from PyTorch and Keras tutorials work, or are refused at their line with our spelling."""

import numpy as np
import pytest

import nbflow as nf
from nbflow import nn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def p(*shape):
    return nf.placeholder(("batch", *shape))


REFUSED = [
    (lambda: nf.softmax_cross_entropy(nn.Dense(2, 2), [0]), r"net\(x\) in the place of net"),
    (lambda: nn.Sequential(nf.relu()), "write nf.relu"),
    (lambda: nn.Sequential(nf.tanh()), "write nf.tanh"),
    (lambda: nn.ReLU, "nf.relu, without brackets"),
    (lambda: nn.Linear, "nn.Dense"),
    (lambda: nn.Conv2d, "Did you mean Conv2D"),
    (lambda: nn.Dropout(0.5), "keep_prob=1 - p"),
    (lambda: nn.Dropout(rate=0.5), "keep_prob=1 - p"),
    (lambda: nf.dropout(p(), 0.5), "keep_prob"),
    (lambda: nn.Dense(10, activation="relu"), r"(?s)step of its own.*both sizes"),
    (lambda: nn.Dense(64, 10)(p(1, 8, 8)), "Flatten each example first"),
    (lambda: nn.Dense(99, 10)(p(2, 8, 8)), r"nn.Dense\(128, 10\)"),
    (lambda: nn.Dense(4, 3)(p(4), training=True), "belongs to the run"),
    (lambda: nn.Conv2D(32, (3, 3)), "channels in and out"),
    (lambda: nn.Flatten(input_shape=(8, 8)), "Leave it out"),
    (lambda: nn.LSTM(4, 3, num_layers=2), "Stack several"),
    (lambda: nn.LSTM(4, 3)(p(5, 4), [nf.zeros((1, 2, 3))] * 2), "no axis for layers"),
    (lambda: [*nn.LSTM(4, 3)(p(5, 4))], "return_state=True"),
    (lambda: nn.MultiHeadAttention(4, 2)(*[p(5, 4)] * 3), r"layer\(x, context\)"),
    (lambda: p().backward(), "nf.grad"),
    (lambda: p().item(), "nf.run"),
    (lambda: f"{nf.sum(p()):.3f}", "nf.run"),
    (lambda: p(3).max(dim=1), "nf.argmax"),
    (lambda: p(3).std(dim=0), "ddof=1"),
    (lambda: nf.max(p(), p()), "nf.maximum"),
    (lambda: len(p()), r"x.shape\[0\]"),
    (lambda: setattr(nf.variable(1.0), "requires_grad", False), "freeze"),
    (lambda: nf.datasets.train_test_split([1], [1], test_size=0.5), "scikit-learn's order"),
    (lambda: nf.Trainer(nn.Dense(2, 2), nf.optim.SGD(0.1)), "Call the model"),
    (lambda: nf.relu(p(), False), "inplace"),
    (lambda: nf.leaky_relu(p(), 0.2, False), "False would make it 0"),
    (lambda: nn.LayerNorm(4, -1), "eps of LayerNorm"),
    (lambda: nn.BatchNorm(4, -1), "eps of BatchNorm"),
    (lambda: np.array_equal(p(), [1.0]), r"nf.all\(a == b\)"),
    (lambda: nf.Variable([1.0]), "nf.variable"),
    (lambda: nf.placeholder("float32", (None, 3)), "shape first"),
    (lambda: nf.placeholder(np.ones((5, 3))), "example="),
    (lambda: nf.datasets.FashionMNIST, r"fashion_mnist\(\) gives the arrays"),
    (lambda: nn.Dropout2d, "whole channels"),
    (lambda: nn.Sequential(nf.relu, name="net"), "Python name"),
    (lambda: nn.Dense(2, 2).count_params(), "counts their parameters"),
    (lambda: nn.Dense(2, 2).children(), "plain attributes"),
    (lambda: nn.Dense(2, 2).apply(print), "init="),
    (lambda: nf.Trainer(nf.variable(1.0) ** 2, nf.optim.SGD(0.1)).save("a"), r"nf.save\(path"),
]


@pytest.mark.parametrize(("habit", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_a_habit_is_refused_at_its_line(habit, words):
    with pytest.raises(nf.NbflowError, match=words) as caught:
        habit()
    assert f"test_habits.py, line {habit.__code__.co_firstlineno}" in str(caught.value)


def test_what_can_mean_only_one_thing_works():
    x = nf.constant(np.arange(24).reshape(2, 3, 4) / 10)
    pairs = [
        (nf.softmax(x, dim=1), nf.softmax(x, 1)),
        (x.sum(dim=1, keepdim=True), nf.sum(x, 1, True)),
        (x.transpose(1, 2), x.permute(0, 2, 1)),
        (x.view(2, -1).unsqueeze(0).clamp(min=1), nf.maximum(nf.flatten(x)[None], 1)),
        ((x.long() == 1).float(), nf.where((x >= 1) & (x < 2), 1.0, 0.0)),
        (nf.gelu(x, approximate="none"), nf.gelu(x)),
        (nf.gelu(x, approximate="tanh"), nf.gelu(x, approximate=True)),
    ]
    for got, expected in nf.run(pairs):
        np.testing.assert_array_equal(got, expected, strict=True)
    layer = nn.Conv2D(in_channels=1, out_channels=2, kernel_size=3, strides=2, use_bias=False)
    assert (layer(p(1, 9, 9)).shape, layer.bias) == (("batch", 2, 4, 4), None)


def test_what_would_mean_something_else_is_a_warning():
    w = nf.variable(np.eye(2))
    with pytest.warns(UserWarning, match="changes nothing"):
        w.transpose(0, 1)
    with pytest.warns(UserWarning, match="momentum=0.01"):
        nn.BatchNorm(2, momentum=0.99)
    with pytest.warns(UserWarning, match="keep_prob = 1 - p"):
        nn.Dropout(keep_prob=0.5).p = 0
    total = w
    total += 2 * w
    with pytest.warns(UserWarning, match="leaves the variable"):
        w -= 0.1 * nf.grad(nf.sum(total), w)


def test_labels_and_lengths_out_of_range_are_explained_in_their_own_terms():
    n = nf.placeholder(("batch",), "int64")
    with nf.Session("reference") as session:
        with pytest.raises(IndexError, match="pass ignore_index=-100"):
            session.run(nf.softmax_cross_entropy([[0.0, 1.0]], n), {n: [-100]})
        with pytest.raises(IndexError, match=r"length 4 in .*, which is out of range for 3 steps"):
            session.run(nn.GRU(2, 2)(np.ones((1, 3, 2)), lengths=n), {n: [4]})


def test_a_feed_that_is_too_short_for_a_slice_is_told_the_axis():
    x = nf.placeholder((2, "time"))
    with pytest.raises(nf.ShapeError, match="length 5 from position 0 must fit axis 1"):
        nf.run(nf.top_k(x, 5), {x: np.ones((2, 3))})


def test_refused_names_are_absent_for_introspection():
    assert not hasattr(p(), "backward")
    assert not hasattr(nn, "Linear")
    assert {"backward", "shape"} & set(dir(p())) == {"shape"}


def test_an_error_inside_a_function_is_not_taken_for_a_wrong_call():
    with pytest.raises(TypeError, match="of my own"):
        nn.Dense(2, 2, init=lambda *sizes: (_ for _ in ()).throw(TypeError("of my own")))


def test_kerass_embedding_and_pytorchs_conversion():
    assert nn.Embedding(input_dim=100, output_dim=8).weight.shape == (100, 8)
    with pytest.raises(nf.DTypeError, match="astype"):
        p().type(float)


def test_an_error_at_the_fed_sizes_names_the_function_that_was_called():
    x = nf.placeholder(("n", 3))
    with pytest.raises(nf.ShapeError, match="at the fed sizes, by top_k in"):
        nf.run(nf.top_k(x, 4, 0), {x: np.ones((2, 3))})
