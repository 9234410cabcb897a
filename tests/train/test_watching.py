"""Printing and recording tensors from inside a step."""

import numpy as np

import nbflow as nf


def test_it_prints_each_iteration_of_a_loop(session, capsys):
    xs = nf.placeholder((2,))
    total, _ = nf.scan(lambda s, x: (nf.watch(s + x, "sum"), x), 0.0, xs)
    end = nf.while_loop(lambda n: n < 5, lambda n: nf.watch(n + 1, "n"), total)
    assert session.run(end, {xs: [1, 2]}) == 5
    assert capsys.readouterr().out == "sum: 1.0\nsum: 3.0\nn: 4.0\nn: 5.0\n"


def test_a_fit_records_each_value_and_gradient_once(session):
    w, values, slopes = nf.variable(1.0), [], []
    loss = nf.watch(nf.watch(w, into=values), into=slopes, gradient=True) ** 2
    nf.Trainer(loss, nf.optim.SGD(0.25), session=session).fit(steps=3)
    assert (values, slopes) == ([1, 0.5, 0.25], [2, 1, 0.5])


def test_it_does_not_keep_predict_from_using_batches():
    x, seen = nf.placeholder(("batch",)), []
    y = nf.variable(2.0) * nf.watch(x, into=seen)
    trainer = nf.Trainer(nf.mean(y), nf.optim.SGD(), session=nf.Session("reference"))
    assert trainer.predict(y, {x: np.ones(3)}, batch_size=2).tolist() == [2, 2, 2]
    assert list(map(len, seen)) == [2, 1]
