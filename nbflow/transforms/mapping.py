"""`vmap`: a function that is written for one row, applied to all rows at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbflow import ops
from nbflow.ir import dims, origin
from nbflow.ir.errors import DTypeError, GraphError
from nbflow.ir.graph import Value
from nbflow.ir.messages import shape_error
from nbflow.ops.core.axes import one_axis
from nbflow.ops.core.sources import as_tensor, iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.support import trees
from nbflow.transforms import bodies
from nbflow.transforms.batching import batched


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies `fn` to each row of its arguments, and stacks the results.

    `in_axes` is the axis to map over, or a tuple with one entry for each argument. `None` passes
    an argument whole. For an argument that is a tuple, list or dict, the entry may be one too.
    Keyword arguments are mapped over axis 0. `out_axes` says likewise where the rows go.

    `fn` may use outside tensors, `grad`, loops and branches. Its random draws differ by row.

    >>> w = nf.variable([1.0, 2.0])
    >>> per_example = nf.vmap(lambda x: nf.grad(nf.sum(w * x) ** 2, w))
    >>> nf.run(per_example(np.eye(2))).tolist()
    [[2.0, 0.0], [0.0, 4.0]]
    """
    bodies.require_functions("vmap", fn=fn)

    @functools.wraps(fn, updated=())
    def over_rows(*arguments: Any, **options: Any) -> Any:
        each = in_axes if isinstance(in_axes, list | tuple) else [in_axes] * len(arguments)
        if len(each) == len(arguments):
            arguments = tuple(map(_as_array, arguments, each))
        given, structure = trees.flatten((arguments, options))
        axes = _axes("in_axes", in_axes, arguments) + _axes("in_axes", 0, options)
        wholes = _rows_first(given, axes)
        size = next(iter(wholes.values())).shape[0]
        numbers = iota_op(size=size)
        trace, number = bodies.Trace(), bodies.parameter(numbers, "row number", row=True)
        rows = {k: bodies.parameter(x, _row_label(given[k]), row=True) for k, x in wholes.items()}
        own, keywords = trees.unflatten(structure, [rows.get(k, x) for k, x in enumerate(given)])
        returned = fn(*own, **keywords)
        leaves, packing = trees.flatten(returned)
        ys = trace.redrawn(list(map(as_tensor, leaves)), number)
        bound: dict[Value, Value] = {rows[k]: x for k, x in wholes.items()}
        stacks = batched(ys, bound | {number: numbers}, trace.outside)
        places = _axes("out_axes", out_axes, returned)
        return trees.unflatten(packing, map(functools.partial(_placed, size), ys, stacks, places))

    return over_rows


def _as_array(argument: Any, axis: Any) -> Any:
    """A list of numbers that is mapped over is one array, as it is for any op."""
    return np.array(argument) if isinstance(axis, int) and bodies.is_numbers(argument) else argument


def _row_label(x: Any) -> str | None:
    return f"row of {x.label}" if isinstance(x, Tensor) and x.label else None


def _axes(name: str, axes: Any, tree: Any) -> list[int | None]:
    """One axis for each leaf of `tree`. An entry of `axes` holds for all the leaves under it."""
    if axes is None or (hasattr(axes, "__index__") and not isinstance(axes, bool)):
        return [axes] * len(trees.flatten(tree)[0])
    if isinstance(axes, Mapping) and isinstance(tree, Mapping) and axes.keys() == tree.keys():
        return [axis for key in tree for axis in _axes(name, axes[key], tree[key])]
    if isinstance(axes, list | tuple) and isinstance(tree, list | tuple) and len(axes) == len(tree):
        return [axis for pair in zip(axes, tree, strict=True) for axis in _axes(name, *pair)]
    raise GraphError(
        f"vmap needs {name} that are an axis, None, or in the structure of "
        f"{bodies.outline(tree)}, but {axes!r} was given.\n  {origin.current()}"
    )


def _rows_first(given: Sequence[Any], axes: Sequence[int | None]) -> dict[int, Tensor]:
    """The mapped arguments by their place, with the rows on the first axis and of one size."""
    wholes, tensors = {}, []
    for place, (leaf, axis) in enumerate(zip(given, axes, strict=True)):
        if axis is None:
            continue
        if isinstance(leaf, int | float) or callable(leaf):
            raise DTypeError(
                f"vmap maps over tensors and arrays, but was given a {type(leaf).__name__}.\n"
                f"  {origin.current()}\nWrite None for it in in_axes."
            )
        tensors.append(x := bodies.beside(leaf, given))
        wholes[place] = ops.moveaxis(x, one_axis("vmap", x, axis), 0)
    if not wholes:
        raise GraphError(
            f"vmap needs an argument to map over.\n  {origin.current()}\n"
            "To repeat a function n times, map it over nf.arange(n)."
        )
    sizes = [x.shape[0] for x in wholes.values()]
    size = next((n for n in sizes if isinstance(n, int)), sizes[0])
    if any(dims.agree(n, size) is None for n in sizes):
        remedy = "Choose the axes with in_axes, and write None there for an argument to pass whole."
        raise shape_error("vmap needs one size for all the axes that it maps over", tensors, remedy)
    return {place: bodies.held_to(x, (size, *x.shape[1:])) for place, x in wholes.items()}


def _placed(size: dims.Dim, row: Value, stack: Value, axis: int | None) -> Value:
    if axis is not None:
        whole = ops.broadcast_to(stack, (size, *row.shape))
        return ops.moveaxis(whole, 0, one_axis("vmap", whole, axis))
    if stack.ndim > row.ndim:
        raise GraphError(
            f"out_axes=None is for a result that all rows share, but this one depends on the row."
            f"\n  {row.node.origin}\nGive it an axis in out_axes."
        )
    return stack
