"""`custom_gradient`: a function of tensors with a gradient of its author's choosing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbflow.ir import origin
from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Function, Kind, Value
from nbflow.ir.messages import lines_of, name_of
from nbflow.ir.traversal import inline, interpret, ordered
from nbflow.ir.types import Type
from nbflow.ops.core.record import UserOp
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor
from nbflow.support import trees
from nbflow.transforms import bodies
from nbflow.transforms.gradients import influenced_by, or_zeros


def custom_gradient(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `fn(*xs) -> (y, vjp)`, where `vjp(g)` returns the gradient of each of `xs`.

    The decorated function returns `y` alone. `y` may be a tuple of tensors, and then so is `g`.
    A gradient may be `None`. Keyword arguments reach `fn` as they are, and get no gradient.

    >>> @nf.custom_gradient
    ... def straight_through(x):
    ...     return nf.round(x), lambda g: g
    >>> x = nf.constant(1.3)
    >>> [float(v) for v in nf.run([straight_through(x), nf.grad(straight_through(x), x)])]
    [1.0, 1.0]
    """
    bodies.require_functions("custom_gradient", fn=fn)
    name = getattr(fn, "__name__", "custom_gradient")
    op = UserOp(
        name,
        Kind.COMPOSITE,
        _infer,
        reference=lambda *arrays, forward, backward: interpret(forward, arrays),
        expand=lambda *inputs, forward, backward: inline(forward, inputs),
        vjp=functools.partial(_vjp, name),
        many=True,
    )

    @functools.wraps(fn)
    def apply(*arguments: Any, **options: Any) -> Any:
        xs = [bodies.beside(x, arguments) for x in arguments]
        trace = bodies.Trace()
        own = [bodies.parameter(x, x.label) for x in xs]
        # Not `fn`: autoreload can update a function's attributes, but not its closure.
        returned = apply.__wrapped__(*own, **options)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise GraphError(
                f"{name} has a custom gradient, so it has to return a pair (y, vjp) in which vjp "
                f"is a function, but it returned {returned!r}.\n  {origin.current()}"
            )
        leaves, structure = trees.flatten(returned[0])
        ys = list(map(as_tensor, leaves))
        gs = [bodies.parameter(y, "g") for y in ys]
        shares = _checked(name, returned[1](trees.unflatten(structure, gs)), own)
        both, captures = trace.close([*gs, *own], [*ys, *shares])
        forward = Function(both.parameters[len(gs) :], both.results[: len(ys)])
        backward = _reading_results(forward, gs, both.results[len(ys) :])
        outputs = op.outputs(*xs, *captures, forward=forward, backward=backward)
        return trees.unflatten(structure, outputs)

    return apply


def _checked(name: str, returned: Any, xs: Sequence[Tensor]) -> list[Tensor]:
    given = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(given) != len(xs):
        raise GraphError(
            f"The vjp of {name} has to return one gradient for each of its {len(xs)} arguments, "
            f"but it returned {len(given)}.\n  {origin.current()}\n"
            "Return None for an argument that has no gradient."
        )
    found = [
        None if g is None or x.dtype.kind != "f" else as_tensor(g, x.dtype)
        for g, x in zip(given, xs, strict=True)
    ]
    shares = or_zeros(found, xs)
    rule = f"The vjp of {name} has to give each gradient its argument's"
    bodies.require_shapes(f"{rule} shape", xs, shares)
    bodies.require_dtypes(f"{rule} type", xs, shares)
    return shares


def _reading_results(forward: Function, gs: Sequence[Value], shares: Sequence[Value]) -> Function:
    """The gradient as a function of the inputs, `gs`, and the outputs.

    Where the vjp uses `y` it gets the node's output, so that second derivatives follow the custom
    rule as well.
    """
    cut: list[Value] = []
    for y in forward.results:
        cut.append(bodies.parameter(y) if y in (*forward.parameters, *cut) else y)
    return bodies.abstracted([*forward.parameters, *gs], cut, shares)


def _infer(*inputs: Value, forward: Function, backward: Function) -> list[Type]:
    rule = "A custom gradient needs the shape of its argument"
    bodies.require_shapes(rule, inputs[: len(backward.results)], backward.results)
    return [y.type for y in forward.results]


def _vjp(
    name: str,
    gs: Sequence[Tensor | None],
    ys: Sequence[Tensor],
    *inputs: Tensor,
    needed: Sequence[bool],
    forward: Function,
    backward: Function,
) -> list[Value | None]:
    arity, nodes = len(backward.results), ordered(forward.results)
    for k in range(arity, len(inputs)):
        if needed[k] and influenced_by([forward.parameters[k]], nodes) & set(forward.results):
            raise GraphError(
                f"{name} uses {name_of(inputs[k])}, which is not one of its arguments, so its vjp "
                f"gives no gradient for it.\n  {origin.current()}\n{lines_of([inputs[k]])}\n"
                "Pass it as an argument, or put it through nf.stop_gradient."
            )
    shares = inline(backward, [*inputs, *or_zeros(gs, ys), *ys])
    return [*shares, *[None] * (len(inputs) - arity)]
