"""Turning what users feed into arrays of the right type, and reading sizes off their shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbflow.backends.protocol import Backend, DeviceArray
from nbflow.ir import dims, origin
from nbflow.ir.errors import FedShapeError, FeedError
from nbflow.ir.graph import Node, Value
from nbflow.ir.messages import lines_of, name_of, warn
from nbflow.ir.traversal import ordered
from nbflow.ir.types import Array
from nbflow.ops.core.sources import placeholder_op
from nbflow.runtime.feeds.foreign import FILL_OR_DROP, adopt, on_host, refusal

__all__ = ["adopt", "as_array", "as_feed", "bind_sizes", "deliver", "missing_feeds"]


def as_feed(tensor: Value, data: Any) -> Array:
    """`data` in the type of `tensor`. It may be the caller's own array, so it is only read.

    An array that is on a card stays there, as a CuPy array.
    """
    if type(data) is np.ndarray and data.dtype == tensor.dtype:
        return data
    array = adopt(data, tensor)
    errors: list[str] = []
    with np.errstate(all="ignore", over="call", call=lambda kind, flag: errors.append(kind)):
        converted = array.astype(tensor.dtype, copy=False)
    if errors and tensor.dtype.kind == "f":
        warn(
            f"{name_of(tensor)} holds {tensor.dtype}, but was given a number too large for that, "
            f'which became infinite.\n{lines_of([tensor])}\nScale the data, or use "float64".'
        )
    exact = tensor.dtype.kind == "f" or np.can_cast(array.dtype, tensor.dtype)
    if not exact and (converted != array).any():
        at = np.argwhere(on_host(converted != array))[0]
        where = f" at position {at.tolist()}" if array.ndim else ""
        element = array[tuple(at)].item()
        if element != element:
            raise refusal(tensor, f"a missing value (NaN){where}", FILL_OR_DROP)
        remedy = f"Feed whole numbers that fit in {tensor.dtype}, or give it another type."
        raise refusal(tensor, f"{element}{where}", remedy)
    return converted


def as_array(tensor: Value, data: Any) -> Array:
    """`as_feed`, on the host."""
    return on_host(as_feed(tensor, data))


def deliver(backend: Backend, target: DeviceArray, data: Array) -> None:
    """Copy a feed into a device's array. From a card to a card, it does not pass the host."""
    if isinstance(data, np.ndarray) or isinstance(target, np.ndarray):
        backend.upload(target, on_host(data))
        return
    with data.device:
        source = data if data.flags.c_contiguous else data.copy()
        source.device.synchronize()  # whoever computed it did so on a stream of their own
    backend.copy(target, source)
    backend.synchronize()  # the caller may change or free it next


def bind_sizes(tensors: Sequence[Value], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """The size of each symbol, once every fed shape is seen to fit its tensor."""
    sizes: dict[str, int] = {}
    for tensor, shape in zip(tensors, shapes, strict=True):
        if len(shape) != tensor.ndim:
            raise _misfit(tensor, shape)
        for dim, size in zip(tensor.shape, shape, strict=True):
            name = None if isinstance(dim, int) else dim.symbol
            if name is not None and sizes.setdefault(name, size) != size:
                first = next(x for x in tensors if dim in x.shape)
                if first is tensor:
                    raise _misfit(tensor, shape, f"Give the axes called {dim} one size.")
                raise FedShapeError(
                    f"The size {dim} is {sizes[name]} in the feed for {name_of(first)}, but {size} "
                    f"in the feed for {name_of(tensor)}.\n{lines_of([first, tensor])}\n"
                    "Feed equal sizes, or give the two dims different names."
                )
    for tensor, shape in zip(tensors, shapes, strict=True):
        for dim, size in zip(tensor.shape, shape, strict=True):
            if dim == size if isinstance(dim, int) else dim.symbol:
                continue
            bound = not isinstance(dim, int) and dims.symbols(dim) <= set(sizes)
            _solve(dim, size, sizes)
            if (wanted := dims.substitute(dim, sizes)) != size:
                raise _misfit(tensor, shape, f"In these feeds, {dim} is {wanted}." * bound)
    return sizes


def missing_feeds(placeholders: Sequence[Value]) -> FeedError:
    """The error for placeholders that a step needs and was not given."""
    listed = ", ".join(f"{name_of(x)} {dims.show(x.shape)}" for x in placeholders)
    name = name_of(placeholders[0])
    return FeedError(
        f"This run needs a feed for {listed}.\n{lines_of(placeholders)}\n"
        f"Add it to the feeds, as in {{{'x' if ' ' in name else name}: array}}."
    )


def missing_size(name: str, node: Node) -> FeedError:
    """The error for a symbol that `node` needs, and that no fed tensor has."""
    frame = origin.user_frame()
    known = [x for names in (frame.f_locals, frame.f_globals) for x in list(names.values())]
    givers = [x for x in known if issubclass(type(x), Value) and x.node.op is placeholder_op]
    dim = dims.as_dim(name)
    problem = f"This run needs the size {dim}, which none of its feeds has.\n  {node.origin}\n"
    if giver := next(([x] for x in givers if dim in x.shape), None):
        return FeedError(problem + str(missing_feeds(giver)))
    return FeedError(f"{problem}Feed a placeholder that has this dim, even if nothing reads it.")


def not_a_dict(feeds: Any, results: Sequence[Value]) -> FeedError:
    """The error for data that was given in the place of the feeds of `results`."""
    wanted = [node.outputs[0] for node in ordered(results) if node.op is placeholder_op]
    example = ", ".join(f"{name_of(x)}: array" for x in wanted[:4]) or "x: array"
    return FeedError(f"Feeds are a dict such as {{{example}}}, not a {type(feeds).__name__}.")


def _solve(dim: dims.Dim, size: int, sizes: dict[str, int]) -> None:
    """Bind the one unknown symbol of a dim such as `8*batch`, for a fed tensor that is computed."""
    left = dims.substitute(dim, sizes)
    if len(unknown := dims.symbols(left)) == 1:
        (name,) = unknown
        start, end = (int(dims.substitute(left, {name: n})) for n in (0, 64))
        sizes[name] = max(0, (size - start) * 64 // (end - start or 1))


def _misfit(tensor: Value, shape: tuple[int, ...], cause: str = "") -> FedShapeError:
    remedy = cause or "Reshape the array."
    if len(shape) == tensor.ndim - 1:
        remedy = "For a single example, add an axis: array[None]."
    elif len(shape) > 2 and tensor.shape[1:] == (dims.count(shape[1:]),):
        remedy = "Reshape the array to one row for each example: array.reshape(len(array), -1)."
    return FedShapeError(
        f"{name_of(tensor)} is {dims.show(tensor.shape)}, but was given an array of shape "
        f"{shape}.\n{lines_of([tensor])}\n{remedy}"
    )
