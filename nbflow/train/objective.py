"""The graph of a training step: its loss, metrics, gradients and updates."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, cast

from nbflow import ops
from nbflow.ir.errors import GraphError, StaleGraphWarning
from nbflow.ir.graph import Value
from nbflow.ir.messages import warn
from nbflow.ir.traversal import ordered
from nbflow.nn.module import by_path
from nbflow.ops.core.sources import placeholder_op
from nbflow.ops.core.tensor import Tensor, Variable
from nbflow.optim.optimizer import Optimizer


class Objective:
    """A loss, the metrics that are logged beside it, and the updates that lower it."""

    def __init__(
        self, loss: Tensor, metrics: Mapping[str, Tensor], optimizer: Optimizer, variables: Any
    ) -> None:
        self.loss, self.metrics, self.optimizer = loss, metrics, optimizer
        self.gradients = optimizer.gradients(loss, variables)
        self.updates = optimizer.apply(self.gradients)
        self.logged = {
            name: ops.mean(value) if value.ndim else value
            for name, value in {"loss": loss, **metrics}.items()
        }
        """Scalars. A metric with one value for each example is averaged."""
        self._nodes = ordered(self.logged.values())

    def inputs(self, fed: Container[Value] = ()) -> list[Tensor]:
        """The placeholders that are needed beside `fed`, in the order in which they were made."""
        nodes = [node for node in ordered(self.logged.values(), fed) if node.op is placeholder_op]
        return [cast(Tensor, node.outputs[0]) for node in sorted(nodes, key=lambda n: n.serial)]

    def weights(self) -> dict[str, Variable]:
        """The model's variables by path, with frozen ones and running statistics."""
        return by_path(x for n in self._nodes if isinstance(x := n.outputs[0], Variable))

    def warn_if_stale(self) -> None:
        """Name each cell that has been run again since it built a part of this graph."""
        cells = (node.origin.cell for node in self._nodes)
        for name in dict.fromkeys(cell.name for cell in cells if cell and cell.replaced):
            warn(
                f"This trainer was built on an earlier run of the cell {name!r}, so it uses the "
                f"old model and its old weights. Run the cell that makes the Trainer again, to use "
                f"what {name!r} builds now.",
                StaleGraphWarning,
            )


def checked_metrics(metrics: Any) -> dict[str, Tensor]:
    """A user's metrics, by name."""
    if metrics is None:
        return {}
    example = 'Write, for example, metrics={"accuracy": nf.accuracy(logits, y)}.'
    if not isinstance(metrics, Mapping):
        raise GraphError(f"metrics is a dict, not a {type(metrics).__name__}. {example}")
    for name, metric in metrics.items():
        if not isinstance(name, str) or not isinstance(metric, Tensor):
            raise GraphError(
                f"metrics maps names to tensors, not {name!r} to {metric!r}. {example}"
            )
        if name == "loss" or name.removeprefix("val_") in {"loss", *metrics} - {name}:
            raise GraphError(f"The history already uses the name {name!r}. Rename that metric.")
    return dict(metrics)
