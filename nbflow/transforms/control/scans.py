"""`scan`: a loop over the rows of some tensors, as one node.

The node's inputs are carries, sequences and captures, and its body has a parameter for each. Its
outputs are the last carries and then one stack for each further result of the body.

The compiler may add the attribute `stop`, a position in the last capture, which is then a vector.
The number there says how many of the first rows are visited. The stacks hold anything after those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbflow import ops
from nbflow.ir import dims, origin
from nbflow.ir.errors import GraphError, ShapeError
from nbflow.ir.graph import Function, Kind, Node, Value
from nbflow.ir.messages import shape_error
from nbflow.ir.traversal import inline, interpret, ordered
from nbflow.ir.types import Array, Type
from nbflow.ops.core.batching import added_size, mapped
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.sources import as_tensor, iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.support import trees
from nbflow.transforms import bodies
from nbflow.transforms.batching import batched_loop_body
from nbflow.transforms.control.carries import Carry
from nbflow.transforms.control.scan_gradient import Scan, scan_gradient, worth_saving
from nbflow.transforms.gradients import CARRY_MASKS


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Apply `fn(carry, x) -> (carry, y)` to each row `x` of `xs`. Returns `(carry, ys)`.

    `init`, `xs` and `y` are tensors, or tuples, lists and dicts of them, or `None`. Without `xs`,
    give `length`. With `reverse`, the loop starts at the last row; `ys` stay in the rows' order.

    >>> last, totals = nf.scan(lambda total, x: (total + x, total + x), 0.0, np.arange(4.0))
    >>> nf.run(totals).tolist()
    [0.0, 1.0, 3.0, 6.0]
    """
    bodies.require_functions("scan", fn=fn)
    given, structure = trees.flatten(xs)
    peers = [*trees.flatten(init)[0], *given]
    sequences = [bodies.beside(x, peers) for x in given]
    count = _length(sequences, length)
    carry = Carry("scan", init, sequences)
    sequences.append(iota_op(size=count))

    def build() -> tuple[Any, Any]:
        trace, state = bodies.Trace(), carry.parameters()
        rows = [bodies.parameter(x, x.label and f"row of {x.label}", row=True) for x in sequences]
        returned = fn(carry.tree(state), trees.unflatten(structure, rows[:-1]))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise GraphError(
                f"scan needs its body to return a pair (carry, y), but it returned {returned!r}.\n"
                f"  {origin.current()}\nIf there is nothing to collect, return (carry, None)."
            )
        ys, stacked = trees.flatten(returned[1])
        results = [*carry.following(returned[0]), *map(as_tensor, ys)]
        body, captures = trace.close([*state, *rows], trace.redrawn(results, rows[-1]))
        outputs = apply(Scan(body, carry.start, sequences, captures, count, bool(reverse)))
        return carry.tree(outputs[: len(state)]), trees.unflatten(stacked, outputs[len(state) :])

    return carry.settled(build)


def apply(loop: Scan) -> list[Any]:
    """The last carries and the stacks of `loop`, from a node that also saves for its gradient."""
    loop = _hoisted(loop)
    body, split = loop.body, len(loop.carries)
    wholes = dict(zip(loop.rows, loop.sequences, strict=True))
    ys = [y for y in dict.fromkeys([*body.results[split:], *worth_saving(loop)]) if y not in wholes]
    results = (*body.results[:split], *ys)
    read = set(bodies.values_read(results))
    used = {row: whole for row, whole in wholes.items() if row in read}
    outputs = scan_op.outputs(
        *loop.carries,
        *used.values(),
        *loop.captures,
        body=Function((*loop.state, *used, *loop.fixed), results),
        carries=split,
        sequences=len(used),
        length=loop.length,
        reverse=loop.reverse,
    )
    stacks = wholes | dict(zip(ys, outputs[split:], strict=True))
    return [*outputs[:split], *(stacks[y] for y in body.results[split:])]


