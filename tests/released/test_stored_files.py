"""What users stored with a release still opens, whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import nbflow as nf
from tests.released import jobs

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", jobs.FITS)
def test_a_checkpoint_from_mid_fit_resumes_to_the_end_of_that_fit(name):
    model, shared, _ = jobs.start(name)
    nf.load(HERE / f"{name}.safetensors", model.trainer)
    assert model.trainer.step == 6
    model.trainer.resume(model.data, **shared)

    whole, _, _ = jobs.start(name)
    nf.load(HERE / f"{name}_end.safetensors", whole.trainer)
    assert model.trainer.step == whole.trainer.step > 6
    for key in whole.trainer.history:
        assert model.trainer.history[key] == pytest.approx(whole.trainer.history[key], rel=1e-4)
    for key, array in whole.weights().items():
        np.testing.assert_allclose(model.weights()[key], array, atol=1e-4, err_msg=key)


@pytest.mark.filterwarnings("ignore:Some trials .* different version")
def test_no_trial_of_a_sweep_folder_runs_again(tmp_path):
    pytest.importorskip("distributed")
    folder = shutil.copytree(HERE / "sweep", tmp_path / "sweep")

    def refuse(**params):
        raise AssertionError("The folder has this trial.")

    result = nf.sweep(refuse, jobs.GRID, folder=folder, workers=1)
    assert [trial.results["rate"] for trial in result.trials] == [0.1, 0.01, 0.01]
    assert [len(trial.history["loss"]) for trial in result.trials] == [3, 3, 3]
    assert [len(trial.weights) for trial in result.trials] == [4, 4, 4]
