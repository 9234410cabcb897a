"""Tiles, ragged edges, packed factors and split folds, at each width of vector."""

import numpy as np
import pytest

import nbflow as nf
from nbflow.backends.cpu.skipping import padding_tests


def numbers(*shape, dtype="float32"):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (1, 7, 1),
        (5, 1, 3),
        (37, 19, 67),
        (3, 5003, 17),
        (512, 300, 512),
        (1100, 1024, 900),
        (300, 9001, 600),
    ],
)
def test_a_product_and_its_gradients(compiled, m, k, n, dtype):
    arrays = numbers(m, k, dtype=dtype), numbers(k, n, dtype=dtype), numbers(m, n, dtype=dtype)
    a, b, g = tensors = [nf.placeholder(array.shape, dtype) for array in arrays]
    y = a @ b
    results = compiled.run(
        [nf.relu(y) + g, *nf.grad(y, [a, b], g)], dict(zip(tensors, arrays, strict=True))
    )
    a, b, g = arrays
    for result, exact in zip(results, [np.maximum(a @ b, 0) + g, g @ b.T, a.T @ g], strict=True):
        np.testing.assert_array_equal(result, exact)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("columns", [8, 12, 16, 24, 37, 512])
def test_a_long_formula_after_a_product(compiled, columns, dtype):
    arrays = numbers(67, 9) / 8, numbers(9, columns) / 8, numbers(columns), numbers(67, 1)
    a, b, bias, scale = (nf.variable(array, dtype) for array in arrays)
    y = nf.sigmoid(nf.tanh(a @ b + bias) * scale + nf.arange(columns, dtype=dtype) / columns)
    np.testing.assert_allclose(compiled.run(y), nf.Session("reference").run(y), rtol=1e-5)


@pytest.mark.parametrize("width", [4, 16, 20, 32])
@pytest.mark.parametrize("cuts", [(16, 48), (20, 60), (32, 64), (31, 65), (4, 156)])
def test_pieces_that_are_joined_and_then_cut_into_rows(compiled, cuts, width):
    """Where the cuts fall between rows, a whole vector comes from one piece."""
    whole = numbers(1, 160)
    pieces = [nf.variable(piece) for piece in np.split(whole, cuts, axis=1)]
    rows = nf.concatenate(pieces, axis=1).reshape((-1, width)) * nf.arange(width, dtype="float32")
    np.testing.assert_array_equal(compiled.run(rows), whole.reshape(-1, width) * np.arange(width))


def test_a_product_whose_two_factors_are_packed(compiled):
    first, second = numbers(300, 512), numbers(300, 768)
    a, b = nf.placeholder(first.shape), nf.placeholder(second.shape)
    np.testing.assert_array_equal(compiled.run(a.T @ b, {a: first, b: second}), first.T @ second)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [
        (700, 650, 530),
        (3001, 100, 500),
        (1100, 128, 128),
        (700, 600, 530),
        (1030, 1024, 1000),
        (1024, 128, 512),
        (1024, 32, 32),
        (519, 17, 33),
    ],
)
def test_a_weight_gradient_with_packed_rows_or_in_stretches(compiled, rows, inputs, outputs):
    first, second = numbers(rows, inputs), numbers(rows, outputs)
    a, b = nf.placeholder(first.shape), nf.placeholder(second.shape)
    np.testing.assert_array_equal(compiled.run(a.T @ b, {a: first, b: second}), first.T @ second)


@pytest.mark.parametrize("by_columns", [False, True])
def test_a_product_whose_tiles_in_the_padding_are_skipped(compiled, by_columns):
    x, weights = nf.placeholder((3, "time", 19)), numbers(19, 70)
    w = nf.variable(weights)
    y = nf.swapaxes(w.T @ nf.swapaxes(x, 1, 2) + 1, 1, 2) if by_columns else x @ w + 1
    step = compiled.compile(nf.swapaxes(y, 1, 2) @ y)
    for length in 2, 1, 5, 6, 7, 16, 17, 63, 64, 65:
        data = numbers(3, length, 19)
        exact = data @ weights + 1
        np.testing.assert_array_equal(step({x: data}), exact.swapaxes(1, 2) @ exact)


def test_the_cpu_knows_the_padding_of_a_product_its_weight_gradient_and_a_convolution():
    x, w = nf.placeholder((2, 8, "time")), nf.variable(numbers(8, 8))
    filtered = nf.conv1d(x, numbers(8, 8, 3), padding=1)
    step = nf.Session("cpu").compile(nf.grad(nf.sum(nf.sin(w @ filtered)), w))
    *_, (program, _, _) = (step.prepare({x: numbers(2, 8, n)}) for n in (5, 6))
    kernels = [task.kernel for task in program.plan.tasks if task.kernel.product is not None]
    along_sum = [
        [not kernel.varies[test].isdisjoint(kernel.inner) for test in padding_tests(kernel)]
        for kernel in kernels
    ]
    assert along_sum == [[False], [False], [True]]


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (33, 2), (70_001, 3), (3, 70_001), (500, 1001)])
def test_reductions_along_each_axis(compiled, shape):
    x, data = nf.placeholder(shape), numbers(*shape)
    cases = [(name, axis) for name in ("sum", "max", "argmax") for axis in (0, 1, None)]
    results = compiled.run([getattr(nf, name)(x, axis=axis) for name, axis in cases], {x: data})
    for result, (name, axis) in zip(results, cases, strict=True):
        np.testing.assert_array_equal(result, getattr(np, name)(data, axis=axis))


def test_a_long_float32_sum_keeps_its_precision(compiled):
    x = nf.placeholder((5_000_000,))
    assert compiled.run(nf.mean(x), {x: np.full(x.shape, 0.1)}) == pytest.approx(0.1, rel=1e-5)


def test_a_small_convolutional_network_agrees_with_the_reference(compiled):
    x, w = nf.constant(numbers(3, 2, 9, 9)), nf.variable(numbers(5, 2, 3, 3) / 8)
    logits = nf.flatten(nf.max_pool2d(nf.tanh(nf.conv2d(x, w, padding=1) / 4), 2))
    loss = nf.softmax_cross_entropy(logits, [0, 7, 3])
    fetches = [loss, nf.grad(loss, w)]
    for result, exact in zip(
        compiled.run(fetches), nf.Session("reference").run(fetches), strict=True
    ):
        np.testing.assert_allclose(result, exact, rtol=1e-4, atol=1e-6)


def test_a_reshape_of_a_value_that_is_stored_in_another_order(compiled):
    x, data = nf.placeholder((43, 4, 43)), numbers(43, 4, 43)
    y = abs(x[:, :, 14:].transpose(0, 2, 1))
    total = nf.sum(y * y) + nf.sum(-y.reshape(-1, 4)) + nf.sum(nf.max(y, 0))
    assert compiled.run(total, {x: data}) == nf.Session("reference").run(total, {x: data})


def test_a_large_feed_of_an_odd_size_arrives_whole(compiled):
    data = np.arange(9_000_001, dtype="int32")
    x = nf.placeholder(data.shape, data.dtype)
    np.testing.assert_array_equal(compiled.run(x + 1, {x: data}), data + 1)
