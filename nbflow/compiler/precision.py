"""Mixed precision: choosing the buffers that hold bfloat16 instead of float32.

No arithmetic changes. A kernel widens what it loads, and rounds what it stores. It starts at the
library calls that take and give bfloat16, and spreads to the large values that are computed from
their results: activations and their gradients. A plan without such a call is left as it is.

These stay float32, and a library that needs one of them gets a rounded copy:

- whatever outlives the step or is touched by a loop, a copy or another device;
- what is computed element by element from a variable, since a small update would be rounded away;
- maxima and minima, which their gradients compare with the elements that they came from.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterator, Sequence

from nbflow.compiler.buffers import BFLOAT16, Buffer, Strided
from nbflow.compiler.kernels.kernel import Kernel, in_order, load, store
from nbflow.compiler.libraries import Form
from nbflow.compiler.tasks import Launch, LibraryCall, Task
from nbflow.ir.index import Axis, Index
from nbflow.ir.scalar import Scalar
from nbflow.ir.types import FLOAT32

_LARGE = 1 << 16
"""Elements from which half the traffic is worth the rounding."""


def narrow(tasks: list[Task], results: Container[Buffer]) -> list[Task]:
    """`tasks`, after changing the type of some of the buffers that they write."""
    wanted = {operand.buffer for task in tasks for operand, form in _forms(task) if form.narrow}
    if not wanted:
        return tasks
    allowed = _allowed(tasks, results)
    copies: dict[tuple[Buffer, str], Buffer] = {}
    new: list[Task] = []
    for task in tasks:
        if isinstance(task, Launch):
            for code in task.kernel.stores:
                buffer = code.payload.buffer
                if buffer in allowed and (buffer in wanted or _is_activation(task.kernel, code)):
                    buffer.dtype = BFLOAT16
            new.append(dataclasses.replace(task, kernel=_rounding_early(task.kernel)))
        elif isinstance(task, LibraryCall):
            new += _converting(task, allowed, copies)
        else:
            new.append(task)
    return new


def _forms(task: Task) -> Iterator[tuple[Strided, Form]]:
    if isinstance(task, LibraryCall):
        yield from zip(task.inputs, task.function.inputs, strict=True)
        yield from zip(task.outputs, task.function.outputs, strict=True)


def _allowed(tasks: Sequence[Task], results: Container[Buffer]) -> set[Buffer]:
    """The buffers that may be narrowed."""
    written = {b for task in tasks for b in task.writes if b.dtype == FLOAT32 and b not in results}
    wide: set[Buffer] = set()
    weights: set[Buffer] = set()
    for task in tasks:
        touched = task.reads + task.writes
        flexible = isinstance(task, Launch | LibraryCall)
        wide.update(b for b in touched if not flexible or b.device != task.device)
        wide.update(operand.buffer for operand, form in _forms(task) if form.narrow is False)
        for code in task.kernel.stores if isinstance(task, Launch) else ():
            buffer, under = code.payload.buffer, _since_reductions(code)
            loaded = (each.payload.buffer for each in under if each.op == "load")
            alike = [other for other in loaded if other.size == buffer.size]
            copied = code.args[0].op == "load"
            if not copied and any(b.role == "variable" or b in weights for b in alike):
                weights.add(buffer)
            if code.args[0].op == "reduce" and code.args[0].payload in ("max", "min"):
                wide.add(buffer)
    return written - wide - weights


def _since_reductions(code: Scalar) -> list[Scalar]:
    return in_order(code.args, lambda each: () if each.op == "reduce" else each.args)


def _is_activation(kernel: Kernel, code: Scalar) -> bool:
    """Whether a store is large, comes from a narrow buffer, and is not a statistic of a row."""
    for_a_row = kernel.inner and kernel.varies[code].isdisjoint(kernel.inner)
    if (for_a_row and kernel.product is None) or code.payload.buffer.size < _LARGE:
        return False
    loads = (each for each in in_order(code.args) if each.op == "load")
    return any(each.payload.buffer.dtype == BFLOAT16 for each in loads)


def _rounding_early(kernel: Kernel) -> Kernel:
    """The kernel, in which every use of a value sees what later kernels will load."""
    stored = {code.args[0] for code in kernel.stores if code.payload.buffer.dtype == BFLOAT16}
    new: dict[Scalar, Scalar] = {}
    rounded: dict[Scalar, Scalar] = {}
    for code in kernel.code:
        rounds_itself = code.op == "store" and code.payload.buffer.dtype == BFLOAT16
        args = tuple(new[a] if rounds_itself else rounded.get(a, new[a]) for a in code.args)
        new[code] = Scalar(code.op, code.dtype, args, code.payload)
        if code in stored and code.op not in ("load", "const"):
            rounded[code] = Scalar("narrow", code.dtype, (new[code],))
    return Kernel.of(kernel.outer, kernel.inner, [new[code] for code in kernel.stores])


def _converting(
    call: LibraryCall, allowed: Container[Buffer], copies: dict[tuple[Buffer, str], Buffer]
) -> list[Task]:
    """`call` between the copies that round its operands and widen its results."""
    before: list[Task] = []
    after: list[Task] = []
    operands = []
    for operand, form in _forms(call):
        buffer, key = operand.buffer, (operand.buffer, call.device)
        if form.narrow and buffer in allowed:
            buffer.dtype = BFLOAT16
        elif form.narrow:
            if key not in copies:
                copy = copies[key] = Buffer(buffer.shape, BFLOAT16, call.device, value=buffer.value)
                if buffer in call.writes:
                    after.append(_copying(call, copy, buffer))
                else:
                    before.append(_copying(call, buffer, copy))
            operand = operand._replace(buffer=copies[key])
        operands.append(operand)
    inputs, outputs = operands[: len(call.inputs)], operands[len(call.inputs) :]
    return [*before, dataclasses.replace(call, inputs=inputs, outputs=outputs), *after]


def _copying(call: LibraryCall, source: Buffer, target: Buffer) -> Launch:
    axis = Axis(0, source.size)
    at = Index.of(axis)
    kernel = Kernel.of([axis] * (axis.size > 1), (), [store(target, at, load(source, at))])
    return Launch(call.device, call.nodes, kernel)
