"""`cond`: one of two computations, chosen when the graph runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from nbflow import ops
from nbflow.ir.graph import Function, Kind, Node, Value
from nbflow.ir.messages import warn
from nbflow.ir.traversal import everywhere, inline, interpret, ordered
from nbflow.ir.types import Array, Type
from nbflow.ops.core.batching import added_size, mapped
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.gather_scatter import gather_op
from nbflow.support import trees
from nbflow.transforms import bodies
from nbflow.transforms.batching import batched_function, lifted
from nbflow.transforms.gradients import backpropagate, or_zeros

_RULE = "cond needs both branches to return the same"
_RISKY = (Kind.CHECK, Kind.HOST, Kind.WHILE)


def cond(
    pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` if the scalar `pred` holds, else `if_false(*operands)`.

    Only that branch runs. Both return tensors, or tuples, lists and dicts of them, that match.

    >>> x = nf.constant(-4.0)
    >>> float(nf.run(nf.cond(x > 0, nf.sqrt, nf.square, x)))
    16.0
    """
    bodies.require_functions("cond", if_true=if_true, if_false=if_false)
    if isinstance(pred, bool):
        warn(
            f"cond was given Python's {pred}, so it always takes the same branch. Between tensors, "
            "== asks whether they are the same node; to compare their values, use nf.equal."
        )
    flag = bodies.predicate("cond", pred)
    given, structure = trees.flatten(operands)
    arguments = [bodies.beside(x, given) for x in given]
    trace = bodies.Trace()
    first, second = (fn(*trees.unflatten(structure, arguments)) for fn in (if_true, if_false))
    leaves, returned = trees.flatten(first)
    others = bodies.leaves_like(f"{_RULE} structure", first, second)
    pairs = [_alike(a, b, arguments) for a, b in zip(leaves, others, strict=True)]
    trues, falses = [a for a, _ in pairs], [b for _, b in pairs]
    bodies.require_dtypes(f"{_RULE} type", trues, falses)
    bodies.require_shapes(f"{_RULE} shape", trues, falses)
    both, captures = trace.close([], [*trues, *falses])
    return trees.unflatten(returned, _apply(flag, captures, both))


def _alike(a: Any, b: Any, peers: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """A plain number from one branch takes the type of what the other returns."""
    first, second = bodies.beside(a, peers), bodies.beside(b, peers)
    if isinstance(a, Tensor) or (first.dtype.kind == "f" and not isinstance(b, Tensor)):
        return first, bodies.adapted(b, first.dtype)
    return bodies.adapted(a, second.dtype), second


def _apply(flag: Value, operands: Sequence[Value], both: Function) -> tuple[Tensor, ...]:
    """Build the node. `both` has the results of the true branch, and then of the false one."""
    if_true, if_false = both.split(len(both.results) // 2)
    return cond_op.outputs(flag, *operands, if_true=if_true, if_false=if_false)


def _infer(flag: Value, *operands: Value, if_true: Function, if_false: Function) -> list[Type]:
    bodies.require_shapes(f"{_RULE} shape", if_true.results, if_false.results)
    return [y.type for y in if_true.results]


def _reference(flag: Array, *operands: Array, if_true: Function, if_false: Function) -> list[Array]:
    return interpret(if_true if flag else if_false, operands)


def _vjp(
    gs: Sequence[Tensor | None],
    outputs: Sequence[Tensor],
    flag: Tensor,
    *operands: Tensor,
    needed: Sequence[bool],
    if_true: Function,
    if_false: Function,
) -> list[Tensor | None]:
    """A cond of the two branches' gradients. Each computes its branch again."""
    parameters = if_true.parameters
    upstreams = [None if g is None else bodies.parameter(g) for g in gs]
    wanted = [x for x, need in zip(parameters, needed[1:], strict=True) if need]
    pulled = [backpropagate(branch.results, upstreams, wanted) for branch in (if_true, if_false)]
    kept = [k for k in range(len(wanted)) if any(shares[k] is not None for shares in pulled)]
    xs = [wanted[k] for k in kept]
    results = [share for shares in pulled for share in or_zeros([shares[k] for k in kept], xs)]
    both = Function((*parameters, *(u for u in upstreams if u is not None)), tuple(results))
    chosen = _apply(flag, [*operands, *(g for g in gs if g is not None)], both)
    found = dict(zip(xs, chosen, strict=True))
    return [None, *map(found.get, parameters)]


def _batch(node: Node, *values: Tensor, if_true: Function, if_false: Function) -> Any:
    flags, size = mapped(node, values), added_size(node, values)
    if flags[0]:
        return lifted(cond_op, flags, _by_row).outputs(*values, **node.attrs)
    both = if_true._replace(results=if_true.results + if_false.results)
    new = batched_function(both, flags[1:], size)
    # A result has the new axis in both branches, or in neither.
    pairs = zip(*(branch.results for branch in new.split(len(node.outputs))), strict=True)
    shapes = [max(a.shape, b.shape, key=len) for a, b in pairs] * 2
    results = tuple(map(ops.broadcast_to, new.results, shapes))
    return _apply(values[0], values[1:], new._replace(results=results))


def _by_row(flags: Tensor, *operands: Tensor, if_true: Function, if_false: Function) -> Any:
    """A cond whose rows may disagree: both branches run, and each row picks its result."""
    trues, falses = _for_rows(flags, if_true, operands), _for_rows(~flags, if_false, operands)
    return [
        ops.where(ops.expand_dims(flags, range(1, a.ndim)), a, b)
        for a, b in zip(trues, falses, strict=True)
    ]


def _for_rows(taken: Tensor, branch: Function, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """The results of `branch` for all rows. They mean something only where it is `taken`.

    A branch that can fail, call Python or loop for ever never sees the other rows. They are
    replaced by a row that takes it, and if there is none, it does not run.
    """
    (size,) = taken.shape
    flags = [x.ndim > own.ndim for x, own in zip(operands, branch.parameters, strict=True)]
    new = batched_function(branch, flags, size)
    shapes = [(size, *y.shape) for y in branch.results]
    results = tuple(map(ops.broadcast_to, new.results, shapes))
    if all(node.op.kind not in _RISKY for node in everywhere(ordered(results))):
        return cast(list[Tensor], inline(new._replace(results=results), operands))
    rows = ops.where(taken, ops.arange(size), ops.argmax(taken))
    safe = [gather_op(x, rows) if flag else x for x, flag in zip(operands, flags, strict=True)]
    both = new._replace(results=(*results, *map(ops.zeros_like, results)))
    return _apply(ops.any(taken), safe, both)


cond_op: TensorOp = TensorOp("cond", Kind.COND, _infer, _reference, _vjp, batch=_batch, many=True)
"""Its inputs are the predicate and the operands. Both branches have the same parameters."""
