"""Recording stages as one CUDA graph, in which loops and branches are conditional nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from nbflow.backends.cuda.codegen.c_text import THREADS
from nbflow.backends.cuda.codegen.launches import Grid
from nbflow.backends.cuda.driver import Context, checked
from nbflow.backends.cuda.libraries.function import Handles, launcher
from nbflow.backends.cuda.schedule import Stage
from nbflow.backends.cuda.target import Loop
from nbflow.compiler.buffers import Buffer
from nbflow.compiler.tasks import Branch, Commit, LibraryCall, Repeat

_add_node = cu.cuGraphAddNode if cu.CUDA_VERSION >= 13000 else cu.cuGraphAddNode_v2
_CONDITIONAL = cu.CUgraphConditionalNodeType


class _End(NamedTuple):
    """A node that later work has to wait for."""

    node: Any
    early: bool
    """Whether the next launch may start before it ends, as all generated ones allow."""


class Recorder(NamedTuple):
    """Captures launches on `stream`, one at a time, each after the nodes of our choice."""

    context: Context
    stream: Any
    kernels: Mapping[str, Any]
    addresses: Mapping[Buffer, int]
    handles: Handles
    iteration: tuple[int, ...] = ()
    """The last arguments of each launch, inside an unrolled loop that may stop early."""

    def executable(self, stages: Sequence[Stage]) -> Any:
        graph = checked(cu.cuGraphCreate(0))
        try:
            self._stages(graph, stages, [])
            return checked(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)

    def _stages(self, graph: Any, stages: Sequence[Stage], start: list[_End]) -> list[_End]:
        ends: list[list[_End]] = []
        for stage in stages:
            after = _joined([ends[number] for number in stage.after]) if stage.after else start
            ends.append(self._stage(graph, stage, after))
        awaited = {number for stage in stages for number in stage.after}
        return _joined([end for n, end in enumerate(ends) if n not in awaited]) or start

    def _stage(self, graph: Any, stage: Stage, after: list[_End]) -> list[_End]:
        match task := stage.tasks[0]:
            case Branch():
                end, _, bodies = self._conditional(graph, stage, after, "IF")
                for body, stages in zip(bodies, stage.bodies, strict=True):
                    self._stages(body, stages, [])
                return end
            case Loop():
                end, handle, (body,) = self._conditional(graph, stage, after, "WHILE")
                self._launch(body, stage.grids[1], self._stages(body, stage.bodies[0], []), handle)
                return end
            case Repeat(stop=stop):
                # Whole steps can be a tenth slower if each starts early, during the last's commit.
                steps = any(isinstance(each, Commit) for each in task.body)
                for number in range(task.count):
                    words = (self.addresses[stop.buffer] + 8 * stop.offset, number) if stop else ()
                    after = [_End(end.node, False) for end in after] if steps else after
                    after = self._replace(iteration=words)._stages(graph, stage.bodies[0], after)
                return after
            case LibraryCall():
                nodes = self._capture(graph, after, launcher(task, self.handles, self.addresses))
                return [_End(node, False) for node in nodes]
        return _joined([self._launch(graph, grid, after) for grid in stage.grids]) or after

    def _conditional(
        self, graph: Any, stage: Stage, after: list[_End], kind: str
    ) -> tuple[list[_End], int, list[Any]]:
        """The node, the handle by which a launch steers it, and its bodies, which are empty."""
        handle = checked(cu.cuGraphConditionalHandleCreate(graph, self.context.handle, 0, 0))
        steered = [end.node for end in self._launch(graph, stage.grids[0], after, int(handle))]
        node = cu.CUgraphNodeParams()
        node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node.conditional.handle, node.conditional.ctx = handle, self.context.handle
        node.conditional.type = getattr(_CONDITIONAL, f"CU_GRAPH_COND_TYPE_{kind}")
        node.conditional.size = len(stage.bodies)
        added = checked(_add_node(graph, *_edges_from(steered), node))
        bodies = [cu.CUgraph(int(body)) for body in node.conditional.phGraph_out]
        return [_End(added, False)], int(handle), bodies

    def _launch(self, graph: Any, grid: Grid, after: list[_End], handle: int = 0) -> list[_End]:
        given = (handle if x is None else x for x in (*grid.arguments, *self.iteration))
        words = np.array(
            [self.addresses[x] if isinstance(x, Buffer) else x for x in given], np.uint64
        )
        pointer = np.array([words.ctypes.data], np.uint64)
        launch = cu.CUlaunchConfig()
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = grid.blocks, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = THREADS, 1, 1
        launch.sharedMemBytes, launch.hStream = grid.shared_bytes, self.stream
        if self.context.architecture >= 90 and after and all(end.early for end in after):
            launch.attrs, launch.numAttrs = [_early_start()], 1

        def start() -> None:
            kernel = cu.CUfunction(int(self.kernels[grid.name]))
            checked(cu.cuLaunchKernelEx(launch, kernel, pointer.ctypes.data, 0))

        return [_End(node, True) for node in self._capture(graph, after, start)]

    def _capture(self, graph: Any, after: list[_End], start: Callable[[], None]) -> list[Any]:
        edges = _edges_from([end.node for end in after])
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # other threads go on
        try:
            checked(cu.cuStreamBeginCaptureToGraph(self.stream, graph, *edges, relaxed))
            start()
            captured = checked(cu.cuStreamGetCaptureInfo(self.stream))[3]
            return [cu.CUgraphNode(int(node)) for node in captured]
        finally:
            cu.cuStreamEndCapture(self.stream)


def _edges_from(nodes: list[Any]) -> tuple[list[Any], list[Any], int]:
    """The driver's arguments for plain edges. Older bindings refuse `None` for their data."""
    return nodes, [cu.CUgraphEdgeData() for _ in nodes], len(nodes)


def _early_start() -> Any:
    """See `await_earlier_launches` in `prelude.cuh`."""
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _joined(ends: list[list[_End]]) -> list[_End]:
    return list({int(end.node): end for some in ends for end in some}.values())
