"""`Optimizer`, the base class: it finds the variables and their gradients, and keeps state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nbflow import ops
from nbflow.ir import origin
from nbflow.ir.errors import GraphError
from nbflow.ir.messages import lines_of, name_of
from nbflow.ir.traversal import ordered
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.optim.clipping import clip_by_global_norm
from nbflow.optim.schedules import Schedule
from nbflow.optim.settings import setting
from nbflow.support import trees
from nbflow.transforms.gradients import gradients_or_none

Updates = dict[Variable, Tensor]


class Optimizer:
    """Builds the `updates` of a training step. A subclass defines `rule`.

    `schedule` multiplies `lr` by a function of the step count. `clip_norm` limits the length of
    all gradients together. `weight_decay` adds that multiple of each variable to its gradient.
    """

    def __init__(
        self,
        lr: float,
        *,
        weight_decay: float = 0.0,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
    ) -> None:
        if callable(lr) or not (schedule is None or callable(schedule)):
            raise GraphError(
                "lr is a number, and schedule is a function that scales it. Write, for example, "
                f"{type(self).__name__}(1e-3, schedule=nf.optim.cosine(1000))."
            )
        self.lr = ops.variable(setting("lr", lr), name="lr", trainable=False)
        """A variable, so that changing it compiles nothing."""
        self.count = ops.variable(0, "int64", name="count", trainable=False)
        """How many steps have been taken."""
        self.slots: dict[Variable, dict[str, Variable]] = {}
        """The state that is kept for each variable, by name."""
        self.weight_decay = setting("weight_decay", weight_decay)
        self.schedule = schedule
        self.clip_norm = (
            None if clip_norm is None else setting("clip_norm", clip_norm, positive=True)
        )

    @property
    def rate(self) -> Tensor:
        """The learning rate of the next step: `lr` times the schedule."""
        if self.schedule is None:
            return self.lr
        return self.lr * ops.cast(self.schedule(ops.cast(self.count, "float64")), self.lr.dtype)

    def updates(self, loss: Tensor, variables: Any = None) -> Updates:
        """The next values of the variables and of the optimiser's state."""
        return self.apply(self.gradients(loss, variables))

    def gradients(self, loss: Tensor, variables: Any = None) -> Updates:
        """The gradient for each trainable variable that affects `loss`.

        `variables` narrows the choice: it is a module, a variable, or a list or dict of them.
        """
        return trainable_gradients(loss, variables)

    def apply(self, gradients: Mapping[Variable, Tensor]) -> Updates:
        """The updates for gradients that the caller has built."""
        with origin.within(role="update"):
            if self.clip_norm is not None:
                gradients = clip_by_global_norm(gradients, self.clip_norm)
            updates, rate = {self.count: self.count + 1}, self.rate
            for variable, gradient in gradients.items():
                with origin.within(device=variable.node.origin.device):
                    updates |= self.rule(variable, gradient, ops.cast(rate, variable.dtype))
        return updates

    def rule(self, variable: Variable, gradient: Tensor, lr: Tensor) -> Updates:
        """The next values of one variable and of its slots."""
        raise NotImplementedError(f"{type(self).__name__} has to define rule.")

    def decayed(self, variable: Variable, gradient: Tensor) -> Tensor:
        """`gradient` with the weight decay added."""
        return gradient + self.weight_decay * variable if self.weight_decay else gradient

    def slot(self, variable: Variable, name: str) -> Variable:
        """State in the shape of `variable`, which starts as zeros."""
        slots = self.slots.setdefault(variable, {})
        if name not in slots:
            zeros, label = np.zeros(variable.sizes, variable.dtype), f"{name_of(variable)}.{name}"
            slots[name] = ops.variable(zeros, variable.dtype, label, trainable=False)
        return slots[name]

    def state(self, variables: Mapping[str, Variable]) -> dict[str, Variable]:
        """The optimiser's own variables, by paths such as `Adam/mean/layers.0.weight`."""
        own = {"lr": self.lr, "count": self.count}
        for path, variable in variables.items():
            own |= {f"{name}/{path}": slot for name, slot in self.slots.get(variable, {}).items()}
        return {f"{type(self).__name__}/{path}": variable for path, variable in own.items()}

    def __repr__(self) -> str:
        shown = {k: v for k, v in vars(self).items() if isinstance(v, int | float | tuple) and v}
        settings = "".join(f", {name}={value}" for name, value in shown.items())
        return f"{type(self).__name__}(lr={self.lr.initial:g}{settings})"


def trainable_gradients(loss: Tensor, variables: Any = None) -> Updates:
    """The gradient of `loss` for each trainable variable that affects it."""
    if not isinstance(loss, Tensor):
        raise GraphError(f"The loss has to be a tensor, but it is a {type(loss).__name__}.")
    if variables is None:
        variables = [n.outputs[0] for n in ordered([loss]) if isinstance(n.outputs[0], Variable)]
    chosen = [variable for variable in dict.fromkeys(_listed(variables)) if variable.trainable]
    pairs = zip(chosen, gradients_or_none(loss, chosen), strict=True)
    found = {variable: gradient for variable, gradient in pairs if gradient is not None}
    if not found:
        raise GraphError(
            f"No trainable variable affects the loss {name_of(loss)}, so there is nothing to "
            f"optimise.\n{lines_of([loss, *chosen[:5]])}\nMake the weights with nf.variable or a "
            "layer. Gradients do not pass stop_gradient, argmax, accuracy or a comparison."
        )
    return found


def _listed(variables: Any) -> Iterable[Variable]:
    for item in trees.flatten(variables)[0]:
        if isinstance(item, Variable):
            yield item
        elif hasattr(item, "variables"):
            yield from _listed(item.variables() if callable(item.variables) else item.variables)
        elif isinstance(item, Iterable) and not isinstance(item, Tensor | str):
            yield from _listed(list(item))
        else:
            raise GraphError(f"Only variables can be trained, but {item!r} is among them.")
