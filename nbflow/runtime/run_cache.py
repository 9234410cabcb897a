"""The steps behind `Session.run` and `Trainer.predict`, which are found again by their fetches.

A loop such as `for ...: run(logits[-1], feeds)` builds new fetches at each pass. So when a line
keeps asking for new steps, its graphs are compared node by node, and equal ones share a step.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from nbflow.ir import dims, origin
from nbflow.ir.graph import Kind, Node, Value
from nbflow.ir.messages import warn
from nbflow.ir.traversal import ordered
from nbflow.ops.core.record import LiftedOp, UserOp
from nbflow.ops.core.sources import placeholder_op, variable_op
from nbflow.runtime.step import Feeds
from nbflow.support.lru import recall

_T = TypeVar("_T")
_MOST_KEPT = 64

_LARGEST_CONSTANT = 4096
"""Bytes. A larger one equals only itself."""

_PATIENCE = 16
"""How often a line may compile the same ops with other settings, before it gets a warning."""


class _Description(NamedTuple):
    """Graphs with equal descriptions compute the same."""

    wiring: tuple[Hashable, ...]
    """The ops, their lines and operands, and which variables and feeds they read."""
    settings: tuple[Hashable, ...]
    """The attributes of each node."""


@dataclass
class _Line:
    """A line that calls `run`, and the latest graph that it had to compile."""

    misses: int = 0
    latest: _Description | None = None
    variations: int = 0
    """How many graphs in a row have differed only in their settings."""

    def compiles(self, new: _Description, nodes: Sequence[Node]) -> None:
        old, self.latest = self.latest, new
        alike = old and old.wiring == new.wiring and old.settings != new.settings
        self.variations = self.variations + 1 if alike else 0
        if old and self.variations == _PATIENCE:
            pairs = zip(nodes, old.settings, new.settings, strict=True)
            node = next(node for node, before, now in pairs if before != now)
            name = node.origin.call or node.op.name
            warn(
                f"This line compiles a new step each time, because {name} is built anew, with "
                f"other numbers or code.\n  {node.origin}\n"
                "Build it once, before the loop, and feed what changes."
            )


class RunCache(Generic[_T]):
    """The most recently used steps, or whatever else is made for a list of tensors."""

    def __init__(self) -> None:
        self._same: dict[Hashable, _T] = {}
        """By the very tensors."""
        self._equal: dict[Hashable, _T] = {}
        """By the description of their graph."""
        self._lines: dict[Hashable, _Line] = {}

    def find(
        self, form: Hashable, values: Sequence[Value], feeds: Feeds | None, new: Callable[[], _T]
    ) -> _T:
        """The step for `values`, or else `new()`. `form` is all else that has to be the same."""
        # An equal graph's step cannot be fed this one's nodes, so the feeds are a part of the key.
        key = form, tuple(values), tuple(feeds) if type(feeds) is dict else None
        return recall(self._same, key, self._equal_or_new, _MOST_KEPT, form, values, feeds, new)

    def _equal_or_new(
        self, form: Hashable, values: Sequence[Value], feeds: Feeds | None, new: Callable[[], _T]
    ) -> _T:
        frame = origin.user_frame()
        line = recall(self._lines, (frame.f_code.co_filename, frame.f_lineno), _Line, _MOST_KEPT)
        line.misses += 1
        if line.misses == 1 or (type(feeds) is not dict and feeds is not None):
            return new()
        nodes = ordered(values, cut := set(feeds or ()))
        key = form, (description := _described(values, nodes, cut))
        if key not in self._equal:
            line.compiles(description, nodes)
        return recall(self._equal, key, new, _MOST_KEPT)

    def forget(self, unwanted: Callable[[_T], bool] = lambda step: True) -> None:
        """Drop some steps, or all."""
        self._same, self._equal = (
            {key: step for key, step in steps.items() if not unwanted(step)}
            for steps in (self._same, self._equal)
        )
        self._lines.clear()


def _described(
    values: Sequence[Value], nodes: Sequence[Node], fed: Container[Value]
) -> _Description:
    numbers = {node: number for number, node in enumerate(nodes)}

    def places(some: Sequence[Value]) -> Hashable:
        return tuple([(x.node if x in fed else numbers[x.node], x.position) for x in some])

    def wiring(node: Node) -> Hashable:
        if node.op in (placeholder_op, variable_op):
            return node
        at = node.origin
        return node.op.name, places(node.inputs), at.file, at.line, at.device, at.role, at.cell

    def settings(node: Node) -> Hashable:
        # A user's code can read what has changed since, so a node with any equals only itself.
        if node.op.kind is Kind.HOST or isinstance(node.op, UserOp | LiftedOp):
            return node
        return node.op, node.origin.recomputed, _comparable(tuple(node.attrs.items()), node)

    return _Description((*map(wiring, nodes), places(values)), tuple(map(settings, nodes)))


def _comparable(attr: Any, node: Node) -> Hashable:
    """An attribute of `node` as a key. It tells 0.0 from -0.0, and 1 from 1.0."""
    if isinstance(attr, tuple):
        return type(attr), *[_comparable(each, node) for each in attr]
    if isinstance(attr, np.ndarray | np.generic | float):
        array = np.asarray(attr)
        small = array.nbytes <= _LARGEST_CONSTANT
        return (array.dtype, array.shape, array.tobytes()) if small else node
    plain = attr is None or isinstance(attr, int | str | np.dtype | dims.Size)
    return (type(attr).__name__, attr) if plain else node
