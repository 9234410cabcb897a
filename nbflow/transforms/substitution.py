"""`substitute`: a copy of a graph with some of its tensors replaced."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nbflow import ops
from nbflow.ir import dims, origin
from nbflow.ir.errors import DTypeError
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.messages import shape_error
from nbflow.ir.traversal import ordered, rebuild, resized, rewrite
from nbflow.ops.core import modes
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.random import draw_op
from nbflow.support import trees
from nbflow.transforms import bodies
from nbflow.transforms.gradients import warn_of_lookalikes

_RULE = "substitute needs each new tensor to have the old one's"


def substitute(tensors: Any, replacements: Mapping[Any, Any]) -> Any:
    """The graph of `tensors`, with each key of `replacements` replaced by its value.

    `tensors` is a tensor, or a tuple, list or dict of them, and the result has that structure.
    All replacements happen at once, and none inside a new value, so `{w: w - step}` is one update.
    A new value may be an array, or a number to put everywhere. As when a tensor is fed, its shape
    sets the old one's dynamic dims. What depends on no replacement is shared with the old graph.

    >>> w = nf.variable(3.0)
    >>> loss = w * w
    >>> float(nf.run(nf.substitute(loss, {w: w - 0.25 * nf.grad(loss, w)})))
    2.25
    """
    ys, structure = bodies.tensors_in("substitute", tensors)
    if not isinstance(replacements, Mapping):
        raise DTypeError(
            f"substitute needs a dict {{old: new}}, but was given a {type(replacements).__name__}."
        )
    given = {old: _checked(old, new) for old, new in replacements.items()}
    nodes = ordered(ys, given)
    read = {*ys, *(x for node in nodes for x in node.inputs)}
    if unread := [old for old in given if old not in read]:
        warn_of_lookalikes("substitute", "nothing is replaced for it", ys, unread)
    used = {old: new for old, new in given.items() if old in read}
    sizes = _bound_sizes(used)

    def fitted(new: Value, old: Value) -> Value:
        shape = tuple(dims.substitute(dim, sizes) for dim in old.shape)
        return bodies.held_to(new, shape) if new.ndim == old.ndim else ops.broadcast_to(new, shape)

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if node.op.kind is Kind.INPUT:  # it stays what the user feeds, at the new sizes
            return [fitted(node.outputs[0], node.outputs[0])]
        attrs = resized(node, sizes)
        if attrs and node.op is draw_op:  # a new draw, which a vmap or a loop around it will vary
            inputs = (inputs[0], modes.tick() if inputs[1].node.op is modes.tick else inputs[1])
        return rebuild(node, inputs, attrs)

    with origin.inheriting(origin.of_call("substitute")):
        new = {old: fitted(value, old) for old, value in used.items()}
    return trees.unflatten(structure, rewrite(ys, rule, new))


def _checked(old: Any, new: Any) -> Tensor:
    if not isinstance(old, Tensor):
        raise DTypeError(
            f"The keys that substitute replaces are tensors, but {old!r} is a {type(old).__name__}."
            " For a module's weights, use the values of its .variables()."
        )
    value = bodies.adapted(new, old.dtype)
    bodies.require_dtypes(f"{_RULE} type", [old], [value])
    if value.ndim or isinstance(new, Tensor):
        bodies.require_shapes(f"{_RULE} shape", [old], [value])
    return value


def _bound_sizes(replacements: Mapping[Value, Value]) -> dict[str, dims.Dim]:
    """The new value of each symbol that changes. A number goes before another symbol."""
    sizes: dict[str, dims.Dim] = {}
    setters: dict[str, Value] = {}
    for old, new in replacements.items():
        for before, after in zip(old.shape, new.shape, strict=False):
            if isinstance(before, dims.Size) and (name := before.symbol):
                shared = dims.agree(sizes.get(name, after), after)
                if shared is None:
                    raise shape_error(
                        f"substitute needs one size for {before}", [setters[name], new]
                    )
                sizes[name], setters[name] = shared, new
    return {name: size for name, size in sizes.items() if size != dims.as_dim(name)}
