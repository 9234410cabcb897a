"""The one door through which a library's functions come into a plan.

A back end describes a function with a `LibraryFunction`, and puts it in the place of an op in
`Target.implements`. The compiler gives it operands in a form that it can read, as a `LibraryCall`
task. `Target.refine` then asks the library for a plan, and adds the workspace.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from nbflow.compiler.buffers import Buffer, Strided
from nbflow.compiler.kernels.fusion import VIEWS
from nbflow.ir.graph import Kind, Value
from nbflow.ir.index import Axis, Index, row_major
from nbflow.ir.types import Type
from nbflow.ops.core.record import TensorOp
from nbflow.ops.core.tensor import Tensor

_ALIGNED = 8
"""Elements. Tensor cores read 16 bytes at a time."""


class DeclinedError(Exception):
    """A library has no plan for a call that it claimed. The step is compiled again without it."""


class Form(NamedTuple):
    """How a function needs one operand to be stored. Results are always row-major."""

    narrow: bool | None = False
    """In bfloat16, in the graph's type, or (`None`) in either."""
    gaps: bool = False
    """Whether only the last axis has to be contiguous. If not, the operand is row-major."""

    def accepts(self, operand: Strided) -> bool:
        steps = zip(operand.shape, operand.strides, row_major(operand.shape), strict=True)
        moving = [(stride, dense) for size, stride, dense in steps if size > 1]
        if operand.offset % _ALIGNED:
            return False
        if self.gaps and operand.strides[-1] == 1:
            return all(stride > 0 and stride % _ALIGNED == 0 for stride, _ in moving[:-1])
        return all(stride == dense for stride, dense in moving)


@dataclass(frozen=True)
class LibraryFunction:
    """One function at one set of sizes. Subclasses add their settings as fields."""

    name: ClassVar[str]
    library: ClassVar[str]

    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
    work: int
    """Roughly, how many scalar operations it performs."""

    def of(self, *operands: Value, results: Sequence[Type]) -> tuple[Tensor, ...]:
        """Build a node that calls it."""
        return _op(self.name).outputs(*operands, function=self, results=tuple(results))


class LibraryOp(TensorOp):
    """The op of the nodes that `LibraryFunction.of` builds. No pass looks inside them."""


@functools.cache
def _op(name: str) -> LibraryOp:
    def infer(*operands: Value, function: Any, results: Sequence[Type]) -> Sequence[Type]:
        return results

    return LibraryOp(name, Kind.COMPOSITE, infer, many=True)


def as_strided(value: Value, buffers: Mapping[Value, Buffer]) -> Strided | None:
    """Where a value or a view of one lies in memory, if strides can say that."""
    shape = value.sizes
    axes = [Axis(number, size) for number, size in enumerate(shape)]
    position = tuple(map(Index.of, axes))
    while (node := value.node).op.kind in VIEWS and node.op.scalar:
        value = node.inputs[0]
        position = node.op.scalar(position, value.sizes, **node.attrs)
    if value not in buffers:
        return None
    address = buffers[value].address(position)
    if any(address.quotients()):
        return None
    dense = row_major(shape)
    strides = tuple(address.terms.get(a, 0) if a.size > 1 else dense[a.number] for a in axes)
    return Strided(buffers[value], address.offset, shape, strides)
