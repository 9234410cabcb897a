"""From nodes to tasks."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from nbflow.compiler.buffers import Buffer, Strided
from nbflow.compiler.kernels.forwarding import forward_early, forward_late
from nbflow.compiler.kernels.fusion import VIEWS, Group, fuse
from nbflow.compiler.kernels.layout import build_kernel
from nbflow.compiler.kernels.loops import LARGE
from nbflow.compiler.kernels.merging import merge, share_copies
from nbflow.compiler.libraries import Form, LibraryOp, as_strided
from nbflow.compiler.memory.ordering import order
from nbflow.compiler.precision import narrow
from nbflow.compiler.stacking import with_stacking
from nbflow.compiler.target import Placer, Target
from nbflow.compiler.tasks import (
    Branch,
    Copy,
    HostCall,
    Launch,
    LibraryCall,
    Repeat,
    Scatter,
    Task,
    While,
)
from nbflow.ir import origin
from nbflow.ir.graph import Function, Kind, Node, Value
from nbflow.ir.traversal import inline, ordered, rebuild, rewrite
from nbflow.ir.types import INT64, Array
from nbflow.ops.core.record import TensorOp, like_first
from nbflow.ops.core.sources import constant_op, placeholder_op
from nbflow.ops.core.tensor import Variable
from nbflow.ops.shapes.gather_scatter import gather_op

_OPAQUE = (Kind.SCATTER, Kind.SCAN, Kind.COND, Kind.WHILE, Kind.HOST)

_copy_op = TensorOp("copy", Kind.ELEMENTWISE, like_first, scalar=lambda x: x)

_MOST_ROUNDS = 3

_tokens = itertools.count(1)


class Lowering:
    """Builds the tasks of one plan, and keeps what they share."""

    def __init__(self, targets: Mapping[str, Target]) -> None:
        self._targets = targets
        self._compiled = all(target.compiled for target in targets.values())
        self.variables: dict[Variable, Buffer] = {}
        self.checks: dict[int, Node] = {}
        """The check that each token stands for."""
        self.statuses: dict[str, Buffer] = {}
        self._copies: dict[tuple[Value, str], Value] = {}

    def status(self, device: str) -> Buffer:
        """Where a failed check on `device` leaves its token and the offending element."""
        return self.statuses.setdefault(device, Buffer((2,), INT64, device, "status"))

    def variable(self, variable: Variable, device: str) -> Buffer:
        """The buffer that holds a variable."""
        if variable not in self.variables:
            buffer = Buffer(variable.sizes, variable.dtype, device, "variable", variable)
            self.variables[variable] = buffer
        return self.variables[variable]

    def lower(
        self, results: Sequence[Value], given: Mapping[Value, Buffer], place: Placer
    ) -> tuple[list[Task], list[Buffer]]:
        """Tasks in order that compute `results` from `given`, into new row-major buffers."""
        results = _materialise(results) if self._compiled else list(results)
        nodes = ordered(results, given)
        dense = {*results, *(x for node in nodes if node.op.kind in _OPAQUE for x in node.inputs)}
        uses = Counter([*results, *given, *(x for node in nodes for x in node.inputs)])
        buffers = dict(given)
        tasks: list[Task] = []
        units: Sequence[Group | Node] = fuse(nodes, results, place) if self._compiled else nodes
        for unit in units:
            if isinstance(unit, Group):
                device = place(unit.nodes[0])
                tasks += self._targets[device].split_product(
                    self._launch(unit, device, buffers, dense)
                )
            elif isinstance(unit.op, LibraryOp):
                tasks += self._library_call(unit, place(unit), buffers)
            else:
                tasks += self._lower_node(unit, place(unit), buffers, uses)
        for value in dict.fromkeys(results):
            if value.node.op.kind is Kind.INPUT:  # it may be overwritten before it is read
                source = buffers[value]
                buffers[value] = _temporary(value, source.device)
                tasks.append(Copy(source.device, (value.node,), [source], [buffers[value]]))
        outputs = [buffers[value] for value in results]
        spare = {device: target.spare_bytes for device, target in self._targets.items()}
        return _with_less_traffic(order(tasks, outputs), set(outputs), spare), outputs

    def _launch(
        self, group: Group, device: str, buffers: dict[Value, Buffer], dense: Container[Value]
    ) -> Launch:
        kernel = build_kernel(group, device, buffers, dense, self._reporter(device))
        return Launch(device, tuple(group.nodes), kernel)

    def _library_call(self, node: Node, device: str, buffers: dict[Value, Buffer]) -> list[Task]:
        """The call, after a row-major copy of each operand that it cannot read where it is."""
        tasks: list[Task] = []

        def operand(x: Value, form: Form) -> Strided:
            found = as_strided(x, buffers)
            if found is not None and form.accepts(found):
                return found
            if self._copies.get((x, device)) not in buffers:
                with origin.inheriting(node.origin):
                    copy = _copy_op(x)
                group = Group(copy.node)
                group.take(copy.node, stored=True, row_width=None)
                tasks.append(self._launch(group, device, buffers, {copy}))
                self._copies[x, device] = copy
            return Strided.whole(buffers[self._copies[x, device]])

        function = node.attrs["function"]
        inputs = list(map(operand, node.inputs, function.inputs))
        buffers.update({y: _temporary(y, device) for y in node.outputs})
        outputs = [Strided.whole(buffers[y]) for y in node.outputs]
        return [*tasks, LibraryCall(device, (node,), function, inputs, outputs)]

    def _reporter(self, device: str) -> Callable[[Node], tuple[Buffer, Buffer]]:
        def report(check: Node) -> tuple[Buffer, Buffer]:
            token = next(_tokens)
            self.checks[token] = check
            return self.status(device), _constant(np.array(token, INT64), device)

        return report

    def _lower_node(
        self, node: Node, device: str, buffers: dict[Value, Buffer], uses: Counter[Value]
    ) -> list[Task]:
        first = node.outputs[0]
        if isinstance(first, Variable):
            buffers[first] = self.variable(first, device)
            return []
        if node.op is constant_op:
            buffers[first] = _constant(node.attrs["value"], device, first)
            return []
        outputs = [_temporary(value, device) for value in node.outputs]
        buffers.update(zip(node.outputs, outputs, strict=True))
        if self._compiled and node.op.kind not in _OPAQUE:
            assert not any(buffer.size for buffer in outputs), f"{node.op.name} was not expanded"
            return []
        inputs = [buffers[x] for x in node.inputs]
        if not self._compiled or node.op.kind is Kind.HOST:
            return [HostCall(device, (node,), inputs, outputs)]
        spare = node.op.kind is Kind.SCATTER and uses[node.inputs[0]] == 1
        if spare and node.inputs[0].node.op.kind is Kind.ELEMENTWISE and inputs[0].device == device:
            outputs[0] = buffers[first] = inputs[0]  # nothing else needs the old table
        lower = {
            Kind.SCATTER: self._scatter,
            Kind.SCAN: self._scan,
            Kind.COND: self._cond,
            Kind.WHILE: self._while,
        }[node.op.kind]
        return lower(node, device, inputs, outputs)

    def _call(
        self, function: Function, arguments: Sequence[Buffer], device: str
    ) -> tuple[list[Task], list[Buffer]]:
        given = dict(zip(function.parameters, arguments, strict=True))
        return self.lower(function.results, given, lambda node: device)

    def _scatter(
        self, node: Node, device: str, ins: list[Buffer], outs: list[Buffer]
    ) -> list[Task]:
        table, rows, updates = ins
        tasks: list[Task] = [] if table is outs[0] else [Copy(device, (node,), [table], outs)]
        if updates.size and table.size:
            tasks.append(Scatter(device, (node,), outs[0], rows, updates, node.attrs["add"]))
        return tasks

    def _scan(self, node: Node, device: str, ins: list[Buffer], outs: list[Buffer]) -> list[Task]:
        """The carries live in the node's outputs. The position in the sequences is one more."""
        carries, length = node.attrs["carries"], node.attrs["length"]
        counter = Buffer((), INT64, device)
        stop = Strided(ins[-1], node.attrs["stop"], (), ()) if "stop" in node.attrs else None
        if stop and node.attrs["reverse"]:
            start, (first,) = self._call(_last_position(node), ins[-1:], device)
        else:
            position = length - 1 if node.attrs["reverse"] else 0
            start, first = [], _constant(np.array(position, INT64), device)
        state = [counter, *outs[:carries]]
        start.append(Copy(device, (node,), [first, *ins[:carries]], state))
        if not length:
            return start
        function = _counted_body(node)
        buffers = dict(zip(function.parameters, state + ins[carries:], strict=True))
        following, ys = function.results[: len(state)], function.results[len(state) :]
        computed = [y for y in ys if y not in buffers]
        body, results = self.lower([*following, *computed], buffers, lambda node: device)
        carried = results[: len(state)]
        buffers.update(zip(computed, results[len(state) :], strict=True))
        scatters = (
            Scatter(device, (node,), stack, counter, buffers[y], add=False)
            for stack, y in zip(outs[carries:], ys, strict=True)
            if stack.size
        )
        body = [*with_stacking(body, scatters, carried), Copy(device, (node,), carried, state)]
        return [*start, Repeat(device, (node,), length, body, stop=stop)]

    def _cond(self, node: Node, device: str, ins: list[Buffer], outs: list[Buffer]) -> list[Task]:
        bodies = []
        for name in ("if_true", "if_false"):
            body, results = self._call(node.attrs[name], ins[1:], device)
            bodies.append([*body, Copy(device, (node,), results, outs)])
        return [Branch(device, (node,), ins[0], *bodies)]

    def _while(self, node: Node, device: str, ins: list[Buffer], outs: list[Buffer]) -> list[Task]:
        arguments = outs + ins[len(outs) :]
        test, (predicate,) = self._call(node.attrs["test"], arguments, device)
        body, results = self._call(node.attrs["body"], arguments, device)
        body.append(Copy(device, (node,), results, outs))
        start = Copy(device, (node,), ins[: len(outs)], outs)
        return [start, While(device, (node,), predicate, test, body)]