def _hoisted(loop: Scan) -> Scan:
    """The loop with the work that is the same in every iteration done once, before it.

    Element-wise work stays unless something heavier needs it: it fuses with what reads it, and
    the mask of a `where` cannot follow it out of the loop.
    """
    own, results = (*loop.state, *loop.rows), loop.body.results
    nodes = ordered(results)
    varying = bodies.dependents(own, nodes)
    heavy = [node for node in nodes if node.op.kind not in CARRY_MASKS]
    stored = {value for node in heavy for value in (*node.inputs, *node.outputs)}
    movable = (bodies.dependents(loop.fixed, nodes) - varying) & stored
    moved = [value for value in bodies.values_read(results, movable) if value in movable]
    captures = inline(Function(loop.fixed, tuple(moved)), loop.captures)
    return loop._replace(body=bodies.abstracted(own, moved, results), captures=captures)


def _length(sequences: Sequence[Tensor], length: Any) -> dims.Dim:
    if length is None and not sequences:
        raise GraphError("scan needs xs to loop over, or else length=, the number of iterations.")
    for x in sequences:
        if not x.ndim:
            remedy = "xs is an array or tensor with one row for each iteration, or a tuple of them."
            raise shape_error("scan needs a first axis to loop over", [x], remedy)
    count = sequences[0].shape[0] if length is None else dims.as_dim(length)
    if isinstance(count, int) and count < 0:
        raise ShapeError(f"scan cannot run {count} times. Give a length from 0 up.")
    _require_length(sequences, count)
    return count


def _require_length(sequences: Sequence[Value], length: dims.Dim) -> None:
    for x in sequences:
        if dims.agree(x.shape[0], length) is None:
            named = list(dict.fromkeys([sequences[0], x]))
            remedy = "scan loops over the first axis. Transpose a sequence to put time there."
            raise shape_error(f"scan needs {length} rows in every sequence", named, remedy)


def _infer(
    *inputs: Value, body: Function, carries: int, sequences: int, length: dims.Dim, **order: Any
) -> list[Type]:
    _require_length(inputs[carries : carries + sequences], length)
    rule = "scan needs a carry that keeps its shape"
    bodies.require_shapes(rule, inputs[:carries], body.results[:carries])
    stacks = [Type((length, *y.shape), y.dtype) for y in body.results[carries:]]
    return [*(x.type for x in inputs[:carries]), *stacks]


def _reference(
    *inputs: Array,
    body: Function,
    carries: int,
    sequences: int,
    length: int,
    reverse: bool,
    stop: int | None = None,
) -> list[Array]:
    state, last = list(inputs[:carries]), carries + sequences
    stacks = [np.empty((length, *y.sizes), y.dtype) for y in body.results[carries:]]
    visited = range(length if stop is None else inputs[-1][stop])
    for at in reversed(visited) if reverse else visited:
        results = interpret(
            body, [*state, *(x[at, ...] for x in inputs[carries:last]), *inputs[last:]]
        )
        state = results[:carries]
        for stack, y in zip(stacks, results[carries:], strict=True):
            stack[at] = y
    return [*state, *stacks]


def _vjp(gs: Any, outputs: Any, *inputs: Tensor, needed: Sequence[bool], **attrs: Any) -> Any:
    return scan_gradient(Scan.of(inputs, **attrs), outputs, gs, needed, apply)


def _batch(node: Node, *values: Tensor, **attrs: Any) -> list[Value]:
    """One loop over a batched body. In sequences and stacks, time has to come first."""
    loop, split = Scan.of(values, **attrs), attrs["carries"]
    flags, size = mapped(node, values), added_size(node, values)
    body = batched_loop_body(loop.body, flags, size, split)
    pairs = zip(loop.carries, body.parameters, strict=False)
    carries = [ops.broadcast_to(x, like.shape) for x, like in pairs]
    sequences = [
        ops.swapaxes(x, 0, 1) if flag else x
        for x, flag in zip(loop.sequences, flags[split:], strict=False)
    ]
    outputs = apply(loop._replace(body=body, carries=carries, sequences=sequences))
    stacks = zip(outputs[split:], node.outputs[split:], strict=True)
    return outputs[:split] + [
        ops.swapaxes(y, 0, 1) if y.ndim > old.ndim else y for y, old in stacks
    ]


scan_op = TensorOp("scan", Kind.SCAN, _infer, _reference, _vjp, batch=_batch, many=True)
