"""Reverse-mode differentiation. A gradient is more graph, so it can be differentiated again."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

from nbflow import ops
from nbflow.ir import dims, origin
from nbflow.ir.errors import DTypeError
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.messages import explain, lines_of, name_of, shape_error, warn
from nbflow.ir.traversal import ordered
from nbflow.ops.core.promotion import promote
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor
from nbflow.support import trees
from nbflow.support.garbage import collector_paused

CARRY_MASKS = (Kind.ELEMENTWISE, Kind.CHECK, Kind.VIEW, Kind.WINDOW)
"""The kinds of op through which the mask of a `where` is followed back."""

_PICKING = (Kind.WINDOW, Kind.INDEXED)


class _Cotangent(NamedTuple):
    """The gradient that has reached a value so far."""

    total: Tensor
    picked: Tensor | None = None
    """Where the value matters at all, if every path from it goes through a `where`."""


def grad(y: Tensor, wrt: Any, upstream: Any = None) -> Any:
    """The gradient of `y` with respect to a tensor, or to each in a list or dict of them.

    `y` is a scalar, unless `upstream` gives its incoming gradient. Each gradient has the shape and
    type of its tensor, and is zero where `y` does not depend on it.

    >>> x = nf.constant([1.0, 2.0])
    >>> nf.run(nf.grad(nf.sum(x**3), x)).tolist()
    [3.0, 12.0]
    """
    xs, structure = trees.flatten(wrt)
    found = gradients_or_none(y, xs, upstream)
    if unreached := [x for x, g in zip(xs, found, strict=True) if g is None]:
        warn_of_lookalikes("grad", "its gradient is zero", [as_tensor(y)], unreached)
    return trees.unflatten(structure, or_zeros(found, xs))


def warn_of_lookalikes(op: str, outcome: str, ys: Sequence[Value], xs: Sequence[Value]) -> None:
    """Warn of each of `xs` that seems to be a part of the graph of `ys`, but is a node beside it.

    That is a new slice or view of a tensor which `ys` use whole, such as `w[0]`, or an expression
    that was written out a second time, such as a second call of a layer.
    """
    if not (xs := [x for x in xs if x.node.op.kind is not Kind.INPUT]):
        return
    nodes = ordered(ys)
    inside = {y for node in nodes for y in node.outputs}
    whole = {*ys, *(x for node in nodes if node.op.kind not in _PICKING for x in node.inputs)}
    twins: dict[Node, int] = {}
    for x in (x for x in xs if x not in inside):
        source = x
        while source not in inside and source.node.op.kind in (Kind.VIEW, *_PICKING):
            source = source.node.inputs[0]
        twins = twins or _numbered(ordered([*ys, *xs]))
        if source in whole or any(twins[x.node] == twins[node] for node in nodes):
            warn(
                f"{op} was given {name_of(x)}, but the result is not computed from that tensor, so "
                f"{outcome}.\n{lines_of([x])}\nEach slice and each call makes a new tensor. Use "
                "the very one that went into the result, or use the whole and slice afterwards."
            )


def _numbered(nodes: Sequence[Node]) -> dict[Node, int]:
    """A number for each node, which those share that compute the same from the same."""
    numbers: dict[Node, int] = {}
    known: dict[Hashable, int] = {}
    for node in nodes:
        inputs = tuple((numbers[x.node], x.position) for x in node.inputs)
        key = node if node.op.kind is Kind.INPUT else (node.op, inputs, *node.attrs.items())
        numbers[node] = known.setdefault(key, len(known))
    return numbers


def gradients_or_none(y: Any, xs: Sequence[Tensor], upstream: Any = None) -> list[Tensor | None]:
    """`grad` for a list, with `None` where `y` does not depend on a tensor."""
    if callable(y):
        raise DTypeError("grad takes a result, not a function: write nf.grad(f(x), x).")
    y = as_tensor(y)
    require_floats("grad", [y, *xs])
    with origin.within(role="gradient"), collector_paused():
        return backpropagate([y], [incoming(y, upstream)], xs)


def or_zeros(gradients: Sequence[Tensor | None], xs: Sequence[Value]) -> list[Tensor]:
    """The gradients of `xs`, with zeros for those that are `None`."""
    with origin.within(role="gradient"):
        pairs = zip(gradients, xs, strict=True)
        return [ops.zeros(x.shape, x.dtype) if g is None else g for g, x in pairs]


def require_floats(op: str, operands: Sequence[Any]) -> None:
    """Refuse whatever cannot have a gradient."""
    for x in operands:
        if not isinstance(x, Tensor):
            remedy = " Use its .variables()." if hasattr(x, "variables") else ""
            raise DTypeError(f"{op} needs tensors, but was given a {type(x).__name__}.{remedy}")
        if x.dtype.kind != "f":
            remedy = "Only floats have gradients. Build it as a float, or use nf.cast."
            raise DTypeError(explain(f"{op} needs float tensors", [x], remedy, types=True))


def backpropagate(
    ys: Sequence[Value], upstreams: Sequence[Tensor | None], xs: Sequence[Value]
) -> list[Tensor | None]:
    """The gradient at each of `xs`, given that at each of `ys`; `None` stands for no gradient."""
    nodes = ordered(ys)
    active = influenced_by(xs, nodes)
    cotangents: dict[Value, _Cotangent] = {}
    for y, upstream in zip(ys, upstreams, strict=True):
        if upstream is not None:
            _accumulate(cotangents, y, _Cotangent(upstream))
    for node in reversed(nodes):
        reached = any(y in cotangents for y in node.outputs)
        if reached and node.op.vjp and not active.isdisjoint(node.inputs):
            with origin.inheriting(node.origin._replace(role="gradient")):
                _pull_back(node, cotangents, [x in active for x in node.inputs])
    return [cotangents[x].total if x in cotangents else None for x in xs]


def incoming(y: Tensor, upstream: Any) -> Tensor:
    """The gradient with which backpropagation starts at `y`."""
    if upstream is None:
        if any(dim != 1 for dim in y.shape):
            remedy = "Reduce it with nf.sum or nf.mean, or give its incoming gradient as upstream."
            raise shape_error("grad needs a scalar", [y], remedy)
        return ops.ones_like(y)
    given = promote("grad", [y, upstream])[1]
    if given.ndim and dims.agree_shapes(y.shape, given.shape) is None:
        raise shape_error("grad needs an upstream gradient in the shape of its result", [y, given])
    return ops.broadcast_to(given, y.shape)


def influenced_by(xs: Sequence[Value], nodes: list[Node]) -> set[Value]:
    """`xs`, and the outputs of `nodes` from which a gradient can flow back to them."""
    active = set(xs)
    for node in nodes:
        if node.op.vjp and not active.isdisjoint(node.inputs):
            active.update(y for y in node.outputs if y.dtype.kind == "f")
    return active


def _pull_back(node: Node, cotangents: dict[Value, _Cotangent], needed: list[bool]) -> None:
    """Add one node's share to the gradients of its inputs."""
    op, picked = node.op, None
    assert op.vjp
    if op.many:
        gs = tuple(cotangents[y].total if y in cotangents else None for y in node.outputs)
        shares = op.vjp(gs, node.outputs, *node.inputs, needed=needed, **node.attrs)
    else:
        g, picked = cotangents[node.outputs[0]]
        shares = op.vjp(g, node.outputs[0], *node.inputs, **node.attrs)
    shares = shares if isinstance(shares, tuple | list) else [shares]
    picks = op.picked(*node.inputs, **node.attrs) if op.picked else [None] * len(needed)
    for x, share, pick, wanted in zip(node.inputs, shares, picks, needed, strict=True):
        if wanted and share is not None:
            _accumulate(cotangents, x, _masked(node, share, picked, pick))


