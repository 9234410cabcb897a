"""What a trainer optimises: its phases (`Phase`), its metrics and its further updates."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, cast

from nbflow import ops
from nbflow.ir.errors import GraphError, StaleGraphWarning
from nbflow.ir.graph import Node, Value
from nbflow.ir.habits import misfit
from nbflow.ir.messages import lines_of, name_of, warn
from nbflow.ir.traversal import ordered
from nbflow.nn.keys import variables_by_key
from nbflow.ops.core import modes
from nbflow.ops.core.sources import as_tensor, placeholder_op
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.optim.averaging import averaged
from nbflow.optim.optimizer import Optimizer, Updates, listed_variables
from nbflow.train.fit_plan import whole_number
from nbflow.train.monitoring.probe import named_by_owners
from nbflow.transforms.gradients import gradients_or_none

_MOST_REPEATS = 100
"""A step's graph holds a copy of a phase for each repeat."""


class Phase:
    """A part of each training step: `optimizer` lowers `loss`, `repeat` times, on the step's batch.

    `variables` narrows what it trains. Each phase sees the weights that the one before has left.

    >>> a, b = nf.variable(0.0), nf.variable(0.0)
    >>> lead = nf.Phase("lead", -a, nf.optim.SGD(1.0), repeat=3)
    >>> follow = nf.Phase("follow", (a - b) ** 2, nf.optim.SGD(0.5), variables=b)
    >>> nf.Trainer([lead, follow], quiet=True).fit(steps=1)
    <History of 1 epoch, 1 step: lead -2, follow 9>
    """

    def __init__(
        self, name: str, loss: Tensor, optimizer: Optimizer, variables: Any = None, repeat: int = 1
    ) -> None:
        if not isinstance(name, str) or not name:
            raise misfit("A phase has its name first", 'Write nf.Phase("critic", loss, optimizer).')
        if isinstance(loss, Optimizer):
            raise misfit("The loss comes before the optimiser", "Swap the two.")
        if not isinstance(loss, Tensor):
            raise misfit(
                f"The loss has to be a tensor, but it is a {type(loss).__name__}",
                "Call the model on a placeholder, and build the loss from the result: "
                "loss = nf.softmax_cross_entropy(net(x), y).",
            )
        if not isinstance(optimizer, Optimizer):
            raise misfit(f"{optimizer!r} is not an optimiser", "Write nf.optim.Adam(1e-3).")
        self.name, self.loss, self.optimizer = name, loss, optimizer
        self.variables = None if variables is None else listed_variables(variables)
        self.repeat = whole_number("repeat", repeat, 1) or 1
        if self.repeat > _MOST_REPEATS:
            raise GraphError(f"repeat is from 1 to {_MOST_REPEATS}, but {repeat} was given.")

    def __repr__(self) -> str:
        return f"<Phase {self.name!r} with {self.optimizer!r}, repeat={self.repeat}>"


class Objective:
    """The phases of a step, and what is logged and updated beside them.

    What is trained and what is frozen is settled here, when the trainer is made.
    """

    _made = 0

    def __init__(
        self, phases: Sequence[Phase], metrics: Any, updates: Any, accumulate: int
    ) -> None:
        self.phases, self.accumulate = phases, accumulate
        self.metrics = _checked_metrics(metrics, [phase.name for phase in phases])
        self.updates = _checked_updates(updates)
        self._gradients = {p: p.optimizer.gradients(p.loss, p.variables) for p in phases}
        self._applied = {  # this also makes the optimisers' state, which a checkpoint may fill
            p: (p.optimizer.settings, p.optimizer.apply(g)) for p, g in self._gradients.items()
        }
        self.optimizers = list(dict.fromkeys(phase.optimizer for phase in phases))
        self.trained = {v for gradients in self._gradients.values() for v in gradients}
        losses = {phase.name: phase.loss for phase in phases}
        self.logged = {
            name: ops.mean(value) if value.ndim else value
            for name, value in (losses | self.metrics).items()
        }
        """Scalars. A metric with one value for each example is averaged."""
        self._tensors = [*self.logged.values(), *self.updates.values()]
        self.nodes = ordered(self._tensors)
        found = variables_by_key(self.logged.values())
        self.weights = {key: v for key, v in found.items() if v not in averaged}
        """The model's variables by key, with frozen ones and running statistics."""
        known = set(self.weights.values())
        further = variables_by_key([*self.updates, *self.updates.values(), *found.values()])
        self.further = {key: v for key, v in further.items() if v not in known}
        """Moving averages, and the variables that only the further updates use."""
        self.changing = {key: v for key, v in self.weights.items() if not v.frozen}
        self.changing |= {
            f"optimizer/updates/{k}": v for k, v in self.further.items() if v in averaged
        }
        Objective._made = self._number = Objective._made + 1
        self._trainable = {key: v.trainable for key, v in self.weights.items()}
        self.owners = named_by_owners(self.trained)
        """Names that tell the layers of several modules apart, for statistics and reports."""
        self.frozen = self._frozen_statistics()

    def gradients(self, phase: Phase, loss: Tensor) -> Updates:
        """Those of `loss`, which stands for the phase's own, for the variables that it trains."""
        own = self._gradients[phase]
        if loss is phase.loss:
            return own
        if all(variable.trainable for variable in own):
            return phase.optimizer.gradients(loss, list(own))
        pairs = zip(own, gradients_or_none(loss, list(own)), strict=True)  # frozen since
        return {variable: gradient for variable, gradient in pairs if gradient is not None}

    def applied(self, phase: Phase, gradients: Updates) -> Updates:
        """The updates of the phase's optimiser, with its present settings."""
        settings, updates = self._applied[phase]
        same = gradients is self._gradients[phase] and settings == phase.optimizer.settings
        return updates if same else phase.optimizer.apply(gradients)

    def inputs(self, fed: Container[Value] = ()) -> list[Tensor]:
        """The placeholders that a training step needs beside `fed`."""
        return placeholders(self._tensors, fed)

    def warn_if_stale(self) -> None:
        """Name each cell that has been run again since it built a part of this graph."""
        cells = (node.origin.cell for node in self.nodes)
        for name in dict.fromkeys(cell.name for cell in cells if cell and cell.replaced):
            warn(
                f"This trainer was built on an earlier run of the cell {name!r}, so it uses the "
                f"old model and its old weights. Run the cell that makes the Trainer again, to use "
                f"what {name!r} builds now.",
                StaleGraphWarning,
            )

    def warn_if_refrozen(self) -> None:
        """Notice freezing that no trainer has been made for. A later one may be what it was for."""
        changed = [k for k, was in self._trainable.items() if self.weights[k].trainable != was]
        if changed and self._number == Objective._made:
            warn(
                f"{changed[0]} has been frozen or unfrozen since this trainer was made, which does "
                "not change what it trains. Make a new nf.Trainer."
            )

    def _frozen_statistics(self) -> set[Value]:
        """The running statistics of layers that are frozen, or whose weights no phase trains."""
        chosen = self.trained | {v for phase in self.phases for v in phase.variables or ()}
        weights: dict[int, set[Value]] = {}
        for node in self.nodes:
            read = (x for x in node.inputs if isinstance(x, Variable) and x.trainable)
            weights.setdefault(_call_of(node), set()).update(read)
        frozen = set()
        for node in (node for node in self.nodes if node.op is modes.track):
            average, own = node.inputs[1], weights[_call_of(node)] if node.origin.scope else set()
            left_out = own and not own & chosen and average not in chosen
            if left_out or (isinstance(average, Variable) and average.frozen):
                frozen.add(average)
        return frozen


