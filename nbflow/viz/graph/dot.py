"""A diagram as DOT. Each role has its own shape, so that colour is never the only sign."""

from __future__ import annotations

import html
from typing import NamedTuple

import graphviz

from nbflow.ir.errors import GraphError
from nbflow.viz import palette
from nbflow.viz.graph.diagram import Arrow, Box, Diagram, Frame, Tone
from nbflow.viz.graph.layout import DRAW_LESS
from nbflow.viz.graph.outline.outline import Flow, Role
from nbflow.viz.markup import printable

_LONGEST_LABEL = 60
_LONGEST_ROW, _WIDEST_ROW = 5, 110
"""A graph with a path of more boxes or characters than this runs down the page."""

_BESIDE = ("variable", "constant")
"""Their arrows bend, so that the path of the data stays straight."""

_MOST_CURVED = 150
"""With more arrows, layout is told to hurry."""

_MOST_ARROWS = 1500


class _Look(NamedTuple):
    shape: str
    style: str
    fill: str
    line: str
    margin: str = "0.13,0.06"


_LOOKS: dict[Role, _Look] = {
    "feed": _Look("ellipse", "filled", palette.BLUE_FILL, palette.BLUE, "0.04,0.02"),
    "variable": _Look("cylinder", "filled", palette.ORANGE_FILL, palette.ORANGE, "0.1,0"),
    "constant": _Look("note", "filled", palette.PAPER, palette.LINE),
    "op": _Look("box", "filled,rounded", palette.GREY_FILL, palette.LINE),
    "port": _Look("ellipse", "filled,dashed", palette.PAPER, palette.BLUE, "0.04,0.02"),
    "update": _Look("hexagon", "filled", palette.PURPLE_FILL, palette.PURPLE, "0.02,0.02"),
    "kernel": _Look("box", "filled", palette.GREY_FILL, palette.LINE),
    "fetch": _Look("box", "filled,rounded", palette.GREEN_FILL, palette.GREEN),
    "block": _Look("box3d", "filled", palette.GREY_FILL, palette.MUTED, "0.2,0.12"),
}

_DEVICES = (
    (palette.BLUE_FILL, palette.BLUE),
    (palette.ORANGE_FILL, palette.ORANGE),
    (palette.GREEN_FILL, palette.GREEN),
    (palette.PURPLE_FILL, palette.PURPLE),
    (palette.RED_FILL, palette.RED),
    (palette.GREY_FILL, palette.MUTED),
)

_FLOWS: dict[Flow, str] = {
    "data": palette.MUTED,
    "next": palette.BLUE,
    "write": palette.PURPLE,
    "transfer": palette.RED,
}

TONES: dict[Tone, str] = {
    "detail": palette.MUTED,
    "value": palette.BLUE,
    "gradient": palette.RED,
    "cost": palette.INK,
}


def to_dot(diagram: Diagram, direction: str | None = None) -> str:
    """DOT in which box `n` has the id `box{n}`, and arrow `n` the id `arrow{n}`."""
    if len(diagram.arrows) > _MOST_ARROWS:
        raise GraphError(f"This picture would have {len(diagram.arrows):,} arrows. {DRAW_LESS}")
    across = _fits_across(diagram) if direction is None else direction == "right"
    text = {"fontname": palette.FONT, "fontcolor": palette.MUTED}
    graph = graphviz.Digraph(
        graph_attr={
            **text,
            "rankdir": "LR" if across else "TB",
            "bgcolor": palette.PAPER,
            "pad": "0.12",
            "nodesep": "0.28",
            "ranksep": "0.3" if across else "0.18",
            "newrank": "true",
        },
        node_attr={**text, "height": "0.36", "width": "0.6", "penwidth": "1.2"},
        edge_attr={**text, "fontsize": "10", "color": palette.LINE, "arrowsize": "0.7"},
    )
    if len(diagram.arrows) > _MOST_CURVED:
        graph.attr(nslimit="2", nslimit1="2", mclimit="0.2", splines="line")
    ids = {box: f"box{number}" for number, box in enumerate(diagram.boxes)}
    _add_contents(graph, diagram.top, ids, "cluster")
    for number, arrow in enumerate(diagram.arrows):
        _add_arrow(graph, arrow, ids, f"arrow{number}")
    return graph.source


