"""If, Scan and Loop. A body arrives as a Python function from tensors to a list of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nbflow import ops
from nbflow.formats.onnx.importing.static import known, single
from nbflow.formats.onnx.protocol import UnsupportedError
from nbflow.ir import dims
from nbflow.ir.graph import Rule
from nbflow.ir.types import BOOL, INT64
from nbflow.ops.core.sources import iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.transforms import cond, scan, while_loop

Body = Callable[..., list[Tensor]]

MOST_BOUNDED_STEPS = 1000
"""A loop that may stop early is differentiable up to this many steps, all of which it pays for."""


def _require_same_shapes(a: Sequence[Tensor], b: Sequence[Tensor], what: str) -> None:
    for x, y in zip(a, b, strict=True):
        if dims.agree_shapes(x.shape, y.shape) is None:
            raise UnsupportedError(
                f"it is unsupported for {what} in shape, as {dims.show(x.shape)} and "
                f"{dims.show(y.shape)} do"
            )


def _if(condition: Tensor, *, then_branch: Body, else_branch: Body) -> Any:
    """If. Exporters branch on ranks and sizes. Then only one branch is built, or even valid."""
    decided = known(condition)
    if decided is not None:
        return then_branch() if decided.item() else else_branch()
    if _only_op(then_branch) == "Squeeze" and _only_op(else_branch) == "Identity":
        # PyTorch's x.squeeze(axis) of a dynamic size. A rank cannot vary, so the size has to be 1.
        return then_branch()
    first: list[Tensor] = []

    def traced(branch: Body) -> list[Tensor]:
        results = branch()
        _require_same_shapes(first or results, results, "its branches to differ")
        first[:] = results
        return results

    return cond(
        ops.reshape(condition, ()), lambda: traced(then_branch), lambda: traced(else_branch)
    )


def _only_op(branch: Any) -> str | None:
    """The one op of a body, constants aside. A body is a `partial` that starts with its graph."""
    found = [node.op_type for node in branch.args[0].node if node.op_type != "Constant"]
    return found[0] if len(found) == 1 else None


def _split_results(results: list[Tensor], old: Sequence[Tensor]) -> tuple[Any, Any]:
    new = results[: len(old)]
    _require_same_shapes(old, new, "one step's state and the next one's to differ")
    return new, results[len(old) :]


def _scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    first = len(inputs) - num_scan_inputs
    xs = [
        _directed(ops.moveaxis(x, _entry(scan_input_axes, n), 0), _entry(scan_input_directions, n))
        for n, x in enumerate(inputs[first:])
    ]
    last, ys = scan(lambda old, row: _split_results(body(*old, *row), old), [*inputs[:first]], xs)
    return last + [
        ops.moveaxis(
            _directed(y, _entry(scan_output_directions, n)), 0, _entry(scan_output_axes, n)
        )
        for n, y in enumerate(ys)
    ]


def _entry(values: Sequence[int], number: int) -> int:
    return values[number] if values else 0


def _directed(x: Tensor, backwards: int) -> Tensor:
    return ops.flip(x, 0) if backwards else x


def _loop(
    limit: Tensor | None = None, go: Tensor | None = None, *first: Tensor, body: Body, outputs: int
) -> list[Tensor]:
    """A counted loop is a `scan`. One that may stop early is a `while_loop`."""
    always = ops.full(() if go is None else go.shape, True, BOOL)
    limit_known = limit is not None and known(limit) is not None
    steps = single(limit, "number of steps") if limit is not None and limit_known else None
    if steps is not None and (go is None or (_is_true(go) and _never_stops(body, always, first))):
        counter = iota_op(size=max(steps, 0) if isinstance(steps, int) else steps)
        last, ys = scan(
            lambda old, i: _split_results(body(i, always, *old)[1:], old), [*first], counter
        )
        return [*last, *ys]
    if outputs > len(first):
        raise UnsupportedError(
            "it is unsupported to collect an output from each step when the number of steps "
            "depends on data, because nbflow has to know every shape before a step runs"
        )

    def test(state: list[Tensor]) -> Tensor:
        going = ops.reshape(always if go is None else state[1], ())
        return going if limit is None else going & (state[0] < ops.reshape(limit, ()))

    def advance(state: list[Tensor]) -> list[Tensor]:
        going, *results = body(*state)
        new, _ = _split_results(results, state[2:])
        return [state[0] + 1, ops.reshape(going, always.shape), *new]

    bounded = isinstance(steps, int) and 0 <= steps <= MOST_BOUNDED_STEPS
    state = [ops.constant(0, INT64), always if go is None else go, *first]
    return while_loop(test, advance, state, steps if bounded else None, warn=False)[2:]


def _never_stops(body: Body, always: Tensor, first: Sequence[Tensor]) -> bool:
    anything = [ops.placeholder(x.shape, x.dtype) for x in first]
    return _is_true(body(ops.placeholder((), INT64), always, *anything)[0])


def _is_true(condition: Tensor) -> bool:
    value = known(condition)
    return value is not None and bool(value.item())


TABLE: dict[str, Rule] = {"If": _if, "Loop": _loop, "Scan": _scan}
