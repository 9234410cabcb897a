"""Giving an outline the structure that lets any graph fold into a few boxes.

Repeats become blocks, each variable moves to the block that uses it, and whatever is still too long
to draw is cut into parts.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from nbflow.ir.graph import Function, Kind, Node
from nbflow.viz.graph.outline.names import Names
from nbflow.viz.graph.outline.outline import Block, Item, Link, ancestors
from nbflow.viz.graph.outline.repeats import Repeat, find_repeats

_MOST_CHILDREN = 90
_PARTS = 12
_MOST_SOURCES = 40
_SHUT_OUT = -1e4
"""An additive mask has this much, or less, where attention may not look."""

Part = Item | Block


def arrange(root: Block, names: Names, *, repeats: bool = True) -> Block:
    """Restructure `root` in place, and return it."""
    items = list(root.items())
    users: dict[Item, list[Item]] = defaultdict(list)
    for item in items:
        for link in item.links:
            if link.flow == "data":
                users[link.source].append(item)
    _postpone_slices(items, users)
    blocks = root.blocks()
    for block in reversed(blocks):  # a branch that only passes values on is left empty, and goes
        block.children = [
            c for c in block.children if (c.children if isinstance(c, Block) else not c.is_source)
        ]
    signatures = _Signatures(users)
    for block in reversed(blocks):
        block.children.sort(key=lambda child: child.order)
        signatures.note(block)
        if repeats:
            _fold_repeats(block, signatures)
    for block in root.blocks():
        _cut_into_parts(block)
    starts = {source: block for block in reversed(root.blocks()) for source in _starts(block)}
    for item in items:
        if item.is_source:
            item.parent = _enclosing_block(item, users[item], root)
            if item in starts and starts[item] in ancestors(item):
                item.parent = starts[item].parent or root
            item.parent.children.append(item)
    for block in root.blocks():
        _bundle_sources(block)
        if block.kind and block.name == block.kind:
            variables = {
                v for item in block.items() if item.role == "variable" for v in item.values
            }
            block.name = names.of_module(block.kind, variables) or block.name
    return root


def _postpone_slices(items: list[Item], users: dict[Item, list[Item]]) -> None:
    """Move slices that were all taken before a Python loop to the rounds that use them."""
    for item in sorted(items, key=lambda item: -item.order):
        if item.role == "op" and len(users[item]) == 1 and users[item][0].role == "op":
            kind = item.values[0].node.op.kind
            if kind in (Kind.VIEW, Kind.WINDOW) and item.parent in ancestors(users[item][0]):
                item.order = users[item][0].order - 1e-3


class _Signatures:
    """Numbers that are equal for parts that look alike, and the sizes of those parts."""

    def __init__(self, users: dict[Item, list[Item]]) -> None:
        self._users = users
        self._numbers: dict[Hashable, int] = {}
        self._blocks: dict[Block, tuple[int, int]] = {}

    def note(self, block: Block) -> None:
        children = [self.of(child) for child in block.children]
        key = block.kind or re.sub(r"\d+", "", block.name), *(number for number, _ in children)
        self._blocks[block] = self._number(key), sum(size for _, size in children)

    def of(self, part: Part) -> tuple[int, int]:
        if isinstance(part, Block):
            return self._blocks[part]
        operands = [link.shape for link in part.links]
        results = [value.shape for value in part.values]
        inside = tuple(map(_settings, part.nodes)), *(_mask(link) for link in part.links)
        key = part.what.partition("(")[0], part.device, inside, *operands, None, *results
        own = sum(k.source.is_source and len(self._users[k.source]) == 1 for k in part.links)
        return self._number(key), 1 + own

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _settings(node: Node) -> Hashable:
    """What a node does, apart from what may change from round to round: positions and keys."""
    moves = node.op.kind in (Kind.WINDOW, Kind.FORMULA)
    plain = (
        (name, value)
        for name, value in node.attrs.items()
        if isinstance(value, bool | str | int | float | tuple) and not isinstance(value, Function)
    )
    return node.op.name, *(() if moves else map(repr, plain))


def _mask(link: Link) -> Hashable:
    """Which elements a constant operand shuts out, if it is a mask. Other constants are data."""
    node = link.value.node if link.value is not None else None
    data = node.attrs.get("value") if node and link.source.role == "constant" else None
    if not isinstance(data, np.ndarray) or data.dtype.kind not in "bf":
        return None
    shut = ~data if data.dtype.kind == "b" else data <= _SHUT_OUT
    return hash(shut.tobytes()) if shut.any() else None


def _fold_repeats(block: Block, signatures: _Signatures) -> None:
    children = block.children
    if len(children) < 2:
        return
    numbers, sizes = zip(*map(signatures.of, children), strict=True)
    for repeat in reversed(find_repeats(numbers, sizes)):
        start, period = _first_of_round(children, repeat), repeat.period
        stop = start + period * repeat.rounds
        rounds = [
            _round(children[at : at + period], signatures) for at in range(start, stop, period)
        ]
        first, last = rounds[0], rounds[-1]
        name = first.name if first.name == last.name else f"{first.name} … {last.name}"
        folded = Block(name, first.kind, block, repeats=True)
        folded.adopt(rounds)
        children[start:stop] = [folded]


def _first_of_round(children: list[Part], repeat: Repeat) -> int:
    """Where a repeat begins: at the earliest line of the user's loop, or as late as it can."""

    def line(at: int) -> int:
        child = children[at]
        return (child if isinstance(child, Item) else next(child.items())).origin.line

    return min(reversed(range(repeat.start, repeat.start + repeat.slack + 1)), key=line)


