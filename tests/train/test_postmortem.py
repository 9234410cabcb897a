"""A step that is not finite is never committed, and its cause is found."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.train.fit_plan import FitPlan
from tests.train.models import Model, assert_same_arrays


def failure(trainer, *data, **options):
    with pytest.raises(nf.NonFiniteError) as caught:
        trainer.fit(*data, **options)
    assert trainer.status == "failed"
    return caught.value


def test_the_report_has_the_step_the_node_its_line_and_its_inputs(session):
    w = nf.variable([9.0, 2.5], name="w")
    logged = nf.log(w)
    loss = nf.sum(w + 0 * logged)
    trainer = nf.Trainer(loss, nf.optim.SGD(1.0), session=session)
    error = failure(trainer, steps=1000)
    assert (error.step, error.node, trainer.step) == (3, logged.node, 3)
    for part in ("In step 3, the loss", "node is log", "logged = nf.log(w)", "input w", "-0.5 at"):
        assert part in str(error)
    assert session.run(w).tolist() == [6, -0.5]
    assert trainer.history.steps["loss"] == [11.5, 9.5, 7.5]


def test_a_gradient_that_is_not_finite_is_traced_to_its_forward_line(session):
    w = nf.variable([0.0, 1.0], name="w")
    roots = nf.sqrt(w)
    error = failure(nf.Trainer(nf.sum(roots), nf.optim.SGD(0.1), session=session))
    for part in ("the update of w", "in the gradient of this line", "roots = nf.sqrt(w)"):
        assert part in str(error)
    assert session.run(w).tolist() == [0, 1]


def test_the_logarithm_of_a_softmax_gets_its_own_remedy():
    loss = -nf.sum(nf.log(nf.softmax(nf.variable([1000.0, 0.0]))))
    assert "nf.softmax_cross_entropy" in str(failure(nf.Trainer(loss, nf.optim.SGD(0.1))))


def test_a_nan_inside_a_loop_is_traced_to_the_line_in_its_body(session):
    def body(carry, row):
        masked = nf.sum(nf.exp(nf.where(row > 0, -np.inf, row)))
        root = nf.sqrt(carry - row)
        return root + masked, None

    last, _ = nf.scan(body, nf.variable(5.0), nf.constant([1.0, 1.0, 4.0, 1.0]))
    error = failure(nf.Trainer(last, nf.optim.SGD(0.1), session=session))
    for part in ("node is sqrt", "root = nf.sqrt(carry - row)", ": -3"):
        assert part in str(error)


def test_an_infinity_in_the_data_is_traced_to_its_row(session):
    model = Model(session)
    model.data[model.x][30, 1] = np.inf
    assert "x has an infinity in row 30, column 1" in str(failure(model.trainer, model.data))


def test_adam_without_eps_names_the_update_and_the_variable(session):
    w = nf.variable([0.0, 1.0], name="w")
    error = failure(nf.Trainer(nf.sum(w * w), nf.optim.Adam(0.1, eps=0), session=session))
    for part in ("the update of w", "in the Adam update", "eps above 0"):
        assert part in str(error)
    assert session.run(w).tolist() == [0, 1]


@pytest.mark.parametrize("masking", ["add", "where"])
def test_a_deliberate_mask_raises_no_alarm_and_takes_no_blame(session, masking):
    w, keep = nf.variable([1.0, 2.0, 3.0]), np.array([True, True, False])
    masked = w + np.where(keep, 0, -np.inf) if masking == "add" else nf.where(keep, w, -np.inf)
    loss = nf.sum(nf.softmax(masked) * [0, 1, 0])
    history = nf.Trainer(loss, nf.optim.Adam(0.1), session=session).fit(steps=30)
    assert history["loss"][-1] < 0.1
    culprit = nf.log(nf.sum(w) - 100)
    error = failure(nf.Trainer(loss + culprit, nf.optim.SGD(0.1), session=session))
    assert error.node is culprit.node


def test_a_run_that_diverges_keeps_its_last_good_state_and_can_go_on(session):
    def build():
        model = Model(session)
        loss = nf.mean(nf.square(model.logits))
        model.trainer = nf.Trainer(loss, nf.optim.SGD(20.0, momentum=0.5), session=session)
        return model

    model = build()
    error = failure(model.trainer, model.data, epochs=500, batch_size=16)
    assert "Lower the learning rate" in str(error)
    assert 0 < error.step == len(model.trainer.history.steps["loss"])
    assert_same_arrays(model.state(), build().fit(steps=error.step).state())
    assert all(np.isfinite(array).all() for array in model.state().values())


@pytest.mark.parametrize("taken", [False, True], ids=["alone", "another cell takes the error"])
def test_a_bad_batch_is_not_skipped_when_later_epochs_are_queued(session, taken, monkeypatch):
    x, count, order_of = nf.placeholder(("batch",)), nf.variable(0.0), FitPlan.order_of
    late = nf.cast(count >= 600, "float32")
    loss = nf.mean(nf.log(1 - x * late)) - count  # each step adds 1 to count
    trainer = nf.Trainer(loss, nf.optim.SGD(1.0), session=session)

    def meddle(plan, passes):
        try:
            session.synchronize()
        except nf.NonFiniteError:
            monkeypatch.undo()
        return order_of(plan, passes)

    monkeypatch.setattr(FitPlan, "order_of", meddle if taken else order_of)
    error = failure(trainer, {x: [0, 0, 1, 0]}, epochs=1000, batch_size=1, shuffle=False)
    assert error.step == session.run(count) == 602
    assert trainer.history.epoch_ends == list(range(4, 601, 4))


def test_resume_goes_on_once_the_cause_is_gone(session):
    w, offset = nf.variable(1.0), nf.variable(-2.0, trainable=False)
    trainer = nf.Trainer(nf.sqrt(w + offset), nf.optim.SGD(0.01), session=session)
    failure(trainer, steps=5)
    session.assign(offset, 0)
    assert len(trainer.resume().steps["loss"]) == 5


def test_the_replay_has_the_dropout_mask_of_the_failed_step(session):
    w = nf.variable(np.ones(3))
    kept = nf.sum(nf.dropout(w, keep_prob=0.7))
    logged = nf.log(kept)
    error = failure(nf.Trainer(logged, nf.optim.SGD(1e-4), session=session), steps=2000)
    assert error.node is logged.node
    assert "result: -inf" in str(error)


def test_a_metric_may_be_nan_and_a_plain_run_lets_nan_through(session):
    w = nf.variable(-1.0)
    trainer = nf.Trainer(w * w, nf.optim.SGD(0.1), metrics={"log": nf.log(w)}, session=session)
    assert np.isnan(trainer.fit(steps=2)["log"]).all()
    assert np.isnan(session.run(nf.log(w)))
