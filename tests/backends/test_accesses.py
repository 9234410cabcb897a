"""Which comparisons the CPU's kernels make once for a whole vector."""

import itertools
import operator

import numpy as np
import pytest

from nbflow.backends.cpu.accesses import same_along
from nbflow.ir.index import Axis, Index
from nbflow.ir.scalar import Scalar, const
from nbflow.ir.types import INT64


@pytest.mark.parametrize("compare", [operator.lt, operator.le, operator.gt, operator.ge])
def test_a_comparison_that_counts_as_the_same_along_a_row_is_so(compare):
    row, column, found = Axis(0, 5), Axis(1, 4), 0
    for pitch, step, offset, number in itertools.product([3, 4, 8], [-1, 1, 2], [-2, 0], range(20)):
        index = Scalar("index", INT64, (), Index({row: pitch, column: step}, offset))
        if same_along(compare(index, const(number, INT64)), column):
            results = compare(pitch * np.arange(5)[:, None] + step * np.arange(4) + offset, number)
            assert (results == results[:, :1]).all()
            found += 1
    assert found