def _add_contents(graph: graphviz.Digraph, frame: Frame, ids: dict[Box, str], path: str) -> None:
    for number, part in enumerate(frame.contents):
        if isinstance(part, Box):
            graph.node(ids[part], id=ids[part], **_box_attributes(part))
            continue
        with graph.subgraph(name=f"{path}_{number}") as inner:
            inner.attr(
                label=f"<{_text(part.title, 11, palette.MUTED, limit=2 * _LONGEST_LABEL)}>",
                labeljust="l",
                style="rounded,filled",
                color=palette.GRID,
                fillcolor=palette.PANEL if path.count("_") % 2 == 0 else palette.PAPER,
                margin="10",
                tooltip=_tooltip([part.title]),
            )
            _add_contents(inner, part, ids, f"{path}_{number}")


def _box_attributes(box: Box) -> dict[str, str]:
    look = _LOOKS["fetch" if box.fetched and box.role == "op" else box.role]
    if box.device is not None:
        fill, line = _DEVICES[box.device % len(_DEVICES)]
        look = look._replace(fill=fill, line=line)
    if box.heat is not None:
        look = look._replace(fill=palette.HEAT[round(box.heat * (len(palette.HEAT) - 1))])
    if box.bad:
        look = look._replace(fill=palette.RED_FILL, line=palette.RED)
    rows = [_text(box.title, 12, palette.INK, bold=True)]
    for text, tone in box.lines:
        colour = palette.INK if box.heat and tone == "detail" else TONES[tone]
        rows.append(_text(text, 10 if tone == "detail" else 11, colour))
    cells = "".join(f"<tr><td>{row}</td></tr>" for row in rows)
    if look.shape == "cylinder":
        cells = '<tr><td height="5"></td></tr>' + cells  # room for the lid
    return {
        "label": f'<<table border="0" cellspacing="0" cellpadding="1">{cells}</table>>',
        "shape": look.shape,
        "style": look.style,
        "fillcolor": look.fill,
        "color": look.line,
        "margin": look.margin,
        "peripheries": "2" if box.fetched or box.role == "fetch" else "1",
        "tooltip": _tooltip(box.tooltip),
        **({"penwidth": "3"} if box.bad else {}),
    }


def _add_arrow(graph: graphviz.Digraph, arrow: Arrow, ids: dict[Box, str], name: str) -> None:
    tail, head = ids[arrow.tail], ids[arrow.head]
    colour = _FLOWS[arrow.flow]
    label = f"<{_text(f' {arrow.label} ', 10, colour)}>" if arrow.label else None
    if arrow.flow == "data":
        graph.edge(tail, head, label, id=name, weight="1" if arrow.tail.role in _BESIDE else "6")
    elif arrow.flow == "transfer":
        graph.edge(
            tail, head, label, id=name, color=colour, penwidth="2.2", arrowhead="normalnormal"
        )
    else:  # laid out as if it pointed forwards, which keeps the order of the boxes
        graph.edge(head, tail, label, id=name, dir="back", style="dashed", color=colour, weight="0")


def _text(
    text: str, size: int, colour: str, *, bold: bool = False, limit: int = _LONGEST_LABEL
) -> str:
    """Text for an HTML label, where Graphviz reads backslashes too, and refuses an empty tag."""
    escaped = html.escape(printable(text, limit)).replace("\\", "\\\\").replace("]", "&#93;") or " "
    inner = f"<b>{escaped}</b>" if bold else escaped
    return f'<font point-size="{size}" color="{colour}">{inner}</font>'


def _tooltip(lines: list[str]) -> str:
    """Lines escaped for a tooltip, whose backslashes Graphviz reads twice."""
    escaped = (html.escape(printable(line)) for line in lines)
    return "&#10;".join(escaped).replace("\\", "\\" * 4)


def _fits_across(diagram: Diagram) -> bool:
    """Whether every path is short enough for a row, in boxes and in characters."""

    def width(box: Box) -> int:
        return max(len(text) for text in (box.title, *(line.text for line in box.lines)))

    arrows = [arrow for arrow in diagram.arrows if arrow.flow in ("data", "transfer")]
    widths = {box: width(box) for box in diagram.boxes}  # of the widest path so far that ends there
    for _ in range(_LONGEST_ROW):
        if max(widths.values(), default=0) > _WIDEST_ROW:
            return False
        longer = ((a.head, widths[a.tail] + len(a.label)) for a in arrows if a.tail in widths)
        widths = {box: n + width(box) for box, n in sorted(longer, key=lambda pair: pair[1])}
    return not widths
