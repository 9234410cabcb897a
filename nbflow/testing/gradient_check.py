"""`check_gradients`: what `nf.grad` gives, against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nbflow import ops
from nbflow.ir.errors import GradientError, GraphError
from nbflow.ir.traversal import ordered, rewrite
from nbflow.ir.types import FLOAT64, Array, default_float, set_default_float
from nbflow.ops.core import modes
from nbflow.ops.core.tensor import Tensor
from nbflow.runtime.session import Session
from nbflow.support import trees
from nbflow.transforms import grad

_STEP = 1e-6
_TOLERANCE = 1e-5
"""Relative. On top of it comes what rounding and curvature do to each finite difference."""

_MOST_ELEMENTS = 500
"""Of a larger argument, this many are checked, chosen at random."""


def check_gradients(fn: Callable[..., Any], *arrays: Any, order: int = 1) -> None:
    """Raise `GradientError` unless the derivatives of `fn` at `arrays` are right, up to `order`.

    `fn` takes a tensor for each array, and returns a tensor or several. It runs in float64 on
    the reference back end, in training mode, with random draws held fixed.
    NumPy arrays of integers or bools are passed on, and not varied.
    """
    if not isinstance(order, int) or order < 1:
        raise GraphError(f"The order to check is a whole number from 1 up, not {order!r}.")
    with _float64(), Session("reference") as session:
        feeds = {}
        for given in arrays:
            fixed = isinstance(given, np.ndarray) and given.dtype.kind in "biu"
            array = given if fixed else np.array(given, FLOAT64)
            feeds[ops.placeholder(array.shape, ops.constant(array).dtype)] = array
        xs = {x: number for number, x in enumerate(feeds) if x.dtype == FLOAT64}
        ys = [y for y in trees.flatten(fn(*feeds))[0] if isinstance(y, Tensor)]
        ys = _with_fixed_draws([y for y in ys if y.dtype.kind == "f"])
        if not xs or not ys:
            raise GraphError(
                "check_gradients needs an argument of floats, and a function that returns a tensor "
                "of floats. Write 1.0 instead of 1 in a NumPy array."
            )
        random = np.random.default_rng(0)
        for level in range(1, order + 1):
            # Uneven weights, because errors can cancel in a plain sum.
            terms = [y * (random.uniform(0.5, 1.5, y.sizes) if y.ndim else 1) for y in ys]
            joined = ops.concatenate([ops.reshape(term, -1) for term in terms])
            ys = grad(ops.sum(joined), list(xs))
            slopes = session.run(ys, feeds, training=True)
            step = session.compile(joined, training=True)
            for (x, number), slope in zip(xs.items(), slopes, strict=True):
                for at in _elements(slope.shape, random):
                    expected, doubt = _difference(lambda a: step(feeds | {x: a}), feeds[x], at)  # noqa: B023
                    if not abs(slope[at] - expected) <= _TOLERANCE * abs(expected) + doubt:
                        found = feeds[x][at], slope[at], expected
                        raise GradientError(_report(fn, level, number, at, *found))


@contextmanager
def _float64() -> Iterator[None]:
    before = default_float()
    set_default_float(FLOAT64)
    try:
        yield
    finally:
        set_default_float(before)


def _with_fixed_draws(ys: list[Tensor]) -> Any:
    ticks = [node.outputs[0] for node in ordered(ys) if node.op is modes.tick]
    return rewrite(ys, replacements=dict.fromkeys(ticks, ops.constant(0)))


def _elements(shape: tuple[int, ...], random: np.random.Generator) -> Sequence[tuple[int, ...]]:
    size = int(np.prod(shape))
    chosen = np.sort(random.choice(size, min(size, _MOST_ELEMENTS), replace=False))
    return [tuple(map(int, np.unravel_index(flat, shape))) for flat in chosen]


def _difference(
    terms: Callable[[Array], Array], x: Array, at: tuple[int, ...]
) -> tuple[float, float]:
    """The slope of the sum of `terms` along one element, and how far off that may be."""
    step = _STEP * max(1.0, abs(x[at]))

    def moved(by: float) -> Array:
        there = x.copy()
        there[at] += by * step
        return terms(there)

    above, below = moved(1), moved(-1)
    changed = above != below
    near = (above[changed] - below[changed]).sum() / (2 * step)
    far = (moved(2)[changed] - moved(-2)[changed]).sum() / (4 * step)
    size = np.abs(above[changed]).sum() if changed.any() else np.abs(above).min(initial=1)
    rounding = 100 * np.finfo(FLOAT64).eps * (size + 1e-3) / step
    return near, min(abs(near - far), 0.1 * abs(near)) + rounding


def _report(
    fn: Any, level: int, number: int, at: tuple[int, ...], x: float, slope: float, expected: float
) -> str:
    what = "gradient" if level == 1 else f"derivative of order {level}"
    element = f", element [{', '.join(map(str, at))}]" if at else ""
    return (
        f"The {what} of {getattr(fn, '__name__', 'the function')} is wrong for argument {number}"
        f"{element}, whose value is {x:.6g}: nf.grad gives {slope:.8g}, but finite differences "
        f"give {expected:.8g}.\nCheck the vjp: it has to multiply the incoming gradient by the "
        "slope. If the function has a kink or no value there, check at another point."
    )
