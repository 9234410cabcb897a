"""The largest tensors that nbflow builds. Larger ones are refused before anything is allocated."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nbflow.ir import dims, origin
from nbflow.ir.errors import OutOfMemoryError, ShapeError

MOST_AXES = 32
"""Pooling doubles an operand's axes, and NumPy has at most 64."""

MOST_ELEMENTS = 2**40
"""In any tensor, stored or not. The loops of a product of two such matrices still fit an int64."""

MOST_GIVEN = 2**32
"""In a constant or a variable, whose first value is an array that lives as long as the graph."""


def require_within_limits(shape: dims.Shape) -> None:
    """Refuse a shape past the limits. Dynamic dims count when the test runs again on fed sizes."""
    count = 1
    for dim in shape:
        if type(dim) is int and dim:
            count *= dim
    if len(shape) > MOST_AXES:
        raise ShapeError(
            f"A tensor has at most {MOST_AXES} axes, but this one would have {len(shape)}.\n"
            f"  {origin.current()}\nMerge some of them with nf.reshape."
        )
    if count > MOST_ELEMENTS:
        raise ShapeError(
            f"A tensor has at most 2**40 elements, but the shape {dims.show(shape)} is beyond "
            f"that.\n  {origin.current()}\nCheck the sizes, or work on one part at a time."
        )


@contextmanager
def allocating(what: str, shape: Sequence[int]) -> Iterator[None]:
    """A block that makes the array for `what`, such as "arange". It is not run past the limit."""
    count = math.prod(map(int, shape))

    def refusal(reason: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{what} needs an array of {count:,} elements, for the shape {dims.show(shape)}, but "
            f"{reason}.\n  {origin.current()}\nCheck the sizes, or make them smaller."
        )

    if count > MOST_GIVEN:
        raise refusal("a constant or a variable has at most 2**32")
    try:
        yield
    except MemoryError:
        raise refusal("this machine has no room for it") from None
