"""RNN, GRU and LSTM. Each direction is one `scan`; the input's share is a product before it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbflow import ops
from nbflow.formats.onnx.importing.converters import elementwise
from nbflow.formats.onnx.protocol import chosen
from nbflow.ir.graph import Rule
from nbflow.ops.core.sources import iota_op
from nbflow.ops.core.tensor import Tensor
from nbflow.transforms import scan

State = tuple[Tensor, ...]

_ACTIVATIONS: dict[str, tuple[Rule, tuple[str, ...]]] = {
    **{name: (elementwise.TABLE[name], ()) for name in ("Relu", "Sigmoid", "Tanh")},
    **{name: (elementwise.TABLE[name], ()) for name in ("Softplus", "Softsign")},
    **{n: (elementwise.TABLE[n], ("alpha",)) for n in ("Elu", "LeakyRelu", "ThresholdedRelu")},
    "HardSigmoid": (elementwise.TABLE["HardSigmoid"], ("alpha", "beta")),
    "Affine": (lambda x, alpha, beta: alpha * x + beta, ("alpha", "beta")),
    "ScaledTanh": (lambda x, alpha, beta: alpha * ops.tanh(beta * x), ("alpha", "beta")),
}
"""Each with the parameters that it takes from the node's lists."""


class _Cell(NamedTuple):
    """One direction of a layer."""

    weights: Tensor
    """(gates * hidden, hidden)"""
    bias: Tensor
    """(gates * hidden,): the bias of the hidden state's share."""
    peepholes: Tensor | None
    activations: Sequence[Rule]
    clip: Rule


def _rnn(cell: _Cell, x: Tensor, h: Tensor) -> State:
    (f,) = cell.activations
    return (f(cell.clip(x + h @ cell.weights.T + cell.bias)),)


def _gru(cell: _Cell, x: Tensor, h: Tensor, *, linear_before_reset: int = 0) -> State:
    f, g = cell.activations
    split = 2 * h.shape[-1]

    def share(state: Tensor, rows: slice) -> Tensor:
        return state @ cell.weights[rows].T + cell.bias[rows]

    update, reset = ops.split(f(cell.clip(x[:, :split] + share(h, slice(split)))), 2, -1)
    last = slice(split, None)
    recalled = reset * share(h, last) if linear_before_reset else share(reset * h, last)
    return ((1 - update) * g(cell.clip(x[:, split:] + recalled)) + update * h,)


def _lstm(cell: _Cell, x: Tensor, h: Tensor, c: Tensor, *, input_forget: int = 0) -> State:
    f, g, squash = cell.activations
    *gates, candidate = ops.split(x + h @ cell.weights.T + cell.bias, 4, -1)

    def gate(number: int, memory: Tensor) -> Tensor:
        """The value of a gate: input, output and forget are 0, 1 and 2."""
        if cell.peepholes is None:
            return f(cell.clip(gates[number]))
        return f(cell.clip(gates[number] + ops.split(cell.peepholes, 3)[number] * memory))

    admit = gate(0, c)
    c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(cell.clip(candidate))
    return gate(1, c) * squash(c), c


def _run(
    step: Callable[..., State], xs: Tensor, state: State, lengths: Tensor | None, reverse: bool
) -> tuple[State, Tensor]:
    """Run one direction. Past its end, an example keeps its state and gives zeros."""

    def whole(old: State, x: Tensor) -> tuple[State, Tensor]:
        new = step(x, *old)
        return new, new[0]

    def masked(old: State, row: tuple[Tensor, Tensor]) -> tuple[State, Tensor]:
        x, live = row
        new = step(x, *old)
        kept = tuple(ops.where(live, *pair) for pair in zip(new, old, strict=True))
        return kept, ops.where(live, new[0], 0)

    if lengths is None:
        return scan(whole, state, xs, reverse=reverse)
    live = iota_op(size=xs.shape[0])[:, None, None] < lengths[:, None]
    return scan(masked, state, (xs, live), reverse=reverse)


def _activations(names: Sequence[str], **lists: Sequence[float]) -> list[Rule]:
    unused = {parameter: list(values) for parameter, values in lists.items()}
    functions: list[Rule] = []
    for name in names:
        function, parameters = chosen("activation", name.lower(), _BY_LOWER_CASE)
        given = {p: unused[p].pop(0) for p in parameters if unused[p]}
        functions.append(functools.partial(function, **given))
    return functions


_BY_LOWER_CASE = {name.lower(): entry for name, entry in _ACTIVATIONS.items()}


def _layer(step: Callable[..., State], states: int, defaults: list[str]) -> Rule:
    def convert(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        lengths: Tensor | None = None,
        *rest: Tensor | None,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int = 0,
        layout: int = 0,
        input_forget: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Tensor]:
        ways = chosen("direction", direction, _DIRECTIONS)
        functions = _activations(
            activations or defaults * len(ways), alpha=activation_alpha, beta=activation_beta
        )
        variant = {"input_forget": input_forget, "linear_before_reset": linear_before_reset}
        advance = functools.partial(step, **{name: on for name, on in variant.items() if on})
        *given, peepholes = [*rest, None, None, None][: states + 1]
        x = _time_first(x, layout)
        nothing = ops.zeros((len(ways), x.shape[1], r.shape[2]), x.dtype)
        first: Any = [nothing if s is None else _time_first(s, layout) for s in given]
        biases = ops.zeros((len(ways), 2 * w.shape[1]), x.dtype) if b is None else b
        runs = []
        for n, reverse in enumerate(ways):
            input_bias, state_bias = ops.split(biases[n], 2)
            cell = _Cell(
                r[n],
                state_bias,
                None if peepholes is None else peepholes[n],
                functions[n * len(defaults) :][: len(defaults)],
                lambda z: z if clip is None else ops.clip(z, -clip, clip),
            )
            state = tuple(s[n] for s in first)
            inputs = x @ w[n].T + input_bias
            runs.append(_run(functools.partial(advance, cell), inputs, state, lengths, reverse))
        y = ops.stack([ys for _, ys in runs], 1)
        last = [ops.stack([state[k] for state, _ in runs], layout) for k in range(states)]
        return [ops.moveaxis(y, 2, 0) if layout else y, *last]

    return convert


_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _time_first(x: Tensor, layout: int) -> Tensor:
    return ops.swapaxes(x, 0, 1) if layout else x


TABLE: dict[str, Rule] = {
    "GRU": _layer(_gru, 1, ["Sigmoid", "Tanh"]),
    "LSTM": _layer(_lstm, 2, ["Sigmoid", "Tanh", "Tanh"]),
    "RNN": _layer(_rnn, 1, ["Tanh"]),
}
