"""`Passes`: the forward and the backward pass of one loss, ready to be stepped through."""

from __future__ import annotations

import html
import itertools
import re
from dataclasses import replace
from functools import partial

from nbflow.ir.errors import GraphError
from nbflow.ir.graph import Value
from nbflow.runtime.feeds.conversion import missing_feeds
from nbflow.runtime.session import Session
from nbflow.runtime.step import Feeds
from nbflow.viz import markup, palette
from nbflow.viz.backprop.frames import frame
from nbflow.viz.backprop.story import Step, Story
from nbflow.viz.graph.diagram import Diagram
from nbflow.viz.graph.drawing import tensors_in
from nbflow.viz.graph.outline.arranging import arrange
from nbflow.viz.graph.outline.folding import fold
from nbflow.viz.graph.outline.names import Names
from nbflow.viz.graph.outline.outline import Block, Item
from nbflow.viz.graph.outline.reading import read_graph
from nbflow.viz.graph.overlays.annotations import number_lines, write_lines
from nbflow.viz.graph.overlays.probing import Probe, loss_among
from nbflow.viz.graph.picture import Picture

_WRAPPED = (
    "font-family:monospace;white-space:pre-wrap;overflow-wrap:anywhere;"
    "padding-left:2em;text-indent:-2em"
)

_MOST_UNFOLDED = 60
"""A graph with more items than this is folded, and a folded block is one step."""


class Passes:
    """Backpropagation through one loss: its `steps`, and a `picture` with all the numbers."""

    def __init__(self, loss: Value, feeds: Feeds | None, session: Session | None) -> None:
        tensors = tensors_in(loss, "backprop")
        if len(tensors) != 1:
            raise GraphError(f"backprop needs one loss, but was given {len(tensors)} tensors.")
        loss, names = loss_among(tensors), Names()
        probe = Probe([loss], feeds, session)
        if probe.unfed:
            raise missing_feeds(probe.unfed)
        outline = read_graph([loss], {}, probe.feeds, names)
        small = len(list(outline.items())) <= _MOST_UNFOLDED
        folding = fold(
            arrange(outline, names, repeats=not small), _MOST_UNFOLDED if small else None
        )
        _number_the_nameless(folding.parts(outline))
        self.picture = Picture(outline, folding, [partial(self._tell, loss=loss, probe=probe)])

    def _tell(self, diagram: Diagram, loss: Value, probe: Probe) -> None:
        story = Story(diagram, loss, probe)
        write_lines(diagram, number_lines(story.values, story.arrays, story.gradients))
        self.steps: list[Step] = story.steps

    def svg(self, step: int = -1) -> str:
        """The picture at one step; by default the last."""
        return frame(self.picture, self.steps[step])

    def html(self, step: int) -> str:
        """The words of one step, above its picture."""
        longest = max(self.steps, key=lambda other: sum(60 + len(line) for line in other.lines))
        blank = replace(longest, title="", lines=[re.sub(r"\S", "x", n) for n in longest.lines])
        picture = markup.embed(self.svg(step), " ".join(self.steps[step].lines))
        # The longest step lies unseen under this one, so the picture stays put as lines wrap.
        return (
            '<div style="display:grid;grid-template-columns:100%;line-height:1.5;margin:4px 0">'
            f'<div style="grid-area:1/1">{_words(self.steps[step])}</div>'
            f'<div style="grid-area:1/1;visibility:hidden">{_words(blank)}</div></div>{picture}'
        )

    def __repr__(self) -> str:
        return "\n".join(f"{step.phase:<9}{line}" for step in self.steps for line in step.lines)

    def _repr_html_(self) -> str:
        """For a reader without a kernel: the finished picture, and the steps as a list."""
        listed = "".join(f"<li>{_words(step)}</li>" for step in self.steps)
        return (
            self.picture._repr_html_()
            + f'<details><summary>The {len(self.steps)} steps</summary><ol start="0">{listed}</ol>'
            "</details>"
        )


def _number_the_nameless(parts: list[Item | Block]) -> None:
    """Call the values that have no name v1, v2 and so on, for use in formulas."""
    items = [part for part in parts if isinstance(part, Item)]
    taken = {item.name for item in items}
    free = (name for number in itertools.count(1) if (name := f"v{number}") not in taken)
    for item in sorted(items, key=lambda item: item.order):
        if not item.name and item.role != "constant":
            item.name = next(free)


def _words(step: Step) -> str:
    colour = palette.SKY if step.phase == "forward" else palette.ORANGE
    lines = "".join(
        f'<div style="{_WRAPPED}">{html.escape(markup.printable(line, 300))}</div>'
        for line in step.lines
    )
    return (
        f'<div style="border-left:4px solid {colour};padding-left:8px">'
        f"<b>{step.phase.title()}</b>: {html.escape(markup.printable(step.title))}{lines}</div>"
    )
