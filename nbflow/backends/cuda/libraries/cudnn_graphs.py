"""Planning and launching one of cuDNN's graphs, which is how it offers every function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbflow.backends.cuda.libraries.function import CudaFunction, Handles, Hardware
from nbflow.compiler.buffers import BFLOAT16, Strided
from nbflow.compiler.libraries import DeclinedError
from nbflow.compiler.tasks import LibraryCall
from nbflow.support.lru import recall

_MOST_PLANS = 512


@dataclass(frozen=True)
class CudnnFunction(CudaFunction):
    """A subclass says how cuDNN sees its operands, and which node joins them."""

    library = "cuDNN"

    def heuristic(self) -> str:
        """Which of cuDNN's two rules ranks its algorithms. Neither times them."""
        return "A"

    def is_offered(self, hardware: Hardware) -> bool:
        """Whether cuDNN is installed, and has not turned this call down before."""
        handles = hardware.handles
        return handles is not None and self not in handles.declined and bool(handles.of(_open))

    def described(self, operand: Strided, result: bool) -> tuple[Sequence[int], Sequence[int]]:
        """The dims and strides of an operand, in cuDNN's order."""
        raise NotImplementedError

    def node(self, graph: Any, *inputs: Any) -> Sequence[Any]:
        """Add the function to a `cudnn.pygraph`, and give its outputs."""
        raise NotImplementedError

    def workspace_bytes(self, call: LibraryCall, handles: Handles | None) -> int:
        assert handles is not None
        return self._plan(call, handles).get_workspace_size()

    def launch(self, call: LibraryCall, handles: Handles, pointers: list[int]) -> None:
        *operands, workspace = pointers
        self._plan(call, handles).execute(
            dict(enumerate(operands, 1)), workspace, handles.of(_open)
        )

    def _plan(self, call: LibraryCall, handles: Handles) -> Any:
        key = self, *((x.shape, x.strides) for x in call.inputs)
        return recall(handles.plans, key, lambda: self._planned(call, handles), _MOST_PLANS)

    def _planned(self, call: LibraryCall, handles: Handles) -> Any:
        import cudnn

        types, modes = cudnn.data_type, cudnn.heur_mode

        def type_of(x: Strided) -> Any:
            return types.BFLOAT16 if x.buffer.dtype == BFLOAT16 else types.FLOAT

        graph = cudnn.pygraph(
            io_data_type=type_of(call.inputs[0]),
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            handle=handles.of(_open),
        )
        inputs = [
            graph.tensor(*map(list, self.described(x, result=False)), type_of(x), uid=uid)
            for uid, x in enumerate(call.inputs, 1)
        ]
        outputs = zip(self.node(graph, *inputs), call.outputs, strict=True)
        for uid, (tensor, y) in enumerate(outputs, len(inputs) + 1):
            dims, strides = map(list, self.described(y, result=True))
            tensor.set_output(True).set_dim(dims).set_stride(strides).set_data_type(type_of(y))
            tensor.set_uid(uid)
        try:
            with handles.context:
                graph.validate()
                graph.build_operation_graph()
                graph.create_execution_plans([getattr(modes, self.heuristic()), modes.FALLBACK])
                graph.deselect_numeric_notes([cudnn.numerical_note.NONDETERMINISTIC])
                graph.check_support()
                graph.build_plans()
        except cudnn.cudnnGraphNotSupportedError as error:
            handles.declined.add(self)
            raise DeclinedError(str(error)) from None
        return graph


def _open(handles: Handles) -> Any:
    """A handle, or `None` without cuDNN."""
    from nbflow.backends.cuda.driver import owned_by

    try:
        import cudnn

        handle = owned_by(handles, cudnn.destroy_handle, cudnn.create_handle())
    except (ImportError, OSError, RuntimeError):
        return None
    cudnn.set_stream(handle, int(handles.stream))
    return handle
