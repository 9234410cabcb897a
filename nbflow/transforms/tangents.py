"""Forward-mode differentiation, which needs no rules of its own.

A gradient is linear in the gradient that comes in, `u`. So its own gradient with respect to `u`
is the Jacobian times a vector, whatever `u` is. Here `u` is zero, and its own work falls away.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from nbflow import ops
from nbflow.ir import origin
from nbflow.ir.errors import DTypeError
from nbflow.ir.graph import Value
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor
from nbflow.support import trees
from nbflow.support.garbage import collector_paused
from nbflow.transforms import bodies
from nbflow.transforms.gradients import (
    backpropagate,
    or_zeros,
    require_floats,
    warn_of_lookalikes,
)

at_zero: ContextVar[bool] = ContextVar("at_zero", default=False)
"""Whether the gradient that is being built is that of zeros, for forward mode."""


def jvp(y: Any, wrt: Any, tangent: Any) -> Any:
    """The derivative of `y` when `wrt` moves in the direction `tangent`. It has the shape of `y`.

    `y` and `wrt` are tensors, or tuples, lists and dicts of them. `tangent` has the structure and
    the shapes of `wrt`.

    >>> x = nf.constant([1.0, 2.0])
    >>> nf.run(nf.jvp(x**3, x, [1.0, 0.5])).tolist()
    [3.0, 6.0]
    """
    if callable(y):
        raise DTypeError("jvp takes a result, not a function: write nf.jvp(f(x), x, tangent).")
    ys, structure = trees.flatten(y)
    xs = trees.flatten(wrt)[0]
    require_floats("jvp", [*ys, *xs])
    tangents = directions("jvp needs a tangent", wrt, tangent)
    warn_of_lookalikes("jvp", "it adds nothing", ys, xs)
    with origin.within(role="gradient"), collector_paused():
        return trees.unflatten(structure, or_zeros(push_forward(ys, xs, tangents), ys))


def directions(rule: str, wrt: Any, given: Any) -> list[Tensor]:
    """A user's vector for each tensor in `wrt`."""
    xs = trees.flatten(wrt)[0]
    if isinstance(wrt, Tensor):
        given = as_tensor(given, wrt.dtype)
    parts = bodies.leaves_like(f"{rule} with the structure of wrt", wrt, given, arrays=True)
    vectors = [as_tensor(part, x.dtype) for part, x in zip(parts, xs, strict=True)]
    vectors = [
        v if v.dtype.kind == "f" else ops.cast(v, x.dtype) for v, x in zip(vectors, xs, strict=True)
    ]
    bodies.require_shapes(f"{rule} with the shapes of wrt", xs, vectors)
    bodies.require_dtypes(f"{rule} with the types of wrt", xs, vectors)
    return [bodies.held_to(v, x.shape) for v, x in zip(vectors, xs, strict=True)]


def push_forward(
    ys: Sequence[Value], xs: Sequence[Value], tangents: Sequence[Tensor]
) -> list[Tensor | None]:
    """The tangent of each of `ys`, given that of each of `xs`; `None` stands for zeros.

    A tangent of bools means 1 where it is true. Elsewhere not even an infinite slope counts.
    """
    us = [ops.zeros(y.shape, y.dtype) for y in ys]
    token = at_zero.set(True)
    try:
        slopes = backpropagate(ys, us, xs)
    finally:
        at_zero.reset(token)
    pairs = [(s, t) for s, t in zip(slopes, tangents, strict=True) if s is not None]
    ends = [s if t.dtype.kind == "f" else ops.where(t, s, 0) for s, t in pairs]
    seeds = [t if t.dtype.kind == "f" else ops.ones_like(s) for s, t in pairs]
    return backpropagate(ends, seeds, us)
