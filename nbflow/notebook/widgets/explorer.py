"""`nf.explore`: a picture of a graph, with menus that open and fold its blocks."""

from __future__ import annotations

import html
from collections.abc import Callable
from typing import Any

import ipywidgets

from nbflow.ir.errors import GraphError, NbflowError
from nbflow.notebook.widgets.controls import Interactive, screen
from nbflow.viz.graph.drawing import draw
from nbflow.viz.graph.picture import Picture, note_html


class Explorer(Interactive):
    """A picture with menus, from `nf.explore`. `picture` is the picture as it now stands."""

    def __init__(self, picture: Picture) -> None:
        self.picture = picture

    def _build(self) -> ipywidgets.Widget:
        self._shown, self._below = screen(), screen()
        self._open = self._menu("Open a block…", lambda name: self._show(self.picture.open(name)))
        self._fold = self._menu("Fold a block…", lambda name: self._show(self.picture.fold(name)))
        menus = [self._open, self._fold]
        if self.picture.sources:
            menus.append(self._menu("Show the code of…", self._show_code))
            _offer(menus[-1], list(self.picture.sources))
        self._show(self.picture)
        row = ipywidgets.HBox(menus, layout={"flex_flow": "row wrap"})
        return ipywidgets.VBox([row, self._below, self._shown])

    def _menu(self, prompt: str, act: Callable[[str], None]) -> ipywidgets.Dropdown:
        """A list that acts on the choice."""
        menu = ipywidgets.Dropdown(options=[(prompt, None)], layout={"width": "16em"})

        def chosen(change: Any) -> None:
            if change.new is not None:
                self._below.value = ""
                try:
                    act(change.new)
                except NbflowError as error:  # raised here, it would go to a log that nobody sees
                    self._below.value = note_html(str(error))

        menu.observe(chosen, "value")
        return menu

    def _show(self, picture: Picture) -> None:
        self.picture, self._shown.value = picture, picture._repr_html_()
        _offer(self._open, picture.folded)
        _offer(self._fold, picture.opened)

    def _show_code(self, kernel: str) -> None:
        style = "max-height:20em;overflow:auto;line-height:1.3;font-size:0.9em"
        code = html.escape(self.picture.source(kernel))
        self._below.value = f'<b>{kernel}</b><pre style="{style}">{code}</pre>'

    def __repr__(self) -> str:
        return repr(self.picture)

    def _repr_html_(self) -> str:
        return self.picture._repr_html_()


def _offer(menu: ipywidgets.Dropdown, names: list[str]) -> None:
    menu.options = [menu.options[0], *zip(names, names, strict=True)]
    menu.index = 0
    menu.disabled = not names


def explore(*tensors: Any, **options: Any) -> Explorer:
    """`nf.draw` with menus that open and fold blocks, and that show the code of a plan's kernels.

    It takes the arguments of `nf.draw`, or else a picture that `nf.draw` has made.

    >>> x = nf.placeholder(("batch", 4))
    >>> nf.explore(nn.Sequential(nn.Dense(4, 2))(x), depth=0).picture.folded
    ['Sequential']
    """
    if len(tensors) != 1 or not isinstance(tensors[0], Picture):
        return Explorer(draw(*tensors, **options))
    if options:
        raise GraphError("A picture has its options already. Give them to nf.draw.")
    return Explorer(tensors[0])
