"""What running a graph adds to its diagram: values and gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

from nbflow.ir import dims
from nbflow.ir.graph import Value
from nbflow.ir.messages import name_of
from nbflow.ir.types import Array
from nbflow.viz.graph.diagram import Diagram, Line
from nbflow.viz.graph.outline.outline import Block, Item
from nbflow.viz.graph.overlays.probing import Probe, gradients
from nbflow.viz.graph.wording import summary

_MOST_REPORTED = 12
"""In a picture with more boxes than this, the text version gives the numbers of fetches only."""

_MOST_AHEAD, _MOST_BYTES_AHEAD = 400, 256 << 20
"""How much is computed for blocks that are still folded."""


class Numbers:
    """Writes values into a diagram's boxes, and if there is a `loss`, its gradients too.

    The graph runs once, for all that opening blocks could show, so all numbers are of one moment.
    """

    def __init__(self, outline: Block, probe: Probe, loss: Value | None) -> None:
        self._outline, self._probe, self._loss = outline, probe, loss
        self._lines: dict[Value, list[Line]] = {}
        self._late: set[Value] = set()

    def __call__(self, diagram: Diagram) -> None:
        probe = self._probe
        in_sight = [box.values[0] for box in diagram.boxes if len(box.values) == 1]
        if missing := [x for x in in_sight if x not in self._lines and probe.knows(x)]:
            self._late.update(missing if self._lines else ())
            self._compute(missing if self._lines else [*missing, *self._ahead()])
        write_lines(diagram, self._lines)
        if not self._late.isdisjoint(in_sight):
            diagram.notes.append(
                "This graph is too large to keep all its numbers, so those inside the blocks that "
                "you opened are of the moment at which you did."
            )
        if probe.unfed:
            names = ", ".join(map(name_of, probe.unfed[:5]))
            diagram.notes.append(f"Not fed, so some values are missing: {names}.")
            diagram.totals.append("Values need feeds (--feed {x: data} in a cell) or examples.")

    def _compute(self, values: list[Value]) -> None:
        probe = self._probe
        slopes = {} if self._loss is None else gradients(self._loss, values, probe.feeds)
        self._lines |= number_lines(values, probe.arrays([*values, *slopes.values()]), slopes)

    def _ahead(self) -> list[Value]:
        values = list(filter(self._probe.knows, _showable(self._outline)))
        if len(values) > _MOST_AHEAD:
            return []
        sizes = self._probe.fed_sizes()
        counts = (math.prod(int(dims.substitute(dim, sizes)) for dim in x.shape) for x in values)
        return values if 4 * sum(counts) <= _MOST_BYTES_AHEAD else []


def _showable(block: Block) -> Iterator[Value]:
    """The values that some folding shows. Of a repeat, only the first and the last round can be."""
    for child in [block.children[0], block.children[-1]] if block.repeats else block.children:
        if not isinstance(child, Item):
            yield from _showable(child)
        elif not child.in_body:
            yield from child.values


def number_lines(
    values: Iterable[Value], arrays: Mapping[Value, Array], slopes: Mapping[Value, Value]
) -> dict[Value, list[Line]]:
    """The text for each value, and for the gradient that `slopes` gives for it."""
    lines = {value: [Line(summary(arrays[value]), "value")] for value in values}
    for value, slope in slopes.items():
        lines[value].append(Line(f"grad {summary(arrays[slope], as_norm=True)}", "gradient"))
    return lines


def write_lines(diagram: Diagram, lines_of: Mapping[Value, list[Line]]) -> None:
    """Add to each box the lines of its value."""
    for box in diagram.boxes:
        if len(box.values) == 1 and (lines := lines_of.get(box.values[0])):
            box.lines += [line for line in lines if line.text != box.title]
            if box.fetched or box.role == "fetch" or len(diagram.boxes) <= _MOST_REPORTED:
                diagram.readings.append(f"{box.title} = {', '.join(line.text for line in lines)}")
