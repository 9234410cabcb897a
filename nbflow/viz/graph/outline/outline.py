"""An outline: everything that a picture could show, as items in a tree of blocks that can fold."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from nbflow.ir.dims import Shape
from nbflow.ir.graph import Node, Value
from nbflow.ir.origin import Origin, Scope
from nbflow.ops.core.tensor import Variable

Role = Literal["feed", "variable", "constant", "op", "port", "update", "kernel", "fetch", "block"]
Flow = Literal["data", "next", "write", "transfer"]
"""What an arrow stands for: an operand, a loop's next value, an update, or a copy to a device."""


class Link(NamedTuple):
    """One thing that an item takes from another."""

    source: Item
    shape: Shape
    value: Value | None = None
    flow: Flow = "data"


@dataclass(eq=False, slots=True, repr=False)
class Item:
    """What becomes one box, unless it is folded away: usually a node."""

    role: Role
    what: str
    """The op."""
    origin: Origin
    order: float
    parent: Block
    values: tuple[Value, ...] = ()
    name: str = ""
    """What the user calls it."""
    details: tuple[str, ...] = ()
    links: list[Link] = field(default_factory=list)
    fetched: bool = False
    in_body: bool = False
    """Inside a loop or a branch, where it has no single value."""
    whole_call: bool = False
    """It stands for all the nodes of one call."""
    nodes: list[Node] = field(default_factory=list)
    """Those that it stands for."""
    device: str = ""
    nbytes: int = 0
    """In the outline of a plan, the size of what it stores."""

    @property
    def is_source(self) -> bool:
        return self.role in ("feed", "variable", "constant")

    @property
    def parameters(self) -> int:
        trained = (v for v in self.values if isinstance(v, Variable) and v.trainable)
        return sum(math.prod(variable.sizes) for variable in trained)


@dataclass(eq=False, repr=False)
class Block:
    """A scope, a call of a module, a loop's body, or a stretch of graph that repeats."""

    name: str = ""
    kind: str = ""
    """The class of a module."""
    parent: Block | None = None
    children: list[Item | Block] = field(default_factory=list)
    repeats: bool = False
    """If so, the children are blocks that are all alike, and a picture shows one of them."""
    aside: bool = False
    """It is not the model, and opens by itself only in a small picture."""
    scopes: dict[object, Block] = field(default_factory=dict)

    def add(self, name: str, kind: str = "") -> Block:
        """A new block inside this one."""
        block = Block(name, kind, self)
        self.children.append(block)
        return block

    def adopt(self, children: Iterable[Item | Block]) -> None:
        self.children = list(children)
        for child in self.children:
            child.parent = self

    def enter(self, role: str, scopes: Sequence[Scope]) -> Block:
        """The block for nodes of this role and scope. Each entry into a scope has its own."""
        block = self
        if role != "forward":
            if role not in self.scopes:
                self.scopes[role] = self.add(f"{role}s")
            block = self.scopes[role]
            block.aside = True
        for scope in scopes:
            if id(scope) not in block.scopes:
                block.scopes[id(scope)] = block.add(str(scope), scope.kind)
            block = block.scopes[id(scope)]
        return block

    def items(self) -> Iterator[Item]:
        """Every item inside, at any depth."""
        stack = self.children[::-1]
        while stack:
            child = stack.pop()
            if isinstance(child, Item):
                yield child
            else:
                stack += child.children[::-1]

    def blocks(self) -> list[Block]:
        """This block and all inside it, each before its children."""
        found = [self]
        for block in found:
            found += [child for child in block.children if isinstance(child, Block)]
        return found

    @cached_property
    def order(self) -> float:
        return min((item.order for item in self.items()), default=0)

    @property
    def parameters(self) -> int:
        return sum(item.parameters for item in self.items())


def ancestors(part: Item | Block) -> list[Block]:
    """The blocks around `part`, the outermost first."""
    found = []
    block = part.parent
    while block is not None:
        found.append(block)
        block = block.parent
    return found[::-1]
