"""`check_gradients`: what `nf.grad` gives, against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np

from nbflow import ops
from nbflow.compiler.passes import rewrite_everywhere
from nbflow.ir.errors import DTypeError, GradientError, GraphError
from nbflow.ir.graph import Node, Value
from nbflow.ir.traversal import ordered, rebuild, rewrite
from nbflow.ir.types import FLOAT32, FLOAT64, Array, DType, default_float, set_default_float
from nbflow.ops.core import modes
from nbflow.ops.core.sources import constant_op
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.runtime.session import Session
from nbflow.support import trees
from nbflow.transforms import grad

_STEP = 1e-6
_TOLERANCE = 1e-5
"""Relative. On top of it comes what rounding and curvature do to each finite difference."""

_MOST_ELEMENTS = 500
"""Of a larger argument, this many are checked, chosen at random."""

_MOST_OF_A_WEIGHT = 100


class _Input(NamedTuple):
    """An argument or a weight, at which derivatives are checked."""

    name: str
    array: Array
    most: int = _MOST_ELEMENTS


def check_gradients(fn: Callable[..., Any], *arrays: Any, order: int = 1) -> None:
    """Raise `GradientError` unless the derivatives of `fn` at `arrays` are right, up to `order`.

    `fn` is a function or a module that takes a tensor for each array, and returns a tensor or
    several. The trainable variables that it uses are checked too, at their initial values. A copy
    of its graph runs in float64 on the reference back end, in training mode, with random draws
    held fixed. NumPy arrays of integers or bools are passed on, and not varied.

    >>> nf.check_gradients(nn.Dense(3, 2), np.ones((4, 3)), order=2)
    >>> wrong = nf.custom_gradient(lambda x: (x * x, lambda g: g * x))
    >>> nf.check_gradients(wrong, 3.0)
    Traceback (most recent call last):
    nbflow.ir.errors.GradientError: ...nf.grad gives 3, but finite differences give 6...
    """
    if not isinstance(order, int) or order < 1:
        raise GraphError(f"The order to check is a whole number from 1 up, not {order!r}.")
    ys, inputs = _in_float64(fn, arrays)
    xs = [x for x in inputs if x.dtype == FLOAT64]
    if not xs or not ys:
        raise GraphError(
            "check_gradients needs an argument or a weight of floats, and a function that returns "
            "a tensor of floats. Write 1.0 instead of 1 in a NumPy array."
        )
    feeds = {x: each.array for x, each in inputs.items()}
    random = np.random.default_rng(0)
    with _floats(FLOAT64), Session("reference") as session:
        for level in range(1, order + 1):
            joined = ops.concatenate([ops.reshape(y, -1) for y in ys])
            upstreams = _upstreams(joined.sizes[0], random)[: 2 if level == 1 else 1]
            both = [grad(joined, xs, upstream) for upstream in upstreams]
            step = session.compile(joined, training=True)
            for x, *slopes in zip(xs, *session.run(both, feeds, training=True), strict=True):
                for at in _elements(x.sizes, inputs[x].most, random):
                    found = np.array([slope[at] for slope in slopes])
                    expected, doubt = _difference(step, feeds, x, at, upstreams)
                    wrong = ~(abs(found - expected) <= _TOLERANCE * abs(expected) + doubt)
                    if wrong.any():
                        raise GradientError(
                            _report(fn, level, inputs[x], at, found, expected, wrong)
                        )
            ys = both[0]


def _in_float64(
    fn: Callable[..., Any], arrays: Sequence[Any]
) -> tuple[list[Tensor], dict[Tensor, _Input]]:
    """The float results of `fn` in float64, and a placeholder for each argument and weight."""
    fixed = [isinstance(x, np.ndarray) and x.dtype.kind in "biu" for x in arrays]
    given = [x if keep else np.array(x, FLOAT64) for x, keep in zip(arrays, fixed, strict=True)]

    def build(floats: DType) -> tuple[list[Tensor], list[Tensor]]:
        with _floats(floats):
            xs = [ops.placeholder(x.shape, ops.constant(x).dtype) for x in given]
            ys = [y for y in trees.flatten(fn(*xs))[0] if isinstance(y, Tensor)]
        return xs, [y for y in ys if y.dtype.kind == "f"]

    try:
        arguments, ys = build(FLOAT64)
    except DTypeError:  # it has float32 weights, or the same error comes again
        arguments, ys = [], []
    arguments, ys = (arguments, ys) if ys else build(FLOAT32)
    inputs = {x: _Input(f"argument {k}", given[k]) for k, x in enumerate(arguments)}
    stand_ins: dict[Value, Value] = {}
    for node in ordered(ys):
        if node.op is modes.tick:
            stand_ins[node.outputs[0]] = ops.constant(0)
        elif isinstance(w := node.outputs[0], Variable) and w.trainable:
            stand_ins[w] = x = ops.placeholder(w.shape, w.dtype)
            inputs[x] = _Input(
                f"the variable {w.name}", w.initial.astype(FLOAT64), _MOST_OF_A_WEIGHT
            )
    values = [*inputs, *rewrite(ys, replacements=stand_ins)]
    wide = cast(list[Tensor], rewrite_everywhere(values, lambda: _widened))
    return wide[len(inputs) :], dict(zip(wide, inputs.values(), strict=False))


def _widened(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
    """The node with float64 wherever it has float32."""
    if isinstance(value := node.attrs.get("value"), np.ndarray) and value.dtype == FLOAT32:
        return [constant_op(value=value.astype(FLOAT64))]
    narrow = [k for k, attr in node.attrs.items() if isinstance(attr, np.dtype) and attr == FLOAT32]
    return rebuild(
        node, inputs, {**node.attrs, **dict.fromkeys(narrow, FLOAT64)} if narrow else None
    )


@contextmanager
def _floats(dtype: DType) -> Iterator[None]:
    before = default_float()
    set_default_float(dtype)
    try:
        yield
    finally:
        set_default_float(before)


def _upstreams(size: int, random: np.random.Generator) -> Array:
    """Two incoming gradients. Uneven, because errors can cancel in a plain sum.

    The second is negative, and so finds a rule that ignores its incoming gradient or its sign.
    """
    first = random.uniform(0.5, 1.5, size) if size > 1 else np.ones(size)
    return np.stack([first, -2 * first])


def _elements(
    shape: tuple[int, ...], most: int, random: np.random.Generator
) -> Sequence[tuple[int, ...]]:
    size = int(np.prod(shape))
    chosen = np.sort(random.choice(size, min(size, most), replace=False))
    return [tuple(map(int, np.unravel_index(flat, shape))) for flat in chosen]


def _difference(
    step: Callable[..., Array],
    feeds: dict[Tensor, Array],
    x: Tensor,
    at: tuple[int, ...],
    upstreams: Array,
) -> tuple[Array, Array]:
    """The slope of the weighted results along one element of `x`, and how far off that may be."""
    distance = _STEP * max(1.0, abs(feeds[x][at]))

    def moved(by: float) -> Array:
        there = feeds[x].copy()
        there[at] += by * distance
        return step(feeds | {x: there})

    above, below = moved(1), moved(-1)
    changed = above != below
    weights = upstreams[:, changed]
    near = weights @ (above[changed] - below[changed]) / (2 * distance)
    far = weights @ (moved(2)[changed] - moved(-2)[changed]) / (4 * distance)
    size = abs(weights) @ abs(above[changed]) if changed.any() else np.abs(above).min(initial=1)
    rounding = 100 * np.finfo(FLOAT64).eps * (size + 1e-3) / distance
    return near, np.minimum(abs(near - far), 0.1 * abs(near)) + rounding


def _report(
    fn: Any, level: int, x: _Input, at: tuple[int, ...], found: Array, expected: Array, wrong: Array
) -> str:
    what = "gradient" if level == 1 else f"derivative of order {level}"
    element = f", element [{', '.join(map(str, at))}]" if at else ""
    case = int(wrong.argmax())
    when = " when the incoming gradient is multiplied by -2" * case
    return (
        f"The {what} of {getattr(fn, '__name__', type(fn).__name__)} is wrong for {x.name}"
        f"{element}, whose value is {x.array[at]:.6g}: nf.grad gives {found[case]:.8g}{when}, but "
        f"finite differences give {expected[case]:.8g}.\nCheck the vjp: it has to multiply the "
        "incoming gradient by the slope. If the function has a kink or no value there, check at "
        "another point."
    )