def _with_less_traffic(
    tasks: list[Task], results: set[Buffer], spare: Mapping[str, int]
) -> list[Task]:
    """The passes over large buffers. Each of the first two makes openings for the other."""
    large = (buffer.size >= LARGE for task in tasks for buffer in task.writes + task.reads)
    if not any(isinstance(task, LibraryCall) for task in tasks) and not any(large):
        return tasks
    better = share_copies(tasks, results)
    for _ in range(_MOST_ROUNDS):
        before, better = better, forward_early(merge(better), results, partly=False)
        if better == before:
            break
    better = forward_early(narrow(better, results), results, partly=True)
    return merge(forward_late(order(better, results), results, spare))


def _counted_body(scan: Node) -> Function:
    """A scan's body on a counter and on whole sequences, instead of on their rows."""
    body: Function = scan.attrs["body"]
    first, last = scan.attrs["carries"], scan.attrs["carries"] + scan.attrs["sequences"]
    with origin.inheriting(scan.origin):
        counter = placeholder_op(shape=(), dtype=INT64)
        wholes = [placeholder_op(shape=x.shape, dtype=x.dtype) for x in scan.inputs[first:last]]
        rows = [gather_op(whole, counter) for whole in wholes]
        following = counter + (-1 if scan.attrs["reverse"] else 1)
    before, after = body.parameters[:first], body.parameters[last:]
    results = inline(body, [*before, *rows, *after])
    return Function((counter, *before, *wholes, *after), (following, *results))


