"""`while_loop`: a loop that ends when its state says so."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from nbflow import ops
from nbflow.ir import dims, origin
from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Function, Kind, Value
from nbflow.ir.traversal import interpret
from nbflow.ir.types import INT64, Array, Type
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.tensor import Tensor
from nbflow.transforms import bodies, branches
from nbflow.transforms.carries import Carry
from nbflow.transforms.scans import scan

_State = list[Tensor]


def while_loop(
    cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: Any = None
) -> Any:
    """Replace the state by `body(state)` for as long as `cond(state)` holds, and return it.

    The state starts as `init`: a tensor, or a tuple, list or dict of them. With `max_steps` the
    loop stops after that many iterations at the latest, and has a gradient.
    """
    bodies.require_functions("while_loop", cond=cond, body=body)
    open_ended = isinstance(max_steps, dims.Size | None)
    if not (open_ended or (hasattr(max_steps, "__index__") and max_steps >= 0)):
        raise GraphError(f"max_steps is a whole number from 0 up, but {max_steps!r} was given.")
    carry = Carry("while_loop", init)

    def test(state: _State) -> Tensor:
        return bodies.predicate("while_loop", cond(carry.tree(state)))

    def advance(state: _State) -> _State:
        return carry.following(body(carry.tree(state)))

    def bounded(before: tuple[Tensor, _State], _: None) -> tuple[Any, None]:
        # Once it has stopped it stays stopped, even if the test is random.
        running = before[0] & test(before[1])
        return (running, branches.cond(running, advance, list, before[1])), None

    if max_steps is None:
        return carry.tree(carry.settled(lambda: _unbounded(carry, test, advance)))
    (_, last), _ = carry.settled(lambda: scan(bounded, (True, carry.start), length=max_steps))
    return carry.tree(last)


def _unbounded(
    carry: Carry, test: Callable[[_State], Tensor], advance: Callable[[_State], _State]
) -> tuple[Tensor, ...]:
    """Build a loop without a bound. An added carry counts the iterations, for random draws."""
    start = [*carry.start, ops.constant(0, INT64)]
    trace, state = bodies.Trace(), carry.parameters()
    count = bodies.parameter(start[-1], "iteration")
    results = trace.redrawn([test(state), *advance(state), count + 1], count)
    both, captures = trace.close([*state, count], results)
    first, rest = both.split(1)
    return while_op.outputs(*start, *captures, test=first, body=rest)[:-1]


def _infer(*inputs: Value, test: Function, body: Function) -> list[Type]:
    carries = inputs[: len(body.results)]
    bodies.require_shapes("while_loop needs a state that keeps its shape", carries, body.results)
    return [x.type for x in carries]


def _reference(*inputs: Array, test: Function, body: Function) -> list[Array]:
    state, captures = list(inputs[: len(body.results)]), inputs[len(body.results) :]
    while interpret(test, [*state, *captures])[0]:
        state = interpret(body, [*state, *captures])
    return state


def _vjp(*arguments: Any, **attrs: Any) -> NoReturn:
    raise GraphError(
        "A while_loop without max_steps has no gradient, because there is no telling how many "
        f"states to keep for it.\n  {origin.current()}\n"
        "Give it max_steps, or put its result through nf.stop_gradient."
    )


while_op = TensorOp("while_loop", Kind.WHILE, _infer, _reference, _vjp, many=True)
"""Its inputs are carries and captures. `test` and `body` have the same parameters."""
