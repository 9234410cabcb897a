"""SGD, Adam, AdamW and RMSprop, with PyTorch's formulas and defaults.

Each also takes the keyword arguments of `Optimizer`: `weight_decay`, `schedule` and `clip_norm`.
"""

from __future__ import annotations

from typing import Any

from nbflow import ops
from nbflow.ir.errors import GraphError
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.optim.optimizer import Optimizer, Updates
from nbflow.optim.settings import setting


class SGD(Optimizer):
    """Gradient descent, with optional momentum.

    >>> nf.optim.SGD(0.1, momentum=0.9)
    SGD(lr=0.1, momentum=0.9)
    """

    def __init__(
        self, lr: float = 1e-3, momentum: float = 0, nesterov: bool = False, **options: Any
    ) -> None:
        super().__init__(lr, **options)
        self.momentum, self.nesterov = setting("momentum", momentum), nesterov
        if nesterov and not momentum:
            raise GraphError("nesterov=True needs momentum. Add, for example, momentum=0.9.")

    def rule(self, variable: Variable, gradient: Tensor, lr: Tensor) -> Updates:
        gradient = self.decayed(variable, gradient)
        if not self.momentum:
            return {variable: variable - lr * gradient}
        velocity = self.slot(variable, "velocity")
        new = self.momentum * velocity + gradient
        direction = gradient + self.momentum * new if self.nesterov else new
        return {variable: variable - lr * direction, velocity: new}


class Adam(Optimizer):
    """Steps by the running mean of the gradient, over the root of that of its square.

    >>> nf.optim.Adam(3e-4, clip_norm=1)
    Adam(lr=0.0003, clip_norm=1.0, betas=(0.9, 0.999), eps=1e-08)
    """

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Any,
    ) -> None:
        super().__init__(lr, **options)
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise GraphError(f"betas is a pair such as (0.9, 0.999), but {betas!r} was given.")
        self.betas = tuple(setting("Each of betas", beta, below=1) for beta in betas)
        self.eps = setting("eps", eps)

    def rule(self, variable: Variable, gradient: Tensor, lr: Tensor) -> Updates:
        return self._move(variable, variable, self.decayed(variable, gradient), lr)

    def _move(self, variable: Variable, start: Tensor, gradient: Tensor, lr: Tensor) -> Updates:
        mean, square = self.slot(variable, "mean"), self.slot(variable, "square")
        new_mean = _average(mean, gradient, self.betas[0])
        new_square = _average(square, ops.square(gradient), self.betas[1])
        # Both averages start at zero, so early on they are too small by these factors.
        steps = ops.cast(self.count_of(variable) + 1, "float64")
        first, second = (ops.cast(1 - beta**steps, variable.dtype) for beta in self.betas)
        change = lr / first * new_mean / (ops.sqrt(new_square) * (1 / ops.sqrt(second)) + self.eps)
        return {variable: start - change, mean: new_mean, square: new_square}


class AdamW(Adam):
    """Adam with a weight decay that shrinks the variables directly, not through the averages.

    >>> nf.optim.AdamW(1e-3, weight_decay=0.1).weight_decay
    0.1
    """

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        **options: Any,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay=weight_decay, **options)

    def rule(self, variable: Variable, gradient: Tensor, lr: Tensor) -> Updates:
        return self._move(variable, variable * (1 - lr * self.decay_of(variable)), gradient, lr)


class RMSprop(Optimizer):
    """Steps by the gradient over the root of the running mean of its square.

    With `centered`, it divides by the running standard deviation instead.

    >>> nf.optim.RMSprop(1e-3)
    RMSprop(lr=0.001, alpha=0.99, eps=1e-08)
    """

    def __init__(
        self,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        *,
        momentum: float = 0,
        centered: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(lr, **options)
        self.alpha, self.eps = setting("alpha", alpha, below=1), setting("eps", eps)
        self.momentum, self.centered = setting("momentum", momentum), centered

    def rule(self, variable: Variable, gradient: Tensor, lr: Tensor) -> Updates:
        gradient, square = self.decayed(variable, gradient), self.slot(variable, "square")
        spread = _average(square, ops.square(gradient), self.alpha)
        updates = {square: spread}
        if self.centered:
            mean = self.slot(variable, "mean")
            updates[mean] = _average(mean, gradient, self.alpha)
            # Rounding can take a variance of nearly nothing below zero.
            spread = ops.maximum(spread - ops.square(updates[mean]), 0)
        direction = gradient / (ops.sqrt(spread) + self.eps)
        if self.momentum:
            velocity = self.slot(variable, "velocity")
            direction = updates[velocity] = self.momentum * velocity + direction
        return {variable: variable - lr * direction} | updates


def _average(old: Tensor, sample: Tensor, keep: float) -> Tensor:
    return keep * old + (1 - keep) * sample
