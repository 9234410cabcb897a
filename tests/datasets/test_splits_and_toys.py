"""The train/test split, and the seeded sets for teaching."""

import numpy as np
import pytest

import nbflow as nf


def test_a_split_keeps_rows_with_their_targets_whatever_the_index():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": range(10)}, index=[5] * 10)
    data = nf.datasets.train_test_split(frame, list(range(10)), test=0.3)
    assert data.test_x["a"].tolist() == data.test_y.tolist()
    assert len(data.test_y) == 3
    assert sorted([*data.train_y, *data.test_y]) == list(range(10))


@pytest.mark.parametrize(
    ("rows", "test", "words"), [(9, 0.2, "y has 9"), (10, 1.0, "10 of the 10")]
)
def test_a_split_that_cannot_be_made(rows, test, words):
    with pytest.raises(nf.FeedError, match=words):
        nf.datasets.train_test_split(np.zeros(10), np.zeros(rows), test)


@pytest.mark.parametrize("toy", [nf.datasets.spirals, nf.datasets.moons, nf.datasets.sine])
def test_a_toy_set_depends_only_on_its_seed(toy):
    first, again, other = toy(100), toy(100), toy(100, seed=1)
    assert (len(first.train_x), len(first.test_y)) == (80, 20)
    assert all(map(np.array_equal, first, again))
    assert not np.array_equal(first.train_x, other.train_x)


def test_the_sine_without_noise():
    data = nf.datasets.sine(noise=0)
    np.testing.assert_allclose(data.train_y, np.sin(data.train_x), atol=1e-6)


def test_rows_whose_labels_are_in_another_order_are_a_warning():
    x = pytest.importorskip("pandas").DataFrame({"a": range(10)})
    with pytest.warns(UserWarning, match=r"y.loc\[x.index\]"):
        nf.datasets.train_test_split(x, x["a"][::-1])
