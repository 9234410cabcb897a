"""Recurrent layers, with PyTorch's formulas and order of gates. Each is one `scan` node."""

from __future__ import annotations

from typing import Any, ClassVar

from nbflow import ops
from nbflow.ir.messages import shape_error
from nbflow.nn.initialisers import Initialiser, glorot_uniform, require_sizes, weights, zero_bias
from nbflow.nn.module import Module
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor
from nbflow.transforms import scan


class _Recurrent(Module):
    _gates: ClassVar[int]
    _has_recurrent_bias: ClassVar[bool] = False

    def __init__(
        self, inputs: int, hidden: int, *, reverse: bool = False, init: Initialiser = glorot_uniform
    ) -> None:
        require_sizes(self, inputs=inputs, hidden=hidden)
        width = self._gates * hidden
        self.weight = weights(init, (inputs, width), inputs, hidden, "weight")
        self.recurrent = weights(init, (hidden, width), hidden, hidden, "recurrent")
        self.bias = zero_bias(width)
        if self._has_recurrent_bias:
            self.recurrent_bias = zero_bias(width, "recurrent_bias")
        self.reverse = reverse

    def __call__(self, x: Any, state: Any = None, *, return_state: bool = False) -> Any:
        """(batch, time, inputs) to (batch, time, hidden); with `return_state`, the state too."""
        x = as_tensor(x)
        if x.ndim != 3:
            remedy = "For one feature at each time, write x[..., None]."
            raise shape_error(f"{type(self).__name__} needs (batch, time, features)", [x], remedy)
        # The input's share of every time step is one large product, outside the loop.
        projected = ops.swapaxes(x, 0, 1) @ self.weight + self.bias
        if state is None:
            state = self._start(ops.zeros((x.shape[0], self.recurrent.shape[0]), projected.dtype))
        state, outputs = scan(self._step, state, projected, reverse=self.reverse)
        outputs = ops.swapaxes(outputs, 0, 1)
        return (outputs, state) if return_state else outputs

    def _start(self, zeros: Tensor) -> Any:
        return zeros

    def _step(self, state: Any, projected: Tensor) -> tuple[Any, Tensor]:
        raise NotImplementedError


class LSTM(_Recurrent):
    """Long short-term memory. Its state is `(h, c)`, each (batch, hidden)."""

    _gates = 4

    def _start(self, zeros: Tensor) -> Any:
        return zeros, zeros

    def _step(self, state: Any, projected: Tensor) -> tuple[Any, Tensor]:
        h, c = state
        admit, keep, new, emit = ops.split(projected + h @ self.recurrent, 4, axis=1)
        c = ops.sigmoid(keep) * c + ops.sigmoid(admit) * ops.tanh(new)
        h = ops.sigmoid(emit) * ops.tanh(c)
        return (h, c), h


class GRU(_Recurrent):
    """A gated recurrent unit. Its state is `h`, of shape (batch, hidden)."""

    _gates, _has_recurrent_bias = 3, True

    def _step(self, state: Any, projected: Tensor) -> tuple[Any, Tensor]:
        x_reset, x_keep, x_new = ops.split(projected, 3, axis=1)
        h_reset, h_keep, h_new = ops.split(state @ self.recurrent + self.recurrent_bias, 3, axis=1)
        keep = ops.sigmoid(x_keep + h_keep)
        h = keep * state + (1 - keep) * ops.tanh(x_new + ops.sigmoid(x_reset + h_reset) * h_new)
        return h, h
