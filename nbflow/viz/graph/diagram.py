"""The view model: the boxes, frames and arrows of one picture, with all their text."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nbflow.ir import dims
from nbflow.ir.graph import Value
from nbflow.ir.messages import counted
from nbflow.viz.graph.outline.folding import Folding
from nbflow.viz.graph.outline.outline import Block, Flow, Item, Link, Role, ancestors

Tone = Literal["detail", "value", "gradient", "cost"]

_HOW_TO_OPEN = "To open it, use nf.explore, or give nf.draw a depth."

_MOST_RESULTS = 4
"""How many of the fetches inside a folded block get a box of their own."""


class Line(NamedTuple):
    text: str
    tone: Tone = "detail"


@dataclass(eq=False)
class Box:
    """One box of the picture: an item, or a folded block."""

    role: Role
    title: str
    lines: list[Line]
    tooltip: list[str]
    values: list[Value] = field(default_factory=list)
    """Whose numbers it can show."""
    fetched: bool = False
    bad: bool = False
    heat: float | None = None
    """Its cost, as a share of the highest in the picture."""
    device: int | None = None
    """Which of the picture's devices it is on, if there are several."""


@dataclass(eq=False)
class Frame:
    """The border drawn around an open block."""

    title: str = ""
    contents: list[Box | Frame] = field(default_factory=list)


class Arrow(NamedTuple):
    tail: Box
    head: Box
    label: str
    flow: Flow = "data"


class Diagram:
    """The boxes and arrows that show an outline, given which of its blocks are open."""

    def __init__(self, root: Block, folding: Folding) -> None:
        self._folding = folding
        self.boxes: list[Box] = []
        self.arrows: list[Arrow] = []
        self.notes: list[str] = []
        """Sentences to print below the picture."""
        self.totals: list[str] = []
        """More of those, which the text version leaves out: they vary from machine to machine."""
        self.readings: list[str] = []
        """Its main numbers, for the text version."""
        self.box_of: dict[Item, Box] = {}
        """The box that stands for an item. Rounds of a repeat share the boxes of the one shown."""
        self.own: dict[Item, Box] = {}
        """The items that are in sight themselves."""
        self._rounds: dict[Item, dict[Block, int]] = defaultdict(dict)
        self._asides: set[Box] = set()
        self._hidden: dict[Item, set[Block]] = defaultdict(set)
        """For an item in a round that is not shown, the repeats that hide it."""
        self.top = self._frame(root)
        self._connect(root)
        self._thin_out_asides()

    def _frame(self, block: Block) -> Frame:
        shown = self._folding.shown[block]
        frame = Frame("  ·  ".join([title_of(block), *_facts(block)]))
        for child in shown.children:
            if isinstance(child, Item):
                frame.contents.append(self._item_box(child))
            elif child in self._folding.shown:
                frame.contents.append(self._frame(child))
            else:
                frame.contents += self._folded_boxes(child)
        if block.repeats:
            frame.title += f"  ·  no. {self._share_boxes(block, shown)} shown"
        return frame

    def _item_box(self, item: Item) -> Box:
        name = _short_name(item)
        details = [item.what] if name and item.role in ("op", "kernel", "constant") else []
        if item.role in ("feed", "variable") or item.fetched:
            details += [dims.show(value.shape) for value in item.values[:1] if value.shape]
        lines = [Line(text) for text in (*details, *item.details) if text != "constant"]
        values = [] if item.in_body else list(item.values)
        box = Box(item.role, name or item.what, lines, _tooltip(item), values, item.fetched)
        self.box_of[item] = self.own[item] = box
        self.boxes.append(box)
        return box

    def _folded_boxes(self, block: Block) -> list[Box]:
        items = list(block.items())
        work = [item for item in items if item.role in ("op", "kernel")]
        size = counted(len(work or items), work[0].role if work else items[0].role)
        lines = [Line(fact) for fact in _facts(block) or [size]]
        tooltip = [f"{title_of(block)}: {size}, folded", str(items[0].origin), _HOW_TO_OPEN]
        boxes = [Box("block", title_of(block), lines, tooltip)]
        self.box_of.update(dict.fromkeys(items, boxes[0]))
        self._asides.update(boxes * block.aside)
        fetched = [item for item in items if item.fetched]
        boxes[0].fetched = len(fetched) > _MOST_RESULTS
        for item in [] if boxes[0].fetched else fetched:
            result = Box("fetch", item.name or item.what, [], _tooltip(item), list(item.values))
            self.arrows.append(Arrow(boxes[0], result, _shape(item.values[0].shape)))
            boxes.append(result)
        self.boxes += boxes
        return boxes

    def _share_boxes(self, repeat: Block, shown: Block) -> int:
        """Map the items of a repeat's hidden rounds to the shown round's boxes; give its number."""
        twins = [item for item in shown.items() if not item.is_source]
        sources = [item for item in shown.items() if item.is_source]
        numbered = 1
        for number, round_ in enumerate(repeat.children, 1):
            assert isinstance(round_, Block)
            if round_ is shown or round_ is shown.parent:
                numbered = number
            own = (item for item in round_.items() if item.is_source)
            for item, twin in zip(own, itertools.cycle(sources)):
                if item is not twin and item.role == twin.role:
                    self.box_of[item] = self.box_of[twin]
                    self._hidden[item].add(repeat)
                    if item.what != twin.what:  # a plain number that changes from round to round
                        _replace_text(self.box_of[twin], twin.what, "…")
            working = [item for item in round_.items() if not item.is_source]
            for at, item in enumerate(working):
                twin = twins[at % len(twins)]
                box = self.box_of[item] = self.box_of[twin]
                if item is not twin:
                    self._hidden[item].add(repeat)
                self._rounds[item][repeat] = (number * len(working) + at) // len(twins)
                box.fetched |= item.fetched and twin in self.own
                if item.what != twin.what:  # the plain number in it changes from round to round
                    _replace_text(box, twin.what, f"{twin.what.partition('(')[0]}(…)")
        return numbered

    def _connect(self, root: Block) -> None:
        carried: dict[tuple[Box, Box, Flow], dict[object, Link]] = defaultdict(dict)
        between_repeats: dict[tuple[Box, Box, Flow], dict[object, Link]] = {}
        for item in root.items():
            for at, link in enumerate(item.links):
                tail, head = self.box_of.get(link.source), self.box_of.get(item)
                flow = "next" if self._crosses_rounds(link.source, item) else link.flow
                if flow == "data" and item in self._hidden and link.source in self._hidden:
                    # The round that is shown has this arrow, unless it leads to another repeat.
                    apart = self._hidden[item].isdisjoint(self._hidden[link.source])
                    if apart and tail and head and tail is not head:
                        between_repeats[tail, head, flow] = {at: link}
                    continue
                if tail and head and (tail is not head or (flow == "next" and item in self.own)):
                    what = link.source if link.value is None else link.value
                    carried[tail, head, flow].setdefault(at if head.role == "op" else what, link)
        for (tail, head, flow), found in (between_repeats | carried).items():
            links = list(found.values())
            if head.role == "op" and tail.role != "block" and flow == "data":
                self.arrows += [Arrow(tail, head, _label(tail, [link])) for link in links[:2]]
            else:
                label = _label(tail, links) if flow == "data" else flow
                self.arrows.append(Arrow(tail, head, label, flow))
            if tail.role == "block" and flow == "data":
                seen = (k for k in links if not (k.source.in_body or k.source in self._hidden))
                leaving = (k.value for k in seen if k.value is not None)
                tail.values = list(dict.fromkeys([*tail.values, *leaving]))

    def _thin_out_asides(self) -> None:
        """Keep only the main arrows into folded gradients and updates, which read everything."""

        def main(arrow: Arrow) -> bool:
            return arrow.tail.fetched or arrow.tail.role == "fetch" or arrow.tail in self._asides

        for aside in self._asides:
            if any(main(arrow) for arrow in self.arrows if arrow.head is aside):
                self.arrows = [a for a in self.arrows if a.head is not aside or main(a)]

    def _crosses_rounds(self, source: Item, user: Item) -> bool:
        theirs = self._rounds.get(source, {})
        return any(theirs.get(r, n) != n for r, n in self._rounds.get(user, {}).items())


