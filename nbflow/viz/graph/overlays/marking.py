"""The picture of a failed step, opened as far as the node in which the NaN began."""

from __future__ import annotations

from functools import partial

from nbflow.ir.errors import GraphError, NonFiniteError
from nbflow.ir.graph import Value
from nbflow.viz.graph.diagram import Diagram, Line
from nbflow.viz.graph.outline.arranging import arrange
from nbflow.viz.graph.outline.folding import fold
from nbflow.viz.graph.outline.names import Names
from nbflow.viz.graph.outline.outline import Item
from nbflow.viz.graph.outline.reading import read_graph
from nbflow.viz.graph.picture import Picture

_VERDICTS = {
    "forward": "first NaN or infinity",
    "gradient": "first NaN or infinity, in its gradient",
    "update": "first NaN or infinity, in its update",
}


def postmortem_picture(error: NonFiniteError, depth: int | None, direction: str | None) -> Picture:
    """The forward graph of a `Trainer`'s step, with the bad node marked if it is known."""
    facts, names = vars(error), Names()
    if "loss" not in facts:
        raise GraphError("This error does not come from a Trainer, and has no graph to draw.")
    outline = read_graph([facts["loss"]], {}, facts["feeds"], names)
    role = "forward" if facts["tensor"] is None else facts["tensor"].node.origin.role
    subject = facts.get("variable" if role == "update" else "tensor")
    culprit = None if subject is None else _item_of(subject, list(outline.items()))
    marks = [partial(_mark, item=culprit, verdict=_VERDICTS[role])] if culprit else []
    return Picture(outline, fold(arrange(outline, names), depth, culprit), marks, direction)


def _item_of(value: Value, items: list[Item]) -> Item | None:
    """The item that draws `value`; for a gradient, that of its forward node."""
    stamp = value.node.origin.stamp
    found = [item for item in items if any(value is own for own in item.values)]
    found = found or [item for item in items if item.origin.stamp == stamp]
    return max(found, key=lambda item: item.order, default=None)


def _mark(diagram: Diagram, item: Item, verdict: str) -> None:
    box = diagram.box_of[item]
    box.bad = True
    box.lines.append(Line(verdict, "gradient"))
    diagram.readings.append(f"{box.title}: {verdict}")
