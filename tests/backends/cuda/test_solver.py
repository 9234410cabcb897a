"""Linear algebra on a GPU: which calls go to cuSOLVER, and that they agree with LAPACK."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.compiler.tasks import HostCall, LibraryCall
from tests.backends.cuda.test_generated_code import planned

N = 70
CASES = {
    "cholesky": lambda a, b: nf.linalg.cholesky(a @ nf.swapaxes(a, 1, 2)) @ b,
    "solve": nf.linalg.solve,
    "inv": lambda a, b: nf.linalg.inv(a) @ b,
    "slogdet": lambda a, b: nf.stack(nf.linalg.slogdet(a[:, ::-1])) + nf.sum(b),
    "upper": nf.linalg.solve_triangular,
    "lower": lambda a, b: nf.linalg.solve_triangular(a, b, lower=True, unit_diagonal=True),
}


def graph(name, dtype):
    """The operands, and a result with its gradients."""
    a, b = nf.placeholder((2, N, N), dtype), nf.placeholder((2, N, 3), dtype)
    y = CASES[name](a, b)
    return [a, b], [y, *nf.grad(nf.sum(nf.sin(y)), [a, b])]


def operands():
    random = np.random.default_rng(0)
    signs = np.array([np.ones(N), [-1] + [1] * (N - 1)])[:, None]
    return [random.normal(size=(2, N, N)) / N + np.eye(N) * signs, random.normal(size=(2, N, 3))]


@pytest.mark.parametrize("name", CASES)
def test_a_result_and_its_gradients_stay_on_the_device(name):
    kinds = set(map(type, planned(*graph(name, "float32"))[0]))
    assert LibraryCall in kinds
    assert HostCall not in kinds


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("float64", 1e-11)])
def test_it_agrees_with_lapack(name, dtype, error):
    xs, ys = graph(name, dtype)
    feeds, ys = dict(zip(xs, operands(), strict=True)), [*ys, nf.linalg.det(xs[0])]
    with nf.Session("gpu") as card, nf.Session("reference") as host:
        for got, expected in zip(card.run(ys, feeds), host.run(ys, feeds), strict=True):
            np.testing.assert_allclose(got, expected, atol=error * abs(expected).max())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cholesky", "solve", "inv", "upper"])
def test_a_bad_matrix_commits_nothing_and_nan_is_no_error(name):
    ((a, b), ys), (matrices, sides), steps = graph(name, "float32"), operands(), nf.variable(0.0)
    with nf.Session("gpu") as card:
        step = card.compile(ys[0], updates={steps: steps + 1})
        matrices[1] = 0
        with pytest.raises(np.linalg.LinAlgError):
            step({a: matrices, b: sides})
        assert card.run(steps) == 0
        matrices[1] = np.nan
        assert np.isnan(step({a: matrices, b: sides})).any((1, 2)).tolist() == [False, True]
