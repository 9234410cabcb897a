"""Fused kernels over billions of elements, which no buffer holds."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.backends.cuda.target import CudaTarget
from nbflow.compiler.kernels.splitting import split_rows
from nbflow.compiler.tasks import Launch
from tests.backends.cuda.test_generated_code import planned


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_mean_of_five_billion_equal_numbers_is_that_number(backend):
    a = nf.placeholder((70_000,))
    with nf.Session(backend) as session:
        mean = session.run(nf.mean(a[:, None] + a), {a: np.full(70_000, 0.55)})
    assert mean == pytest.approx(1.1, rel=2e-5)


def test_a_gpu_gets_a_long_kernel_in_pieces_that_are_each_a_segment():
    a = nf.placeholder((1_000_000,))
    tasks, _ = planned([a], [nf.sum(nf.sin(a[:, None] + a))])
    works = [task.work for task in tasks]
    assert max(works) <= CudaTarget.longest_segment < sum(works) * 1.01


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_kernel_in_pieces_computes_the_same(backend, monkeypatch):
    x = np.random.default_rng(0).normal(size=(7, 5, 3)).astype("float32")
    with nf.Session(backend) as session:
        pieces = []

        def in_pieces(task):
            pieces.extend(new := split_rows(task, 20) if isinstance(task, Launch) else [task])
            return new

        monkeypatch.setattr(session.devices[0].backend.target, "refine", in_pieces)
        got = session.run(nf.softmax(nf.transpose(x, (1, 0, 2))))
    assert len(pieces) == 35
    np.testing.assert_allclose(
        got, (np.exp(x) / np.exp(x).sum(2, keepdims=True)).swapaxes(0, 1), 1e-5
    )
