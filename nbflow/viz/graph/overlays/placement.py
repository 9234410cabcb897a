"""Colouring a diagram by device, and marking what travels between devices."""

from __future__ import annotations

from collections import defaultdict

from nbflow.runtime.session import Session, default_session
from nbflow.viz.graph.diagram import Box, Diagram, Line
from nbflow.viz.graph.outline.outline import Block, Item


def place_items(outline: Block, session: Session | None) -> None:
    """Give each item its device. A graph without placements needs no session to be drawn."""
    items = list(outline.items())
    if not any(item.origin.device for item in items):
        return
    setup = (session or default_session()).setup
    devices: dict[str | None, str] = {None: setup.default}
    for item in items:
        wanted = item.origin.device
        if wanted and wanted not in devices and item.values:
            # A missing device is an error only for a run.
            devices[wanted] = setup.find(item.values[0].node) or wanted
        item.device = devices.get(wanted, wanted or "")


def show_devices(diagram: Diagram) -> None:
    """Where there is more than one device, each box names its own and takes its colour."""
    devices = sorted({item.device for item in diagram.box_of})
    if len(devices) < 2:
        return
    used: dict[Box, set[str]] = defaultdict(set)
    transfers: dict[tuple[Box, Box], str] = {}
    for item, box in diagram.box_of.items():
        used[box].add(item.device)
        for link in item.links:
            if _travels(link.source, item):
                transfers[diagram.box_of[link.source], box] = item.device
    for box, names in used.items():
        box.lines.append(Line(f"on {', '.join(sorted(names))}"))
        box.device = devices.index(min(names)) if len(names) == 1 else None
    for at, arrow in enumerate(diagram.arrows):
        if arrow.flow == "data" and (target := transfers.get((arrow.tail, arrow.head))):
            label = f"{arrow.label} to {target}".strip()
            diagram.arrows[at] = arrow._replace(label=label, flow="transfer")
    diagram.readings.append(f"Devices: {', '.join(devices)}")


def _travels(source: Item, user: Item) -> bool:
    """A constant is loaded on every device that uses it."""
    return source.device != user.device and source.role != "constant"
