"""`watch`: printing or recording a tensor's value from inside a compiled step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.habits import misfit
from nbflow.ir.messages import name_of
from nbflow.ir.traversal import functions, rebuild, rewrite
from nbflow.ir.types import Array
from nbflow.ops.core.batching import same_op
from nbflow.ops.core.record import TensorOp, like_first
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor


def watch(x: Any, label: str | None = None, *, into: Any = None, gradient: bool = False) -> Tensor:
    """`x`. Each time that a step computes the result, its value is printed after `label`.

    With `into`, a list or a function, the value goes there instead. With `gradient`, it is the
    gradient that is reported, when that passes back. Use the result, or nothing is reported.

    >>> total, _ = nf.scan(lambda s, x: (nf.watch(s + x, "sum"), x), 0.0, nf.constant([1.0, 2.0]))
    >>> result = nf.run(total)
    sum: 1.0
    sum: 3.0
    """
    x = as_tensor(x)
    if not (into is None or callable(into) or hasattr(into, "append")):
        raise misfit(f"into is a list or a function, not a {type(into).__name__}")
    if not isinstance(label, str | None):
        raise misfit("The second argument of watch is a label", "To record, write into=values.")
    name = label or f"{'the gradient of ' * gradient}{name_of(x)}"
    report = getattr(into, "append", into) or (lambda value: print(f"{name}: {value}"))

    def compute(value: Array) -> Array:
        report(np.array(value))
        return value

    # A report of `vmap` has all the rows at once.
    op = TensorOp("watch", Kind.HOST, like_first, compute, _pass_back, batch=same_op)
    if gradient:
        op, reporting = TensorOp("watch_gradient", Kind.COMPOSITE, like_first, _same), op
        op.expand, op.vjp = _same, lambda g, y, x: reporting(g)
    return op(x)


def _same(x: Any) -> Any:
    return x


def _pass_back(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return g


def is_watch(node: Node) -> bool:
    """Whether `watch` made it."""
    return node.op.vjp is _pass_back


def unwatch(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
    """The rule that takes the reports out of a step that repeats the work of another."""
    if is_watch(node):
        return inputs
    bodies = {}
    for name, body in functions(node).items():
        results = tuple(rewrite(body.results, unwatch))
        if any(new is not old for new, old in zip(results, body.results, strict=True)):
            bodies[name] = body._replace(results=results)
    return rebuild(node, inputs, {**node.attrs, **bodies} if bodies else None)
