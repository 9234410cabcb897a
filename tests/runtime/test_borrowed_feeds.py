"""The CPU's kernels read a large feed in the caller's array, if it lies as they need it."""

import numpy as np
import pytest

import nbflow as nf

SHAPE = 200, 101


def rows(seed):
    return np.random.default_rng(seed).normal(size=SHAPE).astype("float32")


def shifted_by_a_byte(array):
    moved = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, "uint8"), 1)
    moved[...] = array
    return moved


def read_only(array):
    array.flags.writeable = False
    return array


def test_each_run_reads_its_own_feeds_however_they_come(session):
    x, y = nf.placeholder(SHAPE), nf.placeholder(SHAPE)
    step, kept = session.compile([x - 2 * y, nf.max(y, 0)]), session.put(rows(0))
    forms = np.copy, np.asfortranarray, shifted_by_a_byte, read_only, np.ndarray.tolist, np.float64
    for seed, form in enumerate(forms, 1):
        for first, given in (
            (rows(0), kept),
            (rows(seed + 9), form(rows(seed + 9))),
            (rows(0), kept),
        ):
            difference, largest = step({x: given, y: form(rows(seed))})
            np.testing.assert_array_equal(difference, first - 2 * rows(seed))
            np.testing.assert_array_equal(largest, rows(seed).max(0))


@pytest.mark.parametrize(
    ("build", "borrows"),
    [
        (nf.tanh, True),
        (lambda x: x, False),
        (nf.numpy_op("negated", np.negative), False),
        (lambda x: nf.scan(lambda h, row: (h + row, None), nf.zeros(SHAPE[1]), x)[0], False),
    ],
)
def test_a_feed_is_copied_only_if_more_than_plain_kernels_read_it(build, borrows):
    x, data = nf.placeholder(SHAPE), rows(0)
    step = nf.Session("cpu").compile(y := build(x))
    step({x: np.asfortranarray(np.zeros(SHAPE, "float32"))})
    result, program = step({x: data}), step.prepare({x: data})[0]
    assert program.workspace.arrays[program.plan.feeds[0]].any() != borrows
    data[...] = 0
    np.testing.assert_allclose(result, nf.Session("reference").run(y, {x: rows(0)}), atol=1e-4)


def test_numpy_code_may_fill_the_fed_array_again(session):
    x, data = nf.placeholder(SHAPE), np.ones(SHAPE, "float32")
    refilling = nf.numpy_op("refilling", lambda mean: data.fill(7) or mean)
    assert session.run(nf.max(x * refilling(nf.mean(x))), {x: data}) == 1
    assert data.min() == 7


def test_a_submitted_step_has_the_feed_as_it_was(session):
    x, data = nf.placeholder(SHAPE), rows(0)
    step = session.compile(nf.max(x, 1))
    futures = [step.submit({x: data}) for _ in range(20)]
    data[...] = 0
    for future in futures:
        np.testing.assert_array_equal(future.result(), rows(0).max(1))
