"""Feeds arrive whole, and several fetches come back together, whatever their sizes and types."""

import numpy as np
import pytest

import nbflow as nf


@pytest.mark.parametrize("length", [1, 4092, 4093, 4094])  # around what a card fetches at once
def test_fetches_of_odd_sizes_are_whole_and_outlast_the_next_run(session, length):
    x = nf.placeholder((length,))
    step = session.compile([x[0] > 0, nf.cast(x[0], "float64"), x[:0], -x])
    first, second = (step({x: np.full(length, number)}) for number in (2, -3))
    for found, number in (first, 2), (second, -3):
        negated = np.full(length, -number, "float32")
        wanted = np.array(number > 0), np.array(number, "float64"), negated[:0], negated
        for array, right in zip(found, wanted, strict=True):
            np.testing.assert_array_equal(array, right, strict=True)
            assert array.flags.aligned and array.flags.writeable


@pytest.mark.parametrize("length", [(4 << 20) - 1, 4 << 20, (5 << 20) + 3, (9 << 20) + 1])
def test_a_feed_that_a_card_gets_in_pieces_is_whole(session, length):
    x, numbers = nf.placeholder((length,), "int32"), np.arange(length, dtype="int32")
    np.testing.assert_array_equal(session.run(x + 1, {x: numbers}), numbers + 1)
