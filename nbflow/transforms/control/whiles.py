"""`while_loop`: a loop that ends when its state says so."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbflow import ops
from nbflow.ir import dims, origin
from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Function, Kind, Node, Value
from nbflow.ir.traversal import inline, interpret, ordered, rebuild, rewrite
from nbflow.ir.types import INT64, Array, Type
from nbflow.ops.core.batching import added_size, mapped, same_op
from nbflow.ops.core.record import TensorOp, like_first
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.families import composite
from nbflow.ops.shapes.gather_scatter import in_range_op
from nbflow.transforms import bodies, tangents
from nbflow.transforms.batching import batched_function, batched_loop_body
from nbflow.transforms.control import branches
from nbflow.transforms.control.carries import Carry
from nbflow.transforms.control.scans import scan
from nbflow.transforms.gradients import influenced_by, or_zeros

_State = list[Tensor]


def while_loop(
    cond: Callable[[Any], Any],
    body: Callable[[Any], Any],
    init: Any,
    max_steps: Any = None,
    *,
    warn: bool = True,
) -> Any:
    """Replace the state by `body(state)` for as long as `cond(state)` holds, and return it.

    The state starts as `init`: a tensor, or a tuple, list or dict of them. With `max_steps` the
    loop stops after that many iterations at the latest, and has a gradient. If `cond` still holds
    then, the run warns. `warn=False` allows that, and spares a wait for the device.

    >>> float(nf.run(nf.while_loop(lambda n: n < 100, lambda n: n * 2, 3.0)))
    192.0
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
    (running, last), _ = carry.settled(lambda: scan(bounded, (True, carry.start), length=max_steps))
    if not warn:
        return carry.tree(last)
    trace = bodies.Trace()
    (again,) = rewrite([test(last)], _without_checks, keep=trace.outside)
    with origin.inheriting(origin.of_call("while_loop")):
        cut_short = out_of_steps_op(running & again, report=_Report(max_steps))
        return carry.tree([ops.where(cut_short, x, x) for x in last])  # so that the report runs


