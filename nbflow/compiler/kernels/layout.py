"""Turning a fused group into a kernel: reads become loads, and stored values get a layout.

A value that only kernels read is laid out like the data that it is computed from. So the
channels-last result of a convolution stays channels-last through activations and pooling, although
the graph calls all of them NCHW.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

from nbflow.compiler.buffers import Buffer
from nbflow.compiler.kernels.fusion import Group
from nbflow.compiler.kernels.kernel import Access, Kernel, in_order, load, store
from nbflow.compiler.kernels.loops import normalise, step
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.index import ZERO, Index, Position, ravel, row_major
from nbflow.ir.scalar import Scalar

Reporter = Callable[[Node], tuple[Buffer, Buffer]]
"""Gives a check its status buffer, and a buffer with the token that identifies it."""


def build_kernel(
    group: Group,
    device: str,
    buffers: dict[Value, Buffer],
    dense: Container[Value],
    reporter: Reporter,
) -> Kernel:
    """The group's kernel. What it stores is added to `buffers`, in row-major order if `dense`."""

    def parts(code: Scalar) -> Iterable[Scalar]:
        computed = code.op == "read" and code.payload.value in group.definitions
        return [group.definitions[code.payload.value]] if computed else code.args

    new: dict[Scalar, Scalar] = {}
    for code in in_order([group.definitions[value] for value in group.stored], parts):
        args = tuple([new[arg] for arg in parts(code)])
        if code.op == "read":
            computed = code.payload.value in group.definitions
            new[code] = args[0] if computed else _load(buffers[code.payload.value], code, args)
        elif code.op == "require":
            status, token = reporter(code.payload)
            new[code] = Scalar(
                code.op, code.dtype, (*args, load(token, ZERO)), Access(status, ZERO)
            )
        else:
            new[code] = Scalar(code.op, code.dtype, args, code.payload)

    guide = _guide(group, [code for code in new.values() if code.op == "load"])
    stores = []
    for value in group.stored:
        position = group.positions[value]
        strides = () if value in dense else _strides(value.sizes, position, guide)
        buffer = Buffer(value.sizes, value.dtype, device, value=value, strides=strides)
        stores.append(store(buffer, buffer.address(position), new[group.definitions[value]]))
        buffers[value] = buffer
    return normalise(Kernel.of(group.outer, group.inner or (), stores))


def _load(buffer: Buffer, read: Scalar, args: tuple[Scalar, ...]) -> Scalar:
    if read.payload.picked:
        offsets = [index * stride for index, stride in zip(args, buffer.strides, strict=False)]
        args = (sum(offsets[1:], offsets[0]),)
    return load(buffer, buffer.address(read.payload.position), *args)


def _guide(group: Group, loads: list[Scalar]) -> Index:
    """The address whose order the results follow: the product's own, or the largest operand's."""
    for node in group.nodes:
        if node.op.kind is Kind.CONTRACTION:
            return ravel(group.positions[node.outputs[0]], node.outputs[0].sizes)
    accesses = [code.payload for code in loads]
    largest = max(accesses, key=lambda access: access.buffer.size, default=None)
    return largest.address if largest else ZERO


def _strides(shape: tuple[int, ...], position: Position, guide: Index) -> tuple[int, ...]:
    moving = [dim for dim, size in enumerate(shape) if size != 1]
    if len(moving) < 2 or not all(position[dim].axes() <= guide.axes() for dim in moving):
        return row_major(shape)
    pace = {dim: min(step(guide, axis) for axis in position[dim].axes()) for dim in moving}
    order = sorted(moving, key=lambda dim: -pace[dim])
    strides = dict(zip(order, row_major([shape[dim] for dim in order]), strict=True))
    return tuple(strides.get(dim, 0) for dim in range(len(shape)))
