"""Joining, splitting, padding and repeating tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nbflow.ir import dims
from nbflow.ir.errors import GraphError
from nbflow.ir.messages import shape_error
from nbflow.ops.core.axes import one_axis
from nbflow.ops.core.promotion import promote
from nbflow.ops.core.sources import as_tensor, iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.elementwise.arithmetic import minimum
from nbflow.ops.elementwise.clipping import clip
from nbflow.ops.shapes.indexing import take
from nbflow.ops.shapes.slicing import concatenate_op, pad_op, slice_along
from nbflow.ops.shapes.views import broadcast_to, expand_dims, reshape

_MOST_PARTS = 16
"""A kernel asks each part whether an element is its own, so many parts are joined in stages."""

_SOURCES = {
    "edge": lambda at, n: clip(at, 0, n - 1),
    "wrap": lambda at, n: at % n,
    "reflect": lambda at, n: minimum(at % (2 * n - 2), -at % (2 * n - 2)),
    "symmetric": lambda at, n: minimum(at % (2 * n), (-1 - at) % (2 * n)),
}
"""For each mode of `pad`, the entry of an axis of size n that shows at a position."""


def concatenate(tensors: Iterable[Any], axis: int = 0) -> Tensor:
    """The tensors one after another along `axis`.

    >>> nf.run(nf.concatenate([[1, 2], [3]])).tolist()
    [1, 2, 3]
    """
    xs = _parts("concatenate", tensors)
    axis = one_axis("concatenate", xs[0], axis)
    while len(xs) > 1:
        groups = [xs[at : at + _MOST_PARTS] for at in range(0, len(xs), _MOST_PARTS)]
        xs = [concatenate_op(*group, axis=axis) for group in groups]
    return xs[0]


def stack(tensors: Iterable[Any], axis: int = 0) -> Tensor:
    """Tensors of one shape, along a new `axis`.

    >>> nf.run(nf.stack([[1, 2], [3, 4]], axis=1)).tolist()
    [[1, 3], [2, 4]]
    """
    xs = _parts("stack", tensors)
    for x in xs:
        if dims.agree_shapes(xs[0].shape, x.shape) is None:
            remedy = "Use nf.concatenate to join them along an axis that they have."
            raise shape_error("stack needs tensors of one shape", [xs[0], x], remedy)
    return concatenate([expand_dims(x, axis) for x in xs], axis)


def _parts(op: str, tensors: Iterable[Any]) -> list[Tensor]:
    parts = list(tensors)
    if not parts:
        raise GraphError(f"{op} needs at least one tensor.")
    return promote(op, parts)


def split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`x` in a number of equal parts, or cut at the given indices.

    >>> nf.run(nf.split(nf.arange(6), 3)[1]).tolist()
    [2, 3]
    """
    x = as_tensor(x)
    axis = one_axis("split", x, axis)
    if isinstance(indices_or_sections, Iterable):
        cuts = itertools.pairwise([None, *indices_or_sections, None])
        return [x[(slice(None),) * axis + (slice(*cut),)] for cut in cuts]
    sections, size = indices_or_sections, x.shape[axis]
    if sections < 1 or (isinstance(size, int) and size % sections):
        remedy = "For unequal parts, give a list of the indices to cut at."
        raise shape_error(f"split needs axis {axis} to have {sections} equal parts", [x], remedy)
    each = size // sections
    # For a dynamic dim, this reshape is what checks that the parts are equal.
    x = reshape(x, (*x.shape[:axis], each * sections, *x.shape[axis + 1 :]))
    return [slice_along(x, axis, part * each, each) for part in range(sections)]


def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Tensor:
    """`x` with a border. `pad_width` is a number, a (before, after), or a pair for each axis.

    The modes are NumPy's "constant", "edge", "reflect", "symmetric" and "wrap".

    >>> nf.run(nf.pad([1, 2, 3], (2, 1), "reflect")).tolist()
    [3, 2, 1, 2, 3, 2]
    """
    x = as_tensor(x)
    widths = _widths(x, pad_width)
    shape = tuple(n + before + after for n, (before, after) in zip(x.shape, widths, strict=True))
    if mode == "constant":
        starts, fill = tuple(w[0] for w in widths), x.dtype.type(constant_values).item()
        return pad_op(x, starts=starts, steps=(1,) * x.ndim, shape=shape, fill=fill)
    if mode not in _SOURCES:
        raise GraphError(f"pad has no mode {mode!r}. Use constant, {', '.join(_SOURCES)}.")
    for axis, (size, (before, _)) in enumerate(zip(shape, widths, strict=True)):
        if size != x.shape[axis]:
            x = take(x, _SOURCES[mode](iota_op(size=size) - before, x.shape[axis]), axis)
    return x


def _widths(x: Tensor, pad_width: Any) -> list[dims.Shape]:
    try:
        pairs = np.broadcast_to(np.array(pad_width, object), (x.ndim, 2))
    except ValueError:
        remedy = "Give one number, one pair, or a pair (before, after) for each axis."
        raise shape_error(f"pad was given the widths {pad_width}", [x], remedy) from None
    widths = [dims.as_shape(pair) for pair in pairs]
    if any(isinstance(n, int) and n < 0 for pair in widths for n in pair):
        raise GraphError(f"pad cannot take the negative widths in {pad_width}. Slice instead.")
    return widths


def repeat(x: Any, repeats: int, axis: int | None = None) -> Tensor:
    """Each entry of `axis`, `repeats` times in a row; of the flattened `x` by default.

    >>> nf.run(nf.repeat([1, 2], 2)).tolist()
    [1, 1, 2, 2]
    """
    x = as_tensor(x)
    x, axis = (reshape(x, -1), 0) if axis is None else (x, one_axis("repeat", x, axis))
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = broadcast_to(expand_dims(x, axis + 1), (*before, size, repeats, *after))
    return reshape(copies, (*before, size * dims.as_dim(repeats), *after))


def tile(x: Any, reps: int | Sequence[int]) -> Tensor:
    """The whole of `x`, repeated along each axis.

    >>> nf.run(nf.tile([1, 2], 2)).tolist()
    [1, 2, 1, 2]
    """
    x, counts = as_tensor(x), dims.as_shape(reps)
    pairs = [*itertools.zip_longest(counts[::-1], x.shape[::-1], fillvalue=1)][::-1]
    spaced = reshape(x, [dim for _, size in pairs for dim in (1, size)])
    copies = broadcast_to(spaced, [dim for pair in pairs for dim in pair])
    return reshape(copies, [count * size for count, size in pairs])


def roll(x: Any, shift: int, axis: int | None = None) -> Tensor:
    """`x` moved by `shift` along `axis`; what leaves at one end comes back at the other.

    >>> nf.run(nf.roll([1, 2, 3], 1)).tolist()
    [3, 1, 2]
    """
    x = as_tensor(x)
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), x.shape)
    size = x.shape[one_axis("roll", x, axis)]
    return take(x, (iota_op(size=size) - shift) % size, axis)
