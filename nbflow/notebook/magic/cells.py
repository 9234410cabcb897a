"""Runs of `%%nbflow` cells: what each one built, and which earlier run it replaces."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from nbflow.ir.graph import Value, next_serial
from nbflow.ir.origin import CellRun
from nbflow.ir.traversal import OlderThan, ordered
from nbflow.nn.module import Module
from nbflow.ops.core.tensor import Variable
from nbflow.optim.optimizer import Optimizer
from nbflow.viz.graph.outline.names import bound


class Cell:
    """One run of a cell, with weak references to the variables and optimisers that it built."""

    def __init__(self, name: str | None, assigned: list[str]) -> None:
        self.name = name
        self.assigned = set(assigned)
        self.run = CellRun(name or ", ".join(assigned))
        """What its nodes remember of it."""
        self.names: set[str] = set()
        """The Python names that it bound to tensors, modules and optimisers."""
        self.variables: WeakValueDictionary[str, Variable] = WeakValueDictionary()
        """By path: a Python name, and then attributes."""
        self.optimizers: WeakValueDictionary[str, Optimizer] = WeakValueDictionary()
        """By Python name and kind."""
        self.builds_on: set[CellRun | None] = set()
        self._visited = next_serial()

    def note(self, bindings: Mapping[str, Any]) -> None:
        """Take in what the cell has bound so far. A variable keeps the first path it is seen by."""
        tensors, modules = bound(bindings, Value), bound(bindings, Module)
        holders = {
            name: getattr(x, "__dict__", {}).get("optimizer") for name, x in bindings.items()
        }
        optimizers = bound(holders, Optimizer) | bound(bindings, Optimizer)
        found = [*tensors.values(), *modules.values(), *optimizers.values()]
        self.names.update(name.partition("[")[0] for name in found)

        paths = dict(tensors)
        for module, name in modules.items():
            paths |= {variable: f"{name}.{path}" for path, variable in module.variables().items()}
        for node in ordered(tensors, OlderThan(self._visited)):
            self.builds_on.update(x.node.origin.cell for x in node.inputs)
            if isinstance(y := node.outputs[0], Variable) and node.origin.role == "forward":
                paths.setdefault(y, y.name)
        self._visited = next_serial()

        known = set(self.variables.values())
        for optimizer, name in optimizers.items():
            if self.built(optimizer.count) and optimizer not in set(self.optimizers.values()):
                _file(self.optimizers, f"{name} ({type(optimizer).__name__})", optimizer)
        known.update(v for o in self.optimizers.values() for v in (o.lr, o.count))
        for value in sorted(paths, key=lambda value: value.node.serial):
            if isinstance(value, Variable) and self.built(value) and value not in known:
                _file(self.variables, paths[value], value)

    def built(self, value: Value) -> bool:
        return value.node.origin.cell is self.run

    def likeness(self, earlier: Cell) -> float:
        """How like `earlier` this run is, from 0 to 1. From a half up, it is the same cell."""
        if self.name or earlier.name:
            return float(self.name == earlier.name)
        if earlier.run in self.builds_on or earlier.names.isdisjoint(self.assigned):
            return 0
        shared = len(earlier.assigned & self.assigned) / len(earlier.assigned | self.assigned)
        return max(shared, 0.5 * (earlier.names <= self.assigned))


def _file(entries: WeakValueDictionary[str, Any], path: str, entry: Any) -> None:
    """Add `entry` under `path`, with a number if that path is taken."""
    unique, uses = path, 1
    while unique in entries:
        uses += 1
        unique = f"{path}#{uses}"
    entries[unique] = entry