def title_of(block: Block) -> str:
    """The title of a block, such as `encoder`, `layers.0: Dense` or `block0 … block3 x4`."""
    name = ": ".join(dict.fromkeys(filter(None, [block.name, block.kind])))
    return f"{name or 'repeat'} x{len(block.children)}" if block.repeats else name


def _facts(block: Block) -> list[str]:
    parameters = block.parameters
    return [counted(parameters, "parameter")] if parameters else []


def _short_name(item: Item) -> str:
    """An item's name; for a variable inside its module, only the end of its path."""
    name = item.name
    if item.role == "variable":
        for block in ancestors(item):
            name = name.removeprefix(f"{block.name}.")
    return name


def _tooltip(item: Item) -> list[str]:
    origin = item.origin
    types = ", ".join(f"{dims.show(value.shape)} {value.dtype}" for value in item.values[:4])
    heading = f"{item.name}: {item.what}" if item.name else item.what
    place = [f"in {'/'.join(origin.scope)}"] * bool(origin.scope)
    device = [f"on {origin.device}"] * bool(origin.device)
    return [f"{heading}  {types}".strip(), *place, *device, *[str(origin)] * bool(origin.line)]


def _replace_text(box: Box, old: str, new: str) -> None:
    box.title = new if box.title == old else box.title
    box.lines = [Line(new) if line.text == old else line for line in box.lines]


def _shape(shape: dims.Shape) -> str:
    return dims.show(shape) if shape else ""


def _label(tail: Box, links: list[Link]) -> str:
    """The shape, unless the box says it. A named value that leaves a block is named as well."""
    if tail.role in ("feed", "variable"):
        return ""
    if len(links) > 1:
        return counted(len(links), "tensor")
    name = links[0].source.name if tail.role == "block" and links[0].source.role == "op" else ""
    return f"{name} {_shape(links[0].shape)}".strip()
