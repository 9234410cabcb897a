"""A run reads pandas feeds by position, and says so where their names disagree."""

import pytest

import nbflow as nf

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FRAME = pd.DataFrame({"age": [1.0, 2.0], "height": [3.0, 4.0]})


@pytest.fixture(autouse=True)
def nothing_to_compile():
    nf.default_session().configure(backend="reference")


def test_columns_in_another_order_than_in_a_fit_are_a_warning():
    x = nf.placeholder(("batch", 2))
    y = nf.nn.Dense(2, 1)(x)
    trainer = nf.Trainer(nf.mean(y * y), nf.optim.SGD(0.01))
    trainer.fit({x: FRAME}, epochs=1)
    trainer.predict(y, {x: FRAME[["height", "age"]]})  # which puts them in order
    nf.run(y, {x: FRAME})
    with pytest.warns(UserWarning, match=r"Pass frame\[\['age', 'height'\]\]"):
        nf.run(y, {x: FRAME[["height", "age"]]})


def test_other_columns_and_columns_without_names_are_no_warning():
    x = nf.placeholder(("batch", 2))
    unnamed = pd.DataFrame(FRAME.to_numpy())
    for frame in FRAME, FRAME.rename(columns=str.upper), unnamed, unnamed[[1, 0]]:
        assert nf.run(x, {x: frame}).tolist() == frame.to_numpy().tolist()


def test_rows_in_different_orders_are_a_warning():
    x, y = nf.placeholder(("batch", 2)), nf.placeholder(("batch",))
    nf.run(x[:, 0] - y, {x: FRAME[::-1], y: FRAME.age[::-1]})
    with pytest.warns(UserWarning, match="same index in different orders"):
        nf.run(x[:, 0] - y, {x: FRAME, y: FRAME.age[::-1]})