def _masked(node: Node, share: Tensor, picked: Tensor | None, pick: Tensor | None) -> _Cotangent:
    """Carry the mask of a `where` back past `node`.

    Where a branch was not picked its gradient is 0, but 0 times an infinite or NaN slope is NaN.
    So the share is set to 0 there. Testing the gradient itself for 0 would be simpler, but gives
    wrong second derivatives.
    """
    op = node.op
    if picked is None:
        return _Cotangent(share, pick)
    if pick is not None:
        return _Cotangent(share, picked & pick)
    if op.kind not in CARRY_MASKS:
        return _Cotangent(share)
    if op.kind in (Kind.VIEW, Kind.WINDOW) and op.vjp:
        uses = op.vjp(ops.cast(picked, share.dtype), node.outputs[0], *node.inputs, **node.attrs)
        return _Cotangent(share, cast(Tensor, uses) > 0)
    return _Cotangent(ops.where(picked, share, 0), picked)


def _accumulate(cotangents: dict[Value, _Cotangent], x: Value, new: _Cotangent) -> None:
    old = cotangents.get(x)
    if old is None:
        cotangents[x] = new
    elif old.picked is None or new.picked is None:
        cotangents[x] = _Cotangent(old.total + new.total)
    else:
        either = old.picked if old.picked is new.picked else old.picked | new.picked
        cotangents[x] = _Cotangent(old.total + new.total, either)
