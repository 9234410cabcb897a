"""The browser page behind a kernel: which cell is running, and widgets that outlive their kernel.

In a trusted notebook JupyterLab always prefers an output's widget to its HTML, and once the kernel
is gone shows "model not found". So a second output follows each widget. It is an unseen script
that shows the HTML in place of a widget that did not load. Where scripts do not run, as in an
untrusted notebook, widgets do not either, and the first output shows its own HTML.
"""

from __future__ import annotations

import json
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

_WIDGET = "application/vnd.jupyter.widget-view+json"

_SCRIPT = """(html => {
  const spare = document.currentScript.parentElement, own = spare.closest(".jp-OutputArea-child");
  const widget = own?.previousElementSibling, view = widget?.querySelector(".jp-OutputArea-output");
  if (!view) return;
  let waited = false;
  const update = () => {
    const lost = !view.firstElementChild && (waited || view.matches(".jupyter-widgets"));
    widget.style.display = lost ? "none" : "";
    own.style.display = lost && html ? "" : "none";
    spare.innerHTML = lost ? html : "";
  };
  new MutationObserver(update).observe(view, {childList: true, attributes: true});
  setTimeout(() => { waited = true; update(); }, 10000);
  update();
})"""


def request() -> dict[str, Any]:
    """The message by which a front end asked for the cell that is running. Empty in a terminal."""
    shell: Any = get_ipython()
    return shell.get_parent() if hasattr(shell, "kernel") else {}


def cell_id() -> str | None:
    """The id of the running cell. Pages send one; nbval, nbconvert and consoles do not."""
    metadata = request().get("metadata", {})
    return metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")


def identity() -> str | None:
    """Tells apart the pages that run cells. A page that is loaded again has a new one."""
    return request().get("header", {}).get("session") if cell_id() else None


def widget_view(widget: Any) -> dict[str, Any]:
    """The part of an output that shows `widget`, for ipywidgets 7 and 8 alike."""
    return {_WIDGET: {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}}


def stand_in(html: str) -> dict[str, str]:
    """The output that follows a widget, and shows `html` if the widget does not load."""
    text = json.dumps(html).replace("<", "\\x3c")
    return {"text/html": f"<div><script>{_SCRIPT}({text})</script></div>"}


def display_widget(widget: Any, text: str, html: str) -> None:
    """Show a widget, for which `html` stands wherever it cannot be shown."""
    display(widget_view(widget) | {"text/plain": text, "text/html": html}, raw=True)
    if cell_id():
        note = '<div style="opacity:0.7;font-size:0.9em">Run this cell to get its controls.</div>'
        display(stand_in(html + note), raw=True)
