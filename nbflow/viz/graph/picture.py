"""`Picture`: a drawn graph, which shows itself in a cell and saves itself to a file."""

from __future__ import annotations

import difflib
import html
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from nbflow.ir.errors import GraphError
from nbflow.ir.messages import counted
from nbflow.viz import markup
from nbflow.viz.graph import layout
from nbflow.viz.graph.diagram import Diagram, title_of
from nbflow.viz.graph.dot import to_dot
from nbflow.viz.graph.outline.folding import MOST_BOXES, Folding
from nbflow.viz.graph.outline.outline import Block, ancestors

Annotation = Callable[[Diagram], None]

_FORMATS = (".svg", ".png", ".pdf", ".dot")


class Picture:
    """A drawn graph, from `nf.draw`. Its numbers are those of the moment at which it was made."""

    def __init__(
        self,
        outline: Block,
        folding: Folding,
        annotations: Sequence[Annotation] = (),
        direction: str | None = None,
        sources: Mapping[str, Callable[[], str | None]] | None = None,
    ) -> None:
        self.outline, self.folding = outline, folding
        self.annotations, self.direction = annotations, direction
        self.sources = sources or {}
        """In the picture of a plan: for each generated kernel, a function that gives its code."""
        self.diagram = Diagram(self.outline, self.folding)
        for annotate in self.annotations:
            annotate(self.diagram)
        if self.folding.cramped:
            self.diagram.notes.append(f"Some blocks stay folded, to keep to {MOST_BOXES} boxes.")

    @cached_property
    def dot(self) -> str:
        """The picture in Graphviz's language."""
        return to_dot(self.diagram, self.direction)

    @cached_property
    def svg(self) -> str:
        """The picture as SVG, in the light theme."""
        return layout.render_svg(self.dot)

    def save(self, path: str | os.PathLike[str], *, dark: bool = False) -> None:
        """Write a .svg, .png, .pdf or .dot file."""
        target = Path(path)
        suffix = target.suffix.lower()
        if suffix not in _FORMATS:
            raise GraphError(
                f"A picture is saved as {', '.join(_FORMATS)}; not as {target.name!r}."
            )
        text = self.svg if suffix == ".svg" else self.dot
        text = markup.darkened(text) if dark else text
        if suffix in (".svg", ".dot"):
            target.write_text(text, "utf-8")
        else:
            target.write_bytes(layout.render(text, suffix[1:], "-Gdpi=192" * (suffix == ".png")))

    @property
    def folded(self) -> list[str]:
        """The names of the folded blocks that are in sight, as `open` takes them."""
        return [name for name, block in self._blocks.items() if block not in self.folding.shown]

    @property
    def opened(self) -> list[str]:
        """The names of the open blocks, as `fold` takes them."""
        return [name for name, block in self._blocks.items() if block in self.folding.shown]

    def open(self, name: str) -> Picture:
        """This picture with one more block open. A part of a name will do if it is unique."""
        folding = self.folding.opening([self._block(name, self.folded, "folded")])
        if folding.boxes(self.outline) > MOST_BOXES:
            raise GraphError(
                f"With {name} open, the picture would have over {MOST_BOXES} boxes. "
                "Fold another block first."
            )
        return self._with(folding)

    def fold(self, name: str) -> Picture:
        """This picture with one more block folded."""
        return self._with(self.folding.closing(self._block(name, self.opened, "open")))

    def source(self, kernel: str | int) -> str:
        """In the picture of a plan, the generated code of a kernel, such as `3` or `"kernel 3"`."""
        name = f"kernel {kernel}" if isinstance(kernel, int) else kernel
        if name not in self.sources:
            known = ", ".join(list(self.sources)[:20]) or "none; draw with plan=True"
            raise GraphError(f"This picture has no code for {name!r}. Its kernels are: {known}.")
        return self.sources[name]() or ""

    def __repr__(self) -> str:
        items = list(self.outline.items())
        roles = Counter(item.role for item in items)
        counts = [
            counted(roles[role], role)
            for role in ("feed", "variable", "op", "kernel", "update")
            if roles[role]
        ]
        if parameters := self.outline.parameters:
            counts.append(counted(parameters, "parameter"))
        names = [item.name or item.what for item in items if item.fetched]
        subject = f" of {_some(names, 4)}" if names else ""
        lines = [f"Graph{subject}: {', '.join(counts) or 'constants only'}"]
        if folded := [name.rpartition("/")[2] for name in self.folded]:
            lines.append(f"Folded: {_some(folded, 12)}")
        return "\n".join([*lines, *self.diagram.readings, *self.diagram.notes])

    def _repr_html_(self) -> str:
        try:
            picture = markup.embed(self.svg, repr(self))
        except GraphError as error:
            return "".join(map(note_html, [*repr(self).splitlines(), str(error)]))
        return picture + "".join(map(note_html, [*self.diagram.totals, *self.diagram.notes]))

    def _with(self, folding: Folding) -> Picture:
        return Picture(self.outline, folding, self.annotations, self.direction, self.sources)

    @cached_property
    def _blocks(self) -> dict[str, Block]:
        visible = [part for part in self.folding.parts(self.outline) if isinstance(part, Block)]
        seen, named = Counter[str](), {}
        for block in visible:
            path = [outer for outer in ancestors(block) if outer in visible]
            name = "/".join(title_of(b) if b.repeats else b.name for b in [*path, block])
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = block
        return named

    def _block(self, name: str, choices: list[str], state: str) -> Block:
        wanted = str(name)
        matches = [c for c in choices if c == wanted] or [
            c for c in choices if wanted in c.rpartition("/")[2]
        ]
        if len(matches) != 1:
            near = matches or difflib.get_close_matches(wanted, choices, 10, 0)
            raise GraphError(
                f"{name!r} does not name one {state} block. "
                + (f"Choose from: {', '.join(near)}." if near else "There is none.")
            )
        return self._blocks[matches[0]]


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most] + ["…"] * (len(names) > most))


def note_html(text: str) -> str:
    """A sentence below a picture."""
    return (
        f'<div style="font-size:0.9em;opacity:0.8">{html.escape(markup.printable(text, 500))}</div>'
    )
