"""Overlays that colour each box by its time or its memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from nbflow.compiler.tasks import Task, walk
from nbflow.ir import dims
from nbflow.ir.graph import Kind
from nbflow.support.units import show_bytes, show_seconds
from nbflow.viz.graph.diagram import Box, Diagram, Line
from nbflow.viz.graph.outline.kernels import PlanOutline, by_stamp
from nbflow.viz.graph.outline.outline import Block, Item
from nbflow.viz.graph.overlays.probing import Probe
from nbflow.viz.graph.picture import Annotation

_WORDS = {"time": show_seconds, "memory": show_bytes}

_ALONE = "Each kernel was timed alone; the last in a loop has the time of the whole loop."
_REUSED = "Buffers are reused, so less is needed at one time."
_SHARED = "A fused kernel's time is split evenly among its ops."
_UNFUSED = "That is with every value stored; plan=True shows which ones really are."


def graph_overlay(overlay: str | None, outline: Block, probe: Probe) -> list[Annotation]:
    """The costs of the user's nodes."""
    if overlay == "time":
        return [partial(_show, _shared_out(probe.timed()[1], outline), overlay, _SHARED)]
    return [partial(_show, _sizes(outline, probe.sizes), overlay, _UNFUSED)] if overlay else []


def plan_overlay(
    overlay: str | None, planned: PlanOutline, times: Mapping[Task, float]
) -> list[Annotation]:
    """The costs of the tasks of a plan."""
    if overlay == "time":
        timed = {item: times[task] for task, item in planned.items.items() if task in times}
        return [partial(_show, timed, overlay, _ALONE)]
    stored = {item: item.nbytes for item in planned.root.items()}
    return [partial(_show, stored, overlay, _REUSED)] if overlay else []


def _show(costs: Mapping[Item, float], overlay: str, caveat: str, diagram: Diagram) -> None:
    """Colour and label each box by its seconds or bytes. A folded block sums its items."""
    totals: dict[Box, float] = defaultdict(float)
    for item, cost in costs.items():
        if box := diagram.box_of.get(item):
            totals[box] += cost
    whole, most = sum(costs.values()), max(totals.values(), default=0)
    for box in diagram.boxes:
        box.heat = totals[box] / most if most else 0
        if totals[box]:
            share = totals[box] / whole
            text = _WORDS[overlay](totals[box]) + f", {share:.0%}" * (share >= 0.01)
            box.lines.append(Line(text, "cost"))
    diagram.totals.append(f"{overlay.title()}: {_WORDS[overlay](whole)} in all. {caveat}")


def _sizes(outline: Block, sizes: Mapping[str, int]) -> dict[Item, float]:
    """The bytes of each item's values. Views and the values inside a loop are not counted."""
    return {
        item: sum(
            math.prod(int(dims.substitute(dim, sizes)) for dim in value.shape)
            * value.dtype.itemsize
            for value in item.values
        )
        for item in outline.items()
        if item.values and not item.in_body and not _is_view(item)
    }


def _is_view(item: Item) -> bool:
    return not item.whole_call and item.values[0].node.op.kind is Kind.VIEW


def _shared_out(times: Mapping[Task, float], outline: Block) -> dict[Item, float]:
    """Each task's time, in equal parts for the user's ops in it. A gradient counts for its op."""
    written = by_stamp(outline)
    costs: dict[Item, float] = defaultdict(float)
    for task, time in times.items():
        items = {written.get(node.origin.stamp) for part in walk([task]) for node in part.nodes}
        ops = [item for item in items if item and item.role == "op"]
        for item in ops:
            costs[item] += time / len(ops)
    return costs
