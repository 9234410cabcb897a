"""Recurrent layers, with PyTorch's formulas and order of gates. Each is one `scan` node."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from nbflow import ops
from nbflow.ir import dims
from nbflow.ir.errors import DTypeError
from nbflow.ir.habits import misfit
from nbflow.ir.messages import explain, shape_error
from nbflow.nn.initialisers import Initialiser, glorot_uniform, require_sizes, weights, zero_bias
from nbflow.nn.layer import Layer
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.shapes.gather_scatter import in_range
from nbflow.support import trees
from nbflow.transforms import scan


class _Recurrent(Layer):
    _gates: ClassVar[int]
    _has_recurrent_bias: ClassVar[bool] = False
    _advice: ClassVar = {
        "": "A recurrent layer is given its inputs and its hidden size. Stack several for depth.",
        "batch_first": "Leave it out: the input is always (batch, time, features).",
        "num_layers": "Stack several layers in a Sequential.",
        "bidirectional": "Concatenate the results of two layers, one of them with reverse=True.",
        "dropout": "Put nn.Dropout between two layers.",
        "return_sequences": "Leave it out: every step is returned, and y[:, -1] is the last.",
        "return_state": "It belongs to the call: layer(x, return_state=True).",
        "mask": "Give the number of real steps of each sequence: layer(x, lengths=n).",
        "nonlinearity": "Write nn.RNN(inputs, hidden, activation=nf.relu).",
    }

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

    def __call__(
        self, x: Any, state: Any = None, *, lengths: Any = None, return_state: bool = False
    ) -> Any:
        """(batch, time, inputs) to (batch, time, hidden); with `return_state`, the state too.

        `lengths` (batch,) counts the real steps of each sequence. The padding behind them gives
        zeros, and leaves the state as it is.
        """
        x = as_tensor(x)
        name, inputs = type(self).__name__, self.weight.shape[0]
        if x.ndim != 3:
            remedy = "For one feature at each time, write x[..., None]."
            raise shape_error(f"{name} needs (batch, time, features)", [x], remedy)
        if dims.agree(x.shape[2], inputs) is None:
            remedy = f"Features come last. Give the layer {x.shape[2]} inputs if they are there."
            raise shape_error(f"{name} needs (batch, time, {inputs})", [x], remedy)
        real = None if lengths is None else self._real_steps(x, as_tensor(lengths))
        steps = ops.swapaxes(x, 0, 1)
        # The input's share of every time step is one large product, outside the loop.
        projected = (steps if real is None else ops.where(real, steps, 0)) @ self.weight + self.bias
        start = self._start(ops.zeros((x.shape[0], self.recurrent.shape[0]), projected.dtype))
        state = start if state is None else self._like(start, state)
        if real is None:
            state, outputs = scan(self._step, state, projected, reverse=self.reverse)
        else:
            state, outputs = scan(self._padded_step, state, (projected, real), reverse=self.reverse)
        outputs = ops.swapaxes(outputs, 0, 1)
        return (outputs, state) if return_state else outputs

    def _like(self, start: Any, state: Any) -> Any:
        """A user's `state`, in the form of the layer's own `start`."""
        (zeros, structure), name = trees.flatten(start), type(self).__name__
        pair = len(zeros) == 2 and isinstance(state, tuple | list)
        parts = [as_tensor(part, zeros[0].dtype) for part in (state if pair else [state])]
        if len(parts) != len(zeros) or any(part.ndim > 2 for part in parts):
            form = "(h, c), each " * (len(zeros) == 2) + dims.show(zeros[0].shape)
            raise shape_error(f"{name} needs a state {form}", parts, "It has no axis for layers.")
        return trees.unflatten(structure, parts)

    def _real_steps(self, x: Tensor, lengths: Tensor) -> Tensor:
        """A mask (time, batch, 1) that is false in the padding."""
        name, (batch, time, _) = type(self).__name__, x.shape
        if dims.agree_shapes(lengths.shape, (batch,)) is None:
            remedy = "For a mask (batch, time), write lengths=nf.sum(mask, 1)."
            raise shape_error(f"{name} needs one length for each sequence", [x, lengths], remedy)
        if lengths.dtype.kind not in "iu":
            remedy = 'Give them the type "int64".'
            raise DTypeError(explain(f"{name} needs whole lengths", [lengths], remedy, types=True))
        return (
            ops.arange(time)[:, None, None] < in_range(lengths, time + 1, name, "length")[:, None]
        )

    def _padded_step(self, state: Any, step: tuple[Tensor, Tensor]) -> tuple[Any, Tensor]:
        projected, real = step
        following, output = self._step(state, projected)
        (new, structure), (old, _) = trees.flatten(following), trees.flatten(state)
        kept = [ops.where(real, a, b) for a, b in zip(new, old, strict=True)]
        return trees.unflatten(structure, kept), ops.where(real, output, 0)

    def _start(self, zeros: Tensor) -> Any:
        return zeros

    def _step(self, state: Any, projected: Tensor) -> tuple[Any, Tensor]:
        raise NotImplementedError


class RNN(_Recurrent):
    """Elman's network: `h = activation(x @ weight + h @ recurrent + bias)`. Its state is `h`.

    >>> nn.RNN(3, 8)(nf.placeholder(("batch", "time", 3))).shape
    (batch, time, 8)
    """

    _gates = 1

    def __init__(
        self,
        inputs: int,
        hidden: int,
        *,
        activation: Callable[[Tensor], Tensor] = ops.tanh,
        reverse: bool = False,
        init: Initialiser = glorot_uniform,
    ) -> None:
        if not callable(activation):
            raise misfit(f"activation is a function such as nf.relu, not {activation!r}")
        super().__init__(inputs, hidden, reverse=reverse, init=init)
        self.activation = activation

    def _step(self, state: Any, projected: Tensor) -> tuple[Any, Tensor]:
        h = self.activation(projected + state @ self.recurrent)
        return h, h


class LSTM(_Recurrent):
    """Long short-term memory. Its state is `(h, c)`, each (batch, hidden).

    >>> y, (h, c) = nn.LSTM(3, 8)(nf.ones((2, 5, 3)), lengths=[5, 2], return_state=True)
    >>> y.shape, h.shape
    ((2, 5, 8), (2, 8))
    """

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
    """A gated recurrent unit. Its state is `h`, of shape (batch, hidden).

    >>> nn.GRU(3, 8)(nf.placeholder(("batch", "time", 3))).shape
    (batch, time, 8)
    """

    _gates, _has_recurrent_bias = 3, True

    def _step(self, state: Any, projected: Tensor) -> tuple[Any, Tensor]:
        x_reset, x_keep, x_new = ops.split(projected, 3, axis=1)
        h_reset, h_keep, h_new = ops.split(state @ self.recurrent + self.recurrent_bias, 3, axis=1)
        keep = ops.sigmoid(x_keep + h_keep)
        h = keep * state + (1 - keep) * ops.tanh(x_new + ops.sigmoid(x_reset + h_reset) * h_new)
        return h, h
