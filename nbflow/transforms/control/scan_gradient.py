"""The gradient of a scan: another scan, which runs the other way.

The forward loop saves its carries and its matrix products, and the backward loop recomputes the
rest. What it saves are ordinary outputs, so the gradient can be differentiated in turn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from nbflow import ops
from nbflow.ir.dims import Dim
from nbflow.ir.graph import Function, Kind, Value
from nbflow.ir.traversal import ordered
from nbflow.ops.algebra.products import contract
from nbflow.ops.core.tensor import Tensor
from nbflow.transforms import bodies
from nbflow.transforms.gradients import backpropagate, influenced_by, or_zeros

_MOST_TERMS = 32


class Scan(NamedTuple):
    """The body and inputs of a scan node, with the inputs sorted by their roles."""

    body: Function
    carries: Sequence[Value]
    sequences: Sequence[Value]
    captures: Sequence[Value]
    length: Dim
    reverse: bool

    @classmethod
    def of(cls, inputs: Sequence[Value], *, carries: int, sequences: int, **attrs: Any) -> Scan:
        """From the inputs and the attributes of a node."""
        last = carries + sequences
        parts = inputs[:carries], inputs[carries:last], inputs[last:]
        return cls(attrs["body"], *parts, attrs["length"], attrs["reverse"])

    @property
    def state(self) -> tuple[Value, ...]:
        """The body's parameters for the carries."""
        return self.body.parameters[: len(self.carries)]

    @property
    def rows(self) -> tuple[Value, ...]:
        """The body's parameters for the sequences."""
        return self.body.parameters[len(self.carries) :][: len(self.sequences)]

    @property
    def fixed(self) -> tuple[Value, ...]:
        """The body's parameters for the captures."""
        return self.body.parameters[len(self.carries) + len(self.sequences) :]


def worth_saving(loop: Scan) -> list[Value]:
    """The values in the body that the backward loop reads from stacks."""
    costly = [n for n in ordered(loop.body.results) if n.op.kind in (Kind.CONTRACTION, Kind.HOST)]
    return [*loop.state, *(y for node in costly for y in node.outputs)]


def scan_gradient(
    loop: Scan,
    outputs: Sequence[Value],
    gs: Sequence[Tensor | None],
    needed: Sequence[bool],
    apply: Callable[[Scan], list[Any]],
) -> list[Tensor | None]:
    """The gradient of each input of `loop`, given `gs` for its `outputs`."""
    body, split = loop.body, len(loop.carries)
    upstreams, shares = _through_body(loop, gs, needed)
    flowing = [k for k in range(split) if upstreams[k] is not None]
    saved = dict(zip(body.results[split:], outputs[split:], strict=True))
    sequences = dict(zip(loop.rows, loop.sequences, strict=True))
    sequences |= {value: saved[value] for value in worth_saving(loop)}
    sequences |= {u: g for u, g in zip(upstreams[split:], gs[split:], strict=True) if u is not None}

    # Each backward carry is (parameter, start, next), under the parameter whose gradient it is.
    carries: dict[Value, tuple[Any, ...]] = {}
    for k in flowing:
        x = loop.state[k]
        carries[x] = upstreams[k], *or_zeros([gs[k], shares.get(x)], [x, x])
    varying = bodies.dependents(
        [*sequences, *(upstreams[k] for k in flowing)], ordered(shares.values())
    )
    products: list[tuple[Value, Tensor]] = []
    for x in filter(shares.__contains__, loop.fixed):
        late, others = _products_and_others(shares[x], varying)
        products += [(x, product) for product in late]
        if others:
            total = bodies.parameter(x)
            carries[x] = total, ops.zeros_like(x), functools.reduce(ops.add, others, total)

    ys = [shares[row] for row in loop.rows if row in shares]
    ys += [factor for _, product in products for factor in product.node.inputs]  # type: ignore[misc]
    state, start, following = ([carry[part] for carry in carries.values()] for part in range(3))
    backward = bodies.abstracted(state, [*sequences, *loop.fixed], [*following, *ys])
    inputs = start, list(sequences.values()), loop.captures
    results = apply(Scan(backward, *inputs, loop.length, not loop.reverse))

    found = dict(zip(carries, results, strict=False))
    stacks = dict(zip(ys, results[len(carries) :], strict=True))
    found |= {row: stacks[shares[row]] for row in loop.rows if row in shares}
    for x, product in products:
        summed = _over_all_rows(product, *(stacks[factor] for factor in product.node.inputs))  # type: ignore[index]
        found[x] = found[x] + summed if x in found else summed
    return [found.get(x) for x in body.parameters]


def _through_body(
    loop: Scan, gs: Sequence[Tensor | None], needed: Sequence[bool]
) -> tuple[list[Any], dict[Value, Tensor]]:
    """A stand-in for the gradient of each result that has one, and the parameters' gradients.

    A carry takes part only if a gradient both reaches it and can go on from it to an input that
    wants one. Zeros in its place would cost time, and turn an infinite slope into NaN.
    """
    body, split = loop.body, len(loop.carries)
    nodes = ordered(body.results)
    wanted = [x for x, need in zip(body.parameters, needed, strict=True) if need]
    while True:
        active = influenced_by(wanted, nodes)
        pairs = zip(loop.state, body.results, strict=False)
        if not (more := [x for x, y in pairs if y in active and x not in wanted]):
            break
        wanted += more
    reached = [g is not None for g in gs]
    while True:
        upstreams = [
            bodies.parameter(y)
            if reached[k] and (loop.state[k] if k < split else y) in active
            else None
            for k, y in enumerate(body.results)
        ]
        pulled = zip(wanted, backpropagate(body.results, upstreams, wanted), strict=True)
        shares = {x: share for x, share in pulled if share is not None}
        if all(reached[k] for k, x in enumerate(loop.state) if x in shares):
            return upstreams, shares
        reached[:split] = [reached[k] or x in shares for k, x in enumerate(loop.state)]


def _products_and_others(
    share: Tensor, varying: Container[Value]
) -> tuple[list[Tensor], list[Tensor]]:
    """The terms of a sum: the products that can wait until after the loop, and the others.

    A weight's gradient is one small product in each iteration. One large product of the stacked
    factors is much faster, and spares adding up a matrix of the weight's size every time.
    """
    products: list[Tensor] = []
    others: list[Tensor] = []
    terms: list[Any] = [share]
    for term in terms:
        node = term.node
        if node.op is ops.add and len(terms) < _MOST_TERMS:
            terms += node.inputs
        elif node.op.kind is Kind.CONTRACTION and all(x in varying for x in node.inputs):
            products.append(term)
        else:
            others.append(term)
    return products, others


def _over_all_rows(product: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The sum of `product` over all iterations, from the stacks of its factors."""
    of_a, of_b, of_result = subscripts = product.node.attrs["subscripts"]
    time = subscripts.spare()
    return contract(f"{time}{of_a},{time}{of_b}->{of_result}", a, b)