def _last_position(scan: Node) -> Function:
    """The last row that a scan with a `stop` visits, as a function of its last input."""
    with origin.inheriting(scan.origin):
        sizes = placeholder_op(shape=scan.inputs[-1].shape, dtype=INT64)
        return Function((sizes,), (sizes[scan.attrs["stop"]] - 1,))


def _materialise(results: Sequence[Value]) -> list[Value]:
    """Copy each view that is needed in memory: a result, or an operand not read by index."""

    def stored(value: Value) -> Value:
        if value.node.op.kind not in (*VIEWS, Kind.FORMULA):
            return value
        with origin.inheriting(value.node.origin):
            copy = _copy_op(value)
        copy.label = value.label
        return copy

    def rule(node: Node, inputs: tuple[Value, ...]) -> Any:
        count = len(inputs) if node.op.kind in _OPAQUE else int(node.op is gather_op)
        return rebuild(node, (*map(stored, inputs[:count]), *inputs[count:]))

    return [stored(value) for value in rewrite(results, rule)]


def _temporary(value: Value, device: str) -> Buffer:
    return Buffer(value.sizes, value.dtype, device, value=value)


def _constant(contents: Array, device: str, value: Value | None = None) -> Buffer:
    return Buffer(contents.shape, contents.dtype, device, "constant", value, contents)
