"""Giving each thread of a large kernel several neighbouring elements, to move 16 bytes at once."""

from __future__ import annotations

from nbflow.compiler.kernels.kernel import Access, Kernel, offset_of
from nbflow.compiler.kernels.loops import split_axis
from nbflow.ir.index import Axis, Index
from nbflow.ir.scalar import Scalar

_FROM = 1 << 20
"""Positions. A smaller kernel needs all its threads to fill the card, and compiles sooner."""

_BYTES = 16


def vectorised(kernel: Kernel) -> tuple[Kernel, Axis | None]:
    """The kernel with a short axis split off for one thread to cover, and that axis, if it pays."""
    accesses = [code for code in kernel.loads + kernel.stores if kernel.varies[code]]
    if kernel.rows * kernel.width < _FROM or not accesses:
        return kernel, None

    def contiguous_bytes(axis: Axis) -> int:
        along = (code.payload for code in accesses if code.payload.address.stride(axis) == 1)
        return sum(access.buffer.nbytes for access in along)

    axis = max(kernel.inner[-1:] + kernel.outer[-1:], key=contiguous_bytes)
    narrowest = min(code.payload.buffer.dtype.itemsize for code in accesses)
    size = next((n for n in (8, 4, 2) if n * narrowest <= _BYTES and axis.size % n == 0), 1)
    if size == 1 or not contiguous_bytes(axis):
        return kernel, None
    split, _, vector = with_vector(kernel, axis, size)
    return split, vector


def with_vector(kernel: Kernel, axis: Axis, size: int) -> tuple[Kernel, Axis, Axis]:
    """The kernel with a vector axis of `size` split off `axis`; what is left of it; and that."""
    split, rest, vector = split_axis(kernel, axis, size)
    new = split.rewritten(lambda code: _shared_bound(code, vector))
    outer, inner = ([a for a in axes if a.size > 1] for axes in (split.outer, split.inner))
    return Kernel.of(outer, inner, [new[code] for code in split.stores]), rest, vector


def moves_whole(kernel: Kernel, code: Scalar, vector: Axis) -> bool:
    """Whether an instruction loads or stores an aligned run of elements along `vector`."""
    if not isinstance(code.payload, Access) or code.op == "require":
        return False
    shared = all(vector not in kernel.varies[arg] for arg in code.args[code.op == "store" :])
    offset = offset_of(code)
    aligned = offset is None or _is_multiple(offset, vector.size)
    return shared and aligned and _starts_aligned(code.payload.address, vector)


def _starts_aligned(index: Index, vector: Axis) -> bool:
    start = index - Index.of(vector)
    return index.stride(vector) == 1 and not any(
        n % vector.size for n in (start.offset, *start.terms.values())
    )


def _is_multiple(code: Scalar, size: int) -> bool:
    if code.op == "const":
        return bool(code.payload % size == 0)
    known = (_is_multiple(arg, size) for arg in code.args)
    return any(known) if code.op == "mul" else code.op == "add" and all(known)


def _shared_bound(code: Scalar, vector: Axis) -> Scalar:
    """`8 * i + e < 64` is the same for every e below 8, so a concatenation loads whole packs."""
    side = {"lt": 0, "le": 1}.get(code.op)
    if side is not None and code.args[side].op == "index":
        index, bound = code.args[side], code.args[1 - side]
        if _starts_aligned(index.payload, vector) and _is_multiple(bound, vector.size):
            start = Scalar("index", index.dtype, (), index.payload - Index.of(vector))
            code.args = (bound, start) if side else (start, bound)
    return code