def placeholders(tensors: Iterable[Value], fed: Container[Value] = ()) -> list[Tensor]:
    """Those that `tensors` need beside `fed`, in the order in which they were made."""
    nodes = [node for node in ordered(tensors, fed) if node.op is placeholder_op]
    return [cast(Tensor, node.outputs[0]) for node in sorted(nodes, key=lambda n: n.serial)]


def checked_phases(loss: Any, optimizer: Any, variables: Any) -> list[Phase]:
    """The phases in a trainer's arguments. A loss and an optimiser are one, called "loss"."""
    phases = list(loss) if isinstance(loss, list | tuple) else [loss]
    if not any(isinstance(phase, Phase) for phase in phases):
        if isinstance(loss, list | tuple):
            raise misfit(
                "A trainer takes one loss, or a list of phases",
                "Add the losses up, or give each to an nf.Phase(name, loss, optimizer).",
            )
        return [Phase("loss", loss, optimizer, variables)]
    if not all(isinstance(phase, Phase) for phase in phases):
        raise misfit("This list holds more than phases", "Give each loss to an nf.Phase.")
    if optimizer is not None or variables is not None:
        raise misfit("Each phase has its own optimiser and variables", "Give the Trainer none.")
    return phases


def _call_of(node: Node) -> int:
    """What the nodes of one call of a layer have in common."""
    return id(node.origin.scope[-1]) if node.origin.scope else 0


def _checked_metrics(metrics: Any, losses: list[str]) -> dict[str, Tensor]:
    metrics = {} if metrics is None else metrics
    example = 'Write, for example, metrics={"accuracy": nf.accuracy(logits, y)}.'
    if not isinstance(metrics, Mapping):
        raise misfit(f"metrics is a dict, not a {type(metrics).__name__}", example)
    for name, metric in metrics.items():
        if not isinstance(name, str) or not isinstance(metric, Tensor):
            raise misfit(f"metrics maps names to tensors, not {name!r} to {metric!r}", example)
    names = [*losses, *metrics]
    for name in names:
        if names.count(name) > 1 or name.removeprefix("val_") in set(names) - {name}:
            what = "metric" if name in metrics else "phase"
            raise GraphError(f"The history already uses the name {name!r}. Rename that {what}.")
    return dict(metrics)


def _checked_updates(updates: Any) -> Updates:
    if not isinstance(updates, Mapping | None):
        raise misfit(
            f"updates is a dict from variables to next values, not a {type(updates).__name__}",
            "Write, for example, updates=ema.updates(). Join several with |.",
        )
    checked = {}
    for variable, value in (updates or {}).items():
        if not isinstance(variable, Variable):
            raise misfit(f"Only a variable can be updated, but {variable!r} is a key of updates")
        checked[variable] = new = as_tensor(value, variable.dtype)
        if new.shape != variable.shape:
            raise GraphError(
                f"The update of {name_of(variable)} needs its shape, {variable.shape}, but has "
                f"{new.shape}.\n{lines_of([variable, new])}"
            )
    return checked