def _round(parts: list[Part], signatures: _Signatures) -> Block:
    if len(parts) == 1 and isinstance(parts[0], Block):
        return parts[0]
    block = Block()
    block.adopt(parts)
    _fold_repeats(block, signatures)
    return block


def _cut_into_parts(block: Block) -> None:
    children = block.children
    if len(children) > _MOST_CHILDREN and not block.repeats:
        size = math.ceil(len(children) / _PARTS)
        parts: list[Block] = []
        for start in range(0, len(children), size):
            parts.append(Block(f"part {len(parts) + 1}"))
            parts[-1].adopt(children[start : start + size])
            _cut_into_parts(parts[-1])
        block.adopt(parts)


def _starts(block: Block) -> Iterator[Item]:
    """The sources that a repeat's first round takes where the second takes the first's result."""
    rounds = [child.items() for child in block.children[:2] if isinstance(child, Block)]
    for first, second in zip(*rounds, strict=False) if block.repeats else ():
        for one, other in zip(first.links, second.links, strict=False):
            if one.source.is_source and not other.source.is_source:
                yield one.source


def _enclosing_block(source: Item, users: list[Item], root: Block) -> Block:
    """The innermost block around all that use `source`, gradients and updates aside."""
    forward = [user for user in users if user.origin.role == "forward" and user.role != "update"]
    paths = [ancestors(user) for user in {u.parent: u for u in forward or users}.values()]
    shared = [level[0] for level in zip(*paths, strict=False) if len(set(level)) == 1]
    if source.role == "feed":  # feeds stay in sight, unless each round has its own
        while shared and not (shared[-1].parent and shared[-1].parent.repeats):
            shared.pop()
    while shared and shared[-1].repeats:
        shared.pop()
    return shared[-1] if shared else root


def _bundle_sources(block: Block) -> None:
    sources = [c for c in block.children if isinstance(c, Item) and c.is_source]
    if len(sources) > _MOST_SOURCES:
        block.children = [c for c in block.children if isinstance(c, Block) or not c.is_source]
        for role in dict.fromkeys(source.role for source in sources):
            bundle = block.add(f"{role}s")
            bundle.adopt(source for source in sources if source.role == role)
            _cut_into_parts(bundle)