def _without_checks(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
    """The test after the last step only decides on a warning, so it must not fail the step."""
    if node.op is in_range_op:
        return [ops.clip(inputs[0], node.attrs["low"], node.attrs["size"] - 1)]
    return inputs[:1] if node.op.kind is Kind.CHECK else rebuild(node, inputs)


class _Report:
    """Warns that one loop has run out of steps. Python shows that once, not at every step."""

    def __init__(self, max_steps: Any) -> None:
        self._max_steps, self._where = max_steps, origin.current()
        self._shown: dict[Any, Any] = {}

    def __call__(self, cut_short: Array) -> Array:
        if cut_short.any():
            message = (
                f"while_loop reached max_steps={self._max_steps} while its condition still held, "
                f"so its result is unfinished.\n  {self._where}\n"
                "Raise max_steps, or pass warn=False if it is meant to stop there."
            )
            place = self._where.file, self._where.line
            warnings.warn_explicit(message, UserWarning, *place, registry=self._shown)
        return cut_short


def _report(flag: Array, *, report: _Report) -> Array:
    return report(flag)


_report_op = TensorOp("out_of_steps", Kind.HOST, like_first, _report, batch=same_op)

out_of_steps_op = composite(
    "out_of_steps",
    reference=_report,
    expand=lambda flag, report: branches.cond(
        ops.any(flag), lambda: _report_op(flag, report=report), lambda: flag
    ),
    vjp=None,
    batch=same_op,
)
"""Its operand, which holds bools. Python is called to warn only if one of them is true."""


def _unbounded(
    carry: Carry, test: Callable[[_State], Tensor], advance: Callable[[_State], _State]
) -> tuple[Tensor, ...]:
    """Build a loop without a bound. An added carry counts the iterations, for random draws."""
    start = [*carry.start, ops.constant(0, INT64)]
    trace, state = bodies.Trace(), carry.parameters()
    count = bodies.parameter(start[-1], "iteration")
    results = trace.redrawn([test(state), *advance(state), count + 1], count)
    both, captures = trace.close([*state, count], results)
    return _apply([*start, *captures], both)[:-1]


def _apply(inputs: Sequence[Value], both: Function) -> tuple[Tensor, ...]:
    """Build the node. `both` has the result of the test, and then those of the body."""
    test, body = both.split(1)
    return while_op.outputs(*inputs, test=test, body=body)


def _infer(*inputs: Value, test: Function, body: Function) -> list[Type]:
    carries = inputs[: len(body.results)]
    bodies.require_shapes("while_loop needs a state that keeps its shape", carries, body.results)
    return [x.type for x in carries]


def _reference(*inputs: Array, test: Function, body: Function) -> list[Array]:
    state, captures = list(inputs[: len(body.results)]), inputs[len(body.results) :]
    while interpret(test, [*state, *captures])[0]:
        state = interpret(body, [*state, *captures])
    return state


def _batch(node: Node, *values: Tensor, test: Function, body: Function) -> tuple[Tensor, ...]:
    """If rows can stop at different times, the loop goes on for those that have not."""
    flags, size, carries = mapped(node, values), added_size(node, values), len(body.results)
    for by_row in (False, True):
        if by_row:
            step, state = body, body.parameters[:carries]
            rest = branches.cond_op.outputs(
                *test.results, *body.parameters, if_true=step, if_false=step._replace(results=state)
            )
            body = body._replace(results=rest)
        new = batched_loop_body(body, flags, size, carries)
        flags = tuple(a.ndim > b.ndim for a, b in zip(new.parameters, body.parameters, strict=True))
        (going,) = inline(batched_function(test, flags, size), new.parameters)
        if not going.ndim:
            break
    inputs = [
        ops.broadcast_to(x, like.shape) for x, like in zip(values, new.parameters, strict=True)
    ]
    return _apply(inputs, new._replace(results=(ops.any(going), *new.results)))


def _vjp(gs: Any, outputs: Any, *inputs: Tensor, needed: Sequence[bool], **attrs: Any) -> Any:
    if not tangents.at_zero.get():
        raise GraphError(
            "A while_loop without max_steps has no gradient, because there is no telling how many "
            f"states to keep for it.\n  {origin.current()}\n"
            "Give it max_steps, use nf.jvp, or put its result through nf.stop_gradient."
        )
    return _backwards_op.outputs(*inputs, *or_zeros(gs, outputs), **attrs)


def _push_forward(
    ts: Sequence[Tensor | None],
    ys: Any,
    *operands: Tensor,
    needed: Any,
    test: Function,
    body: Function,
) -> list[Tensor | None]:
    """The tangents of the last state: the loop again, with a tangent beside each float."""
    carries, count = len(body.results), len(body.parameters)
    moving, nodes = {k for k, t in enumerate(ts) if t is not None}, ordered(body.results)
    while True:
        active = influenced_by([body.parameters[k] for k in moving], nodes)
        if (reached := {k for k, y in enumerate(body.results) if y in active}) <= moving:
            break
        moving |= reached
    order = sorted(moving)
    xs, split = [body.parameters[k] for k in order], sum(k < carries for k in order)
    own, results = list(map(bodies.parameter, xs)), [body.results[k] for k in order[:split]]
    following = or_zeros(tangents.push_forward(results, xs, own), results)
    given = or_zeros([ts[k] for k in order], xs)
    parameters = (*own[:split], *body.parameters, *own[split:])
    both = Function(parameters, (*test.results, *following, *body.results))
    last = _apply([*given[:split], *operands[:count], *given[split:]], both)
    found = dict(zip(order[:split], last, strict=False))
    return [*[None] * count, *map(found.get, range(carries))]


while_op: TensorOp = TensorOp(
    "while_loop", Kind.WHILE, _infer, _reference, _vjp, batch=_batch, many=True
)
"""Its inputs are carries and captures. `test` and `body` have the same parameters."""

_backwards_op = TensorOp(
    "while_loop_vjp",
    Kind.COMPOSITE,
    infer=lambda *xs, test, body: [x.type for x in xs[: len(body.parameters)]],
    reference=lambda *xs, test, body: [np.zeros_like(x) for x in xs[: len(body.parameters)]],
    expand=lambda *xs, test, body: [ops.zeros_like(x) for x in xs[: len(body.parameters)]],
    vjp=_push_forward,
    many=True,
)
"""The gradient of a loop when zeros come in, as in `jvp`. Only its own gradient is of use."""
