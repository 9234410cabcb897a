"""Compiling and loading the program that a step lacks, within the memory of its devices."""

from __future__ import annotations

import contextlib

from nbflow.compiler.plan import Plan
from nbflow.compiler.sizes import Sizes
from nbflow.ir import dims
from nbflow.ir.errors import FedShapeError, OutOfMemoryError
from nbflow.ir.messages import warn
from nbflow.runtime.context import Context
from nbflow.runtime.execution.program import Program, Tracer
from nbflow.runtime.memory.devices import Device
from nbflow.runtime.memory.eviction import fits_beside, needs_of, too_small
from nbflow.runtime.memory.shortage import shortage, smaller_batch, tensors_on
from nbflow.runtime.size_history import SizeHistory
from nbflow.runtime.subgraph import Route, Shapes, Subgraph

_PATIENCE = 6
"""How many compilations for want of padding go without a warning. A few shapes are no trouble."""

_LARGEST_LENT = 1 / 8
"""Of a device's memory. A larger plan on loan might keep pushing out those of other steps."""


def load_route(
    context: Context, subgraph: Subgraph, shapes: Shapes, history: SizeHistory, *, advise: bool
) -> tuple[Program, Route]:
    """The program for the route of `shapes`, which changes if its bounds are too large."""
    route, program, reason = subgraph.routes[shapes], None, None
    if route.obstacle:
        name, node = route.obstacle
        reason = (
            f"for each size of the dim {dims.as_dim(name)}, because {node.op.name} cannot run on "
            f"padded data.\n  {node.origin}\nFeed fewer different sizes, or do without that op."
        )
    if route.padding:
        names = ", ".join(str(dims.as_dim(name)) for name in route.padding.bounds)
        if plan := _padded_plan(context, subgraph, route, history, advise):
            program = _program(context, subgraph, plan, None)
            reason = reason or _why_again(subgraph, route, names)
        elif (smaller := subgraph.route(shapes, history, context.setup)).key != route.key:
            if program := subgraph.programs.get(smaller.key):
                return program, smaller
            return load_route(context, subgraph, shapes, history, advise=advise)
        else:
            reason = f"for each size of {names}, because it has no room to pad.\nRaise the limit."
            route = subgraph.routes[shapes] = smaller._replace(key=shapes, padding=None)
            if shapes in subgraph.programs:
                return subgraph.programs[shapes], route
    program = program or load(context, subgraph, route.sizes, advise=advise)
    context.programs.keep(subgraph, route.key, program)
    subgraph.forced += bool(reason)
    if reason and subgraph.forced == _PATIENCE:
        warn(f"This step is compiled again {reason}")
    return program, route


def load(
    context: Context,
    subgraph: Subgraph,
    sizes: Sizes,
    tracer: Tracer | None = None,
    *,
    advise: bool = True,
) -> Program:
    """The program for exactly these sizes, or an error. With `advise`, it says what would fit."""
    plan = subgraph.plan(sizes, context.setup)
    if device := _make_room(context, subgraph, plan):
        raise _refusal(context, subgraph, plan, sizes, device, advise)
    return _program(context, subgraph, plan, tracer)


def _padded_plan(
    context: Context, subgraph: Subgraph, route: Route, history: SizeHistory, advise: bool
) -> Plan | None:
    """The plan of a padded route, with room made for it. `history` is told if it is too large."""
    assert route.padding
    bounds = {**route.sizes, **route.padding.bounds}
    with contextlib.suppress(FedShapeError):  # past the limit on elements
        plan = subgraph.padded_plan(route.padding, context.setup)
        if not _is_small(context, plan):
            history.stop_lending(bounds)
            if route.loan:
                return None
        if not (device := _make_room(context, subgraph, plan)):
            return plan
        if route.padding.full and _is_far_too_large(context, plan):
            raise _refusal(context, subgraph, plan, route.sizes, device, advise)
    history.stop_lending(bounds)
    if not route.loan and bounds not in history.too_large:
        history.too_large.append(bounds)
    return None


def _why_again(subgraph: Subgraph, route: Route, names: str) -> str | None:
    """Why a padded plan that the step has had is gone, if it was not released."""
    start = "for sizes that it has had, because"
    if route.key in subgraph.crowded_out:
        remedy = "Give one of those dims a fixed size."
        return f"{start} {names} vary in more ways than it keeps plans for.\n{remedy}"
    if route.counted and route.key in subgraph.pushed_out:
        return f"{start} there is no room to keep its plans for each {names}.\nRaise the limit."
    return None


def _is_small(context: Context, plan: Plan) -> bool:
    devices = context.setup.devices
    shares = (
        arena.nbytes / devices[name].memory_limit_bytes for name, arena in plan.arenas.items()
    )
    return max(shares, default=0) <= _LARGEST_LENT


def _refusal(
    context: Context, subgraph: Subgraph, plan: Plan, sizes: Sizes, device: Device, advise: bool
) -> OutOfMemoryError:
    setup, state = context.setup, context.state
    needs, tensors, remedy = needs_of(plan, setup, state), tensors_on(plan, device), ""
    if advise:
        remedy = smaller_batch(
            subgraph.fed, sizes, needs, lambda at: needs_of(subgraph.plan(at, setup), setup, state)
        )
    return OutOfMemoryError(shortage("This step", device, needs[device], tensors, remedy))


def _is_far_too_large(context: Context, plan: Plan) -> bool:
    """By more than masks can account for, so that it is no use to plan without them."""
    needs = needs_of(plan, context.setup, context.state)
    return bool(too_small({device: nbytes // 2 for device, nbytes in needs.items()}))


def _make_room(context: Context, subgraph: Subgraph, plan: Plan) -> Device | None:
    context.setup.executor.wait(plan.arenas)  # a back end serves one thread at a time
    context.programs.free_dropped()
    needs = needs_of(plan, context.setup, context.state)
    if fits_beside(needs, plan, subgraph.scratch):
        return None
    return context.programs.make_room(needs, context.setup)


def _program(context: Context, subgraph: Subgraph, plan: Plan, tracer: Tracer | None) -> Program:
    program = Program(plan, context.setup, context.state, subgraph.scratch, tracer)
    for variable in subgraph.graph.updates:
        context.state.note_change(variable)
    return program
