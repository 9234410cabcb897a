"""`Optimizer`, the base class: it finds the variables and their gradients, and keeps state."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from nbflow import ops
from nbflow.ir import origin
from nbflow.ir.errors import GraphError
from nbflow.ir.habits import misfit, refusing
from nbflow.ir.messages import lines_of, name_of
from nbflow.ir.traversal import ordered
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.optim.clipping import clip_by_global_norm
from nbflow.optim.schedules import Schedule
from nbflow.optim.settings import setting
from nbflow.runtime.session import Session
from nbflow.support import trees
from nbflow.transforms.gradients import gradients_or_none

Updates = dict[Variable, Tensor]

_TO_TRAIN = (
    "nf.Trainer(loss, optimizer).fit(data) takes whole steps. In a loop of your own, call "
    "nf.run(loss, feeds, updates=updates, training=True), with updates = optimizer.updates(loss)."
)
_FOREIGN_SETTINGS = {
    "learning_rate": "lr=",
    "beta_1": "betas=(0.9, 0.999)",
    "beta_2": "betas=(0.9, 0.999)",
    "epsilon": "eps=",
    "rho": "alpha=",
    "clipnorm": "clip_norm=",
    "global_clipnorm": "clip_norm=",
    "params": "Trainer(loss, optimizer, variables=...)",
}


@refusing(
    {
        "step zero_grad minimize": _TO_TRAIN,
        "apply_gradients": "optimizer.apply({variable: gradient}) gives the updates for a step.",
        "param_groups add_param_group": "Use optimizer.group(variables, lr_scale=, weight_decay=). "
        "To change the rate, call trainer.set_learning_rate(rate).",
        "state_dict load_state_dict": "nf.save(path, trainer) holds the optimiser's state.",
    }
)
class Optimizer:
    """Builds the `updates` of a training step. A subclass defines `rule`.

    `schedule` multiplies `lr` by a function of the step count. `clip_norm` limits the length of
    all gradients together. `weight_decay` adds that multiple of each variable to its gradient.

    >>> w = nf.variable(1.0)
    >>> nf.run([], updates=nf.optim.SGD(0.25).updates(w * w))
    []
    >>> float(nf.run(w))
    0.5
    """

    def __new__(cls, *args: Any, **options: Any) -> Self:
        ours = cls.__init__.__module__.startswith("nbflow.")
        if ours and args and _holds_variables(args[0]):
            raise misfit(
                f"The first argument of {cls.__name__} is the learning rate, not the variables",
                f"Write nf.optim.{cls.__name__}(1e-3): it trains what affects the loss. To train "
                "fewer, give variables= to nf.Trainer or to optimizer.updates.",
            )
        for name in options.keys() & _FOREIGN_SETTINGS.keys() if ours else ():
            raise misfit(
                f"{cls.__name__} has no argument {name}", f"Use {_FOREIGN_SETTINGS[name]}."
            )
        return super().__new__(cls)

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
        self.sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        """Those of the trainers that use it. An assignment to `lr` is made in each."""
        self._counts: dict[Variable, Variable] = {}
        self._scales: dict[Variable, float] = {}
        self._decays: dict[Variable, float] = {}
        self.lr = lr
        self.count = ops.variable(0, "int64", name="count", trainable=False)
        """How many steps have been taken on the variables that it was last applied to."""
        self.slots: dict[Variable, dict[str, Variable]] = {}
        """The state that is kept for each variable, by name."""
        self.weight_decay = setting("weight_decay", weight_decay)
        self.schedule = schedule
        self.clip_norm = (
            None if clip_norm is None else setting("clip_norm", clip_norm, positive=True)
        )

    @property
    def lr(self) -> Any:
        """The learning rate: a variable, so that changing it compiles nothing."""
        return self._lr

    @lr.setter
    def lr(self, rate: Any) -> None:
        if not self._counts:
            given = isinstance(rate, Tensor)
            self._lr = rate if given else ops.variable(setting("lr", rate), None, "lr", False)
            return
        sessions = [session for session in self.sessions if not session.closed]
        if not sessions:
            raise misfit(
                "The updates that this optimiser has built would not see a new lr",
                "Write session.assign(optimizer.lr, rate).",
            )
        for session in sessions:
            value = session.run(rate).item() if isinstance(rate, Tensor) else rate
            session.assign(self._lr, setting("lr", value))

    learning_rate = lr

    @property
    def settings(self) -> dict[str, Any]:
        """What is built into the updates. A trainer builds its step again when these change."""
        simple = (int, float, tuple, type(None))
        found = {k: v for k, v in vars(self).items() if isinstance(v, simple) or callable(v)}
        return found | {"_scales": self._scales, "_decays": self._decays}

    def group(
        self, variables: Any, lr_scale: float | None = None, weight_decay: float | None = None
    ) -> Self:
        """Give some variables `lr_scale` times the rate, or another `weight_decay`.

        Groups may overlap: each call changes only the settings that it names.

        >>> net = nn.Sequential(nn.Dense(4, 8), nf.relu, nn.Dense(8, 2))
        >>> biases = [v for v in net.variables().values() if v.ndim == 1]
        >>> nf.optim.AdamW(1e-3).group(net.layers[0], lr_scale=0.1).group(biases, weight_decay=0)
        AdamW(lr=0.001, weight_decay=0.01, betas=(0.9, 0.999), eps=1e-08)
        """
        if not (chosen := listed_variables(variables)):
            raise GraphError("This group has no variables. Give a module, or a list of variables.")
        scales, decays = (
            {} if value is None else dict.fromkeys(chosen, setting(name, value))
            for name, value in (("lr_scale", lr_scale), ("weight_decay", weight_decay))
        )
        self._scales, self._decays = self._scales | scales, self._decays | decays
        return self

    @property
    def rate(self) -> Tensor:
        """The learning rate of the next step: `lr` times the schedule."""
        lr: Tensor = self.lr
        if self.schedule is None:
            return lr
        return lr * ops.cast(self.schedule(ops.cast(self.count, "float64")), lr.dtype)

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
            counts = self._counts_for(gradients)
            updates, rate = {count: count + 1 for count in counts}, self.rate
            for variable, gradient in gradients.items():
                with origin.within(device=variable.node.origin.device):
                    scaled = rate * self._scales[variable] if variable in self._scales else rate
                    updates |= self.rule(variable, gradient, ops.cast(scaled, variable.dtype))
        return updates

    def rule(self, variable: Variable, gradient: Tensor, lr: Tensor) -> Updates:
        """The next values of one variable and of its slots."""
        raise NotImplementedError(f"{type(self).__name__} has to define rule.")

    def count_of(self, variable: Variable) -> Variable:
        """How many steps `variable` has taken. Those that joined together share the count."""
        return self._counts.get(variable, self.count)

    def decay_of(self, variable: Variable) -> float:
        """The weight decay of `variable`: that of its group, or else the optimiser's."""
        return self._decays.get(variable, self.weight_decay)

    def decayed(self, variable: Variable, gradient: Tensor) -> Tensor:
        """`gradient` with the weight decay added."""
        decay = self.decay_of(variable)
        return gradient + decay * variable if decay else gradient

    def slot(self, variable: Variable, name: str) -> Variable:
        """State in the shape of `variable`, which starts as zeros."""
        slots = self.slots.setdefault(variable, {})
        if name not in slots:
            zeros, label = np.zeros(variable.sizes, variable.dtype), f"{name_of(variable)}.{name}"
            slots[name] = ops.variable(zeros, variable.dtype, label, trainable=False)
        return slots[name]

    def state(self, variables: Mapping[str, Variable]) -> dict[str, Variable]:
        """The optimiser's own variables, by paths such as `Adam/mean/layers.0.weight`."""
        own = {"lr": self.lr, "count": self.counts(variables.values())[0]}
        for path, variable in variables.items():
            own |= {f"{name}/{path}": slot for name, slot in self.slots.get(variable, {}).items()}
        return {f"{type(self).__name__}/{path}": variable for path, variable in own.items()}

    def counts(self, variables: Iterable[Variable]) -> list[Variable]:
        """The step counts of `variables`, the oldest first. Usually there is one."""
        found = {self._counts[variable] for variable in variables if variable in self._counts}
        return sorted(found, key=lambda count: count.node.serial) or [self.count]

    def _counts_for(self, variables: Mapping[Variable, Any]) -> list[Variable]:
        """`counts`, with a fresh one for the variables that are new to an optimiser in use."""
        if new := [variable for variable in variables if variable not in self._counts]:
            fresh = ops.variable(0, "int64", "count", False) if self._counts else self.count
            self._counts |= dict.fromkeys(new, fresh)
        counts = self.counts(variables)
        self.count = counts[0]
        return counts

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sessions": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "lr" in state:  # pickled by version 0.1, as in a sweep folder
            state = {"_lr": state.pop("lr"), "_counts": {}, "_scales": {}, "_decays": {}} | state
        vars(self).update(state, sessions=weakref.WeakSet())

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
    chosen = [variable for variable in listed_variables(variables) if variable.trainable]
    pairs = zip(chosen, gradients_or_none(loss, chosen), strict=True)
    found = {variable: gradient for variable, gradient in pairs if gradient is not None}
    if not found:
        raise GraphError(
            f"No trainable variable affects the loss {name_of(loss)}, so there is nothing to "
            f"optimise.\n{lines_of([loss, *chosen[:5]])}\nMake the weights with nf.variable or a "
            "layer. Gradients do not pass stop_gradient, argmax, accuracy or a comparison."
        )
    return found


def listed_variables(variables: Any) -> list[Variable]:
    """Each variable once, from a module, a variable, or a list or dict of them."""
    return list(dict.fromkeys(_listed(variables)))


def _holds_variables(value: Any) -> bool:
    return (isinstance(value, Iterable) and not isinstance(value, str)) or hasattr(
        value, "variables"
    )


def _listed(variables: Any) -> Iterator[Variable]:
    for item in trees.flatten(variables)[0]:
        if isinstance(item, Variable):
            yield item
        elif hasattr(item, "variables"):
            yield from _listed(item.variables() if callable(item.variables) else item.variables)
        elif isinstance(item, Iterable) and not isinstance(item, Tensor | str):
            yield from _listed(list(item))
        else:
            raise GraphError(f"Only variables can be trained, but {item!r} is among them.")
