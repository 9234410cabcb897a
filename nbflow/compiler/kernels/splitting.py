"""Taking one launch apart into several tasks. Each back end's `Target` chooses when."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from nbflow.compiler.buffers import Buffer, Strided
from nbflow.compiler.kernels.kernel import Kernel, load, store
from nbflow.compiler.kernels.loops import normalise, step
from nbflow.compiler.libraries import LibraryFunction
from nbflow.compiler.tasks import Launch, LibraryCall, Task
from nbflow.ir.graph import Kind
from nbflow.ir.index import Axis, Index, count, ravel, row_major
from nbflow.ir.scalar import Scalar


def split_reduction(launch: Launch, parts: int) -> list[Launch]:
    """Reduce about `parts` stretches of the inner loop separately, and then reduce their results.

    That gives more threads work, keeps operands in cache and rounds less, in an order that is
    still fixed. A kernel that runs its inner loop more than once is returned whole.
    """
    kernel = launch.kernel
    if parts < 2 or len(kernel.phases) != 2 or not kernel.reductions:
        return [launch]
    whole: list[Axis] = []
    axis, *rest = kernel.inner
    while rest and count([*whole, axis]) * 2 <= parts:
        whole.append(axis)
        axis, *rest = rest
    length = _stretch(axis.size, parts // count(whole))
    full, left_over = divmod(axis.size, length)
    shape = (full + bool(left_over), *(a.size for a in (*whole, *kernel.outer)))
    partials = {reduction: _scratch(launch, shape, reduction) for reduction in kernel.reductions}
    looped = [code for code in kernel.phases[0].loop if code.op == "store"]
    number = max(a.number for a in kernel.outer + kernel.inner) + 1

    def stretches(first: int, how_many: int, size: int) -> Kernel:
        slow, fast = Axis(number, how_many), Axis(number + 1, size)
        moved = kernel.reindexed({axis: (Index.of(slow) + first) * length + Index.of(fast)})
        at = ravel([Index.of(slow) + first, *map(Index.of, (*whole, *kernel.outer))], shape)
        stores = [store(buffer, at, moved[reduction]) for reduction, buffer in partials.items()]
        stores += [moved[code] for code in looped]
        return Kernel.of(_real([slow, *whole, *kernel.outer]), _real([fast, *rest]), stores)

    part = Axis(number, shape[0] * count(whole))
    at = _flat([part, *kernel.outer])
    totals = {
        reduction: Scalar(
            "reduce", reduction.dtype, (load(buffer, at),), reduction.payload.replace("dot", "add")
        )
        for reduction, buffer in partials.items()
    }
    new = kernel.replacing(totals)
    final = [new[code] for code in kernel.stores if code not in looped]
    kernels = [stretches(0, full, length), *[stretches(full, 1, left_over)] * bool(left_over)]
    kernels.append(Kernel.of(kernel.outer, _real([part]), final))
    return [dataclasses.replace(launch, kernel=normalise(each)) for each in kernels]


def split_rows(launch: Launch, most_work: int) -> list[Launch]:
    """The launch in stretches of its slowest axis, each with about `most_work` or less."""
    kernel = launch.kernel
    if kernel.work <= most_work or not kernel.outer:
        return [launch]
    axis = kernel.outer[0]
    length = max(1, axis.size * most_work // kernel.work)
    stretches = (range(axis.size)[start:][:length] for start in range(0, axis.size, length))
    return [p for each in stretches for p in split_rows(restricted(launch, axis, each), most_work)]


def restricted(launch: Launch, axis: Axis, stretch: range) -> Launch:
    """The launch for one stretch of an outer axis."""
    kernel, part = launch.kernel, Axis(axis.number, len(stretch))
    moved = kernel.reindexed({axis: Index.of(part) + stretch.start})
    outer = _real([part if other == axis else other for other in kernel.outer])
    return dataclasses.replace(
        launch, kernel=Kernel(tuple(outer), kernel.inner, (*moved.values(),))
    )


def as_matrix_product(
    launch: Launch, function: Callable[..., LibraryFunction]
) -> list[Task] | None:
    """A product as a call of `function(batch, m, n, k)`, and then its epilogue.

    The operands are (batch, m, k) and (batch, k, n), each stored by rows or by columns. A factor
    that is neither is copied first, unless that would enlarge it, as a convolution's windows would.
    """
    kernel, product = launch.kernel, launch.kernel.product
    if product is None or product.dtype.kind != "f":
        return None
    if any(factor.op != "load" or factor.args for factor in kernel.factors):
        return None
    first, second = kernel.factors
    batch, rows, columns = product_axes(kernel, first, second)
    if len(batch + rows + columns) != len(kernel.outer):
        return None
    if kernel.outer[-1:] == tuple(rows[-1:]):
        first, second, rows, columns = second, first, columns, rows
    tasks: list[Task] = []
    operands = []
    for factor, groups in (
        (first, [batch, rows, list(kernel.inner)]),
        (second, [batch, list(kernel.inner), columns]),
    ):
        matrix = _matrix(factor, groups)
        if matrix is None:
            if math.prod(map(count, groups)) > factor.payload.buffer.size:
                return None
            copy, plain = packed(launch, factor, _in_memory_order(factor, groups))
            tasks.append(copy)
            matrix = _matrix(plain, groups)
        assert matrix is not None
        operands.append(matrix)
    sizes = count(batch), count(rows), count(columns)
    at = _flat(batch + rows + columns)
    only = kernel.stores[0]
    bare = len(kernel.stores) == 1 and only.args == (product,) and only.payload.address == at
    c = only.payload.buffer if bare else _scratch(launch, sizes, product)
    results = [Strided(c, 0, sizes, row_major(sizes))]
    call = function(*sizes, kernel.width)
    nodes = tuple(node for node in launch.nodes if node.op.kind is Kind.CONTRACTION)
    tasks.append(LibraryCall(launch.device, nodes or launch.nodes, call, operands, results))
    return tasks if bare else [*tasks, _epilogue(launch, load(c, at))]


def split_epilogue(launch: Launch, axes: Sequence[Axis]) -> list[Launch]:
    """A product that is only stored, in the order of `axes`, and then the rest of the kernel."""
    kernel, product, at = launch.kernel, launch.kernel.product, _flat(list(axes))
    assert product is not None
    result = _scratch(launch, tuple(axis.size for axis in axes), product)
    bare = normalise(Kernel.of(axes, kernel.inner, [store(result, at, product)]))
    return [dataclasses.replace(launch, kernel=bare), _epilogue(launch, load(result, at))]


def _epilogue(launch: Launch, stored_product: Scalar) -> Launch:
    kernel = launch.kernel
    assert kernel.product is not None
    new = kernel.replacing({kernel.product: stored_product})
    rest = Kernel.of(kernel.outer, (), [new[code] for code in kernel.stores])
    return dataclasses.replace(launch, kernel=normalise(rest))


def packed(launch: Launch, factor: Scalar, axes: list[Axis]) -> tuple[Launch, Scalar]:
    """A launch that copies what a load reads into the order of `axes`, and the load of the copy."""
    shape = tuple(axis.size for axis in axes)
    source = factor.payload.buffer
    copy = Buffer(shape, source.dtype, launch.device, value=source.value)
    kernel = normalise(Kernel.of(axes, (), [store(copy, _flat(axes), factor)]))
    return dataclasses.replace(launch, kernel=kernel), load(copy, _flat(axes))


def product_axes(kernel: Kernel, a: Scalar, b: Scalar) -> tuple[list[Axis], ...]:
    """The outer axes along which both factors of a product vary, only `a`, and only `b`."""
    in_a, in_b = kernel.varies[a], kernel.varies[b]
    return tuple(
        [axis for axis in kernel.outer if axis in group]
        for group in (in_a & in_b, in_a - in_b, in_b - in_a)
    )


def _matrix(factor: Scalar, groups: list[list[Axis]]) -> Strided | None:
    buffer, address = factor.payload
    batch, down, across = (joint_stride(address, axes) for axes in groups)
    if batch is None or down is None or across is None:
        return None
    _, height, width = shape = tuple(map(count, groups))
    if (across == 1 or width == 1) and (down >= width or height == 1):
        return Strided(buffer, address.offset, shape, (batch, max(down, width), 1))
    if (down == 1 or height == 1) and (across >= height or width == 1):
        return Strided(buffer, address.offset, shape, (batch, 1, max(across, height)))
    return None


def _in_memory_order(factor: Scalar, groups: list[list[Axis]]) -> list[Axis]:
    """The batch, and then rows and columns in the order that keeps neighbours together."""

    def nearest(axes: list[Axis]) -> int:
        return min((step(factor.payload.address, axis) for axis in axes), default=0)

    slow, fast = sorted(groups[1:], key=nearest, reverse=True)
    return [*groups[0], *slow, *fast]


def joint_stride(address: Index, axes: Sequence[Axis]) -> int | None:
    """The stride of `axes` taken as one, if they can be."""
    unit = address.stride(axes[-1]) if axes else 0
    if unit is None or unit < 0:
        return None
    even = all(address.stride(a) == unit * count(axes[i + 1 :]) for i, a in enumerate(axes))
    return unit if even else None


def _stretch(size: int, parts: int) -> int:
    """A length near `size / parts`, and if possible one that divides `size`."""
    ideal = max(1, size // max(parts, 1))
    counts = sorted(range(max(1, parts // 2), 2 * parts + 1), key=lambda n: abs(n - parts))
    return next((size // n for n in counts if size % n == 0 and n > 1), ideal)


def _scratch(launch: Launch, shape: tuple[int, ...], like: Scalar) -> Buffer:
    return Buffer(shape, like.dtype, launch.device, value=launch.nodes[0].outputs[0])


def _flat(axes: list[Axis]) -> Index:
    return ravel([Index.of(axis) for axis in axes], [axis.size for axis in axes])


def _real(axes: list[Axis]) -> list[Axis]:
    return [axis for axis in axes if axis.size != 1]
