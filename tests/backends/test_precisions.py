"""What works in float32 works in every precision: resuming, the post-mortem, limits, profiles."""

import numpy as np
import pytest

import nbflow as nf
from tests.backends.large_models import built, causal, residual

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("precision", ["tf32", "bfloat16"])]


@pytest.mark.parametrize("model", [residual, causal])
def test_a_fit_resumes_bit_for_bit_in_another_session(model, precision, tmp_path):
    def started():
        nf.seed(0)
        loss, feeds = built(model)
        session = nf.Session("gpu", precision=precision)
        return nf.Trainer(loss, nf.optim.Adam(), session=session, quiet=True), feeds

    def weights(trainer):
        with trainer.session as session:
            return session.run(list(trainer.variables().values()))

    class Interrupt:
        def on_epoch(self, trainer):
            if trainer.step == 3:
                nf.save(tmp_path / "run.safetensors", trainer)

    whole, feeds = started()
    whole.fit(feeds, epochs=6, batch_size=len(next(iter(feeds.values()))), callbacks=[Interrupt()])
    resumed, feeds = started()
    nf.load(tmp_path / "run.safetensors", resumed)
    resumed.resume(feeds)
    assert resumed.step == 6
    assert all(map(np.array_equal, weights(whole), weights(resumed)))


def test_the_precision_changes_in_mid_training(precision):
    loss, feeds = built(residual)
    with nf.Session("gpu") as session:
        trainer = nf.Trainer(loss, nf.optim.Adam(), session=session, quiet=True)
        trainer.fit(feeds, epochs=5, batch_size=64)
        before = trainer.evaluate(feeds, batch_size=64)["loss"]
        session.configure(precision=precision)
        after = trainer.evaluate(feeds, batch_size=64)["loss"]
        losses = trainer.fit(feeds, epochs=5, batch_size=64)["loss"]
    assert after != before == pytest.approx(after, rel=0.02)
    assert losses[-1] < trainer.history["loss"][4]


def test_the_post_mortem_finds_the_op_behind_a_library_call(precision):
    x, conv = nf.placeholder((64, 32, 32, 32)), nf.nn.Conv2D(32, 32, 3)
    with nf.Session("gpu", precision=precision) as session:
        trainer = nf.Trainer(nf.mean(nf.log(conv(x))), nf.optim.SGD(), session=session, quiet=True)
        with pytest.raises(nf.NonFiniteError, match=r"log"):
            trainer.fit({x: np.random.default_rng(0).normal(size=x.shape)}, batch_size=64)
        assert np.array_equal(session.run(conv.weight), conv.weight.initial)


def test_a_limit_counts_the_workspaces_of_libraries(precision):
    loss, feeds = built(causal)
    gradients = nf.optim.SGD().gradients(loss)
    with nf.Session("gpu", precision=precision) as session:
        session.run(gradients, feeds)
        needed = session.devices[0].peak_bytes >> 20
    config = nf.DeviceConfig(gpus=[nf.VirtualDevices([needed - 8])])
    with (
        nf.Session("gpu", config, precision=precision) as session,
        pytest.raises(nf.OutOfMemoryError),
    ):
        session.run(gradients, feeds)


def test_the_picture_of_a_plan_names_the_libraries(precision):
    pytest.importorskip("cudnn")
    loss, feeds = built(causal)
    updates = nf.optim.Adam().updates(loss)
    with nf.Session("gpu", precision=precision) as session:
        dot = nf.draw(loss, feeds=feeds, updates=updates, plan=True, session=session, depth=9).dot
    assert "cuBLAS" in dot
    assert ("cuDNN" in dot) == (precision == "bfloat16")


def test_a_profile_has_the_library_calls(precision):
    loss, feeds = built(residual)
    with nf.Session("gpu", precision=precision) as session:
        profile = session.profile(loss, feeds)
        assert profile.results == session.run(loss, feeds)
    assert sum("conv" in event.name for event in profile.events) >= 4
    assert "large_models.py" in profile.table()
