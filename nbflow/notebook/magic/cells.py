"""Runs of `%%nbflow` cells: what each one built, and which earlier run it replaces."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from nbflow.ir.graph import Value, next_serial
from nbflow.ir.origin import CellRun
from nbflow.ir.traversal import OlderThan, ordered
from nbflow.nn.module import Module
from nbflow.notebook.magic.body import Body
from nbflow.ops.core.tensor import Variable
from nbflow.optim import EMA, Optimizer
from nbflow.train.objective import Phase
from nbflow.train.trainer import Trainer
from nbflow.viz.graph.outline.names import bound

_streams: WeakKeyDictionary[CellRun, str] = WeakKeyDictionary()
"""The name of the random stream that each run drew from."""


class Cell:
    """One run of a cell, with weak references to the variables and optimisers that it built."""

    def __init__(self, name: str | None, body: Body, place: str | None) -> None:
        self.name, self.assigned = name, set(body.assigned)
        self.place = place
        """The front end's id of the cell, if it sends one."""
        self.run = CellRun(name or ", ".join(body.assigned))
        """What its nodes remember of it."""
        self.stream = _streams[self.run] = _free_stream(self.run.name, body.inputs())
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
        tensors, modules = dict(bound(bindings, Value)), bound(bindings, Module)
        optimizers = _optimizers(bindings)
        found = [*tensors.values(), *(name for _, name in modules), *optimizers.values()]
        self.names.update(name.partition("[")[0] for name in found)

        paths = dict(tensors)
        for module, name in modules:
            paths |= {variable: f"{name}.{path}" for path, variable in module.variables().items()}
        for ema, name in bound(bindings, EMA):
            paths |= {average: f"{name}.{average.label}" for average in ema.averages.values()}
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

    def likeness(self, earlier: Cell, keep: bool) -> float:
        """How like `earlier` this run is. From a half up, it is the same cell."""
        if self.name and self.name == earlier.name:
            return 2
        if self.name or earlier.name:  # the name was added, removed or changed, or it is another
            same_place = self.place and self.place == earlier.place
            if not (same_place or (keep and not (self.name and earlier.name))):
                return 0
        if earlier.run in self.builds_on or earlier.names.isdisjoint(self.assigned):
            return 0
        shared = len(earlier.assigned & self.assigned) / len(earlier.assigned | self.assigned)
        return max(shared, 0.5 * (earlier.names <= self.assigned))


def _optimizers(bindings: Mapping[str, Any]) -> dict[Optimizer, str]:
    """Each optimiser with its Python name, or else that of the trainer or phase that has it."""
    found = {phase.optimizer: name for phase, name in bound(bindings, Phase)}
    for trainer, name in bound(bindings, Trainer):
        several = len(trainer.phases) > 1
        found = {p.optimizer: name + f".{p.name}" * several for p in trainer.phases} | found
    return found | dict(bound(bindings, Optimizer))


def _free_stream(name: str, inputs: Mapping[str, Any]) -> str:
    """The stream called `name`, unless the cell builds on something that was drawn from it."""
    values = [value for value, _ in bound(inputs, Value)]
    values += [v for module, _ in bound(inputs, Module) for v in module.variables().values()]
    taken = {_streams.get(run) for run in {node.origin.cell for node in ordered(values)} if run}
    numbered = (f"{name}#{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _file(entries: WeakValueDictionary[str, Any], path: str, entry: Any) -> None:
    """Add `entry` under `path`, with a number if that path is taken."""
    unique, uses = path, 1
    while unique in entries:
        uses += 1
        unique = f"{path}#{uses}"
    entries[unique] = entry
