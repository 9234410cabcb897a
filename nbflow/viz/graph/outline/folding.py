"""Choosing which blocks of an outline a picture shows open, and which as one box."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from nbflow.viz.graph.outline.outline import Block, Item, ancestors

COMFORTABLE = 36
"""Blocks open by themselves for as long as the picture stays within this many boxes."""

_LARGE, _OVERVIEW = 10**6, 10
"""A model with this many parameters gets only this many boxes, so that it fits a screen."""

MOST_BOXES = 300
"""Layout takes much more than twice as long for twice the boxes."""

_ROOM_FOR_DETAIL = 20
"""The same for the insides of layers, and for gradients and updates."""


class Folding(NamedTuple):
    """The open blocks, each with the block whose children it shows: itself, or one round."""

    shown: dict[Block, Block]
    cramped: bool = False
    """Some block that was asked for stayed folded, for want of room."""

    def parts(self, block: Block) -> list[Item | Block]:
        """What is in sight inside an open block."""
        found: list[Item | Block] = []
        for child in self.shown[block].children:
            found.append(child)
            if isinstance(child, Block) and child in self.shown:
                found += self.parts(child)
        return found

    def boxes(self, root: Block) -> int:
        return sum(part not in self.shown for part in self.parts(root))

    def opening(self, blocks: Iterable[Block]) -> Folding:
        return Folding(self.shown | {block: _contents(block) for block in blocks})

    def closing(self, block: Block) -> Folding:
        return Folding({other: shown for other, shown in self.shown.items() if other is not block})


def fold(root: Block, depth: int | None = None, focus: Item | None = None) -> Folding:
    """Open `depth` levels of blocks, or as many as read well, and all the way to `focus`."""
    shown = {root: root}
    path = ancestors(focus) if focus else []
    for at, block in enumerate(path):
        shown[block] = path[at + 1] if block.repeats else block
    boxes, cramped = Folding(shown).boxes(root), False
    layers: list[Block] = []
    asides: list[Block] = []
    most = _OVERVIEW if root.parameters >= _LARGE else COMFORTABLE

    def opens(blocks: list[Block], room: int) -> bool:
        nonlocal boxes
        more = sum(len(_contents(block).children) - 1 for block in blocks)
        if more > 0 and boxes + more > room:
            return False
        boxes += more
        shown.update({block: _contents(block) for block in blocks})
        return True

    level, levels = [root], 0
    while level and (depth is None or levels < depth):
        inside = [c for block in level for c in shown[block].children if isinstance(c, Block)]
        for alike in _by_kind(block for block in inside if block not in shown):
            if depth is not None:
                cramped |= not opens(alike, MOST_BOXES)
            elif alike[0].aside:
                asides += alike
            elif all(map(_is_layer, alike)):
                layers += alike
            else:
                the_model = not levels and 2 * alike[0].parameters > root.parameters
                opens(alike, COMFORTABLE if the_model and alike[0].kind else most)
        level, levels = [block for block in inside if block in shown], levels + 1
    opens(layers, min(most, _ROOM_FOR_DETAIL))
    for aside in asides:
        opens(aside.blocks(), min(most, _ROOM_FOR_DETAIL))
    return Folding(shown, cramped)


def _is_layer(block: Block) -> bool:
    """A module with no parts. Its name says what it does, so these open last, and all or none."""
    simple = all(isinstance(child, Item) for child in block.children)
    return simple and bool(block.kind)


def _by_kind(blocks: Iterable[Block]) -> list[list[Block]]:
    """Blocks grouped by kind. A group opens together, so that equal blocks look equal."""
    groups = defaultdict(list)
    for block in blocks:
        groups[block.aside, block.kind or block.name.rstrip("0123456789")].append(block)
    return list(groups.values())


def _contents(block: Block) -> Block:
    """What an open block shows. For a repeat, the first round, or the last if that is named."""
    if not block.repeats:
        return block
    first, last = block.children[0], block.children[-1]
    assert isinstance(first, Block) and isinstance(last, Block)
    named = any(item.fetched or (item.name and not item.is_source) for item in last.items())
    shown = last if named else first
    return _contents(shown) if shown.repeats else shown
