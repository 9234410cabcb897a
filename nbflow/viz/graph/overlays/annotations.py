"""What running a graph adds to its diagram: values and gradients."""

from __future__ import annotations

from collections.abc import Mapping

from nbflow.ir.graph import Value
from nbflow.ir.messages import name_of
from nbflow.ir.types import Array
from nbflow.viz.graph.diagram import Diagram, Line
from nbflow.viz.graph.overlays.probing import Probe, gradients
from nbflow.viz.graph.wording import summary

_MOST_REPORTED = 12
"""In a picture with more boxes than this, the text version gives the numbers of fetches only."""


def show_numbers(diagram: Diagram, probe: Probe, loss: Value | None) -> None:
    """Write each box's value into it, and if there is a `loss`, its gradient too."""
    values = [box.values[0] for box in diagram.boxes if len(box.values) == 1]
    values = list(filter(probe.knows, values))
    slopes = {} if loss is None else gradients(loss, values, probe.feeds)
    write_numbers(diagram, probe.arrays([*values, *slopes.values()]), slopes)
    if probe.unfed:
        names = ", ".join(map(name_of, probe.unfed[:5]))
        diagram.notes.append(f"Not fed, so some values are missing: {names}.")


def write_numbers(
    diagram: Diagram, arrays: Mapping[Value, Array], slopes: Mapping[Value, Value]
) -> None:
    """Write into each box the numbers of its value, and of its gradient in `slopes`."""
    for box in diagram.boxes:
        if len(box.values) != 1 or (value := box.values[0]) not in arrays:
            continue
        lines = [Line(summary(arrays[value]), "value")]
        if value in slopes:
            lines.append(Line(f"grad {summary(arrays[slopes[value]], as_norm=True)}", "gradient"))
        box.lines += [line for line in lines if line.text != box.title]
        if box.fetched or box.role == "fetch" or len(diagram.boxes) <= _MOST_REPORTED:
            diagram.readings.append(f"{box.title} = {', '.join(line.text for line in lines)}")
