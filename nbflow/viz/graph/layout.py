"""Graphviz layout, in a child process.

In this process it would hold the GIL, ignore interrupts, and print font warnings into the cell.
"""

from __future__ import annotations

import re
import subprocess
import sys

from nbflow.ir.errors import GraphError

TIME_LIMIT = 6.0
"""Seconds."""

DRAW_LESS = "Give a smaller depth=, draw an earlier tensor, or group nodes with nf.scope."

REPAIR = (
    'run pip install --upgrade graphviz "pygraphviz>=2". On a bare Debian or Ubuntu, its wheel '
    "also needs apt-get install libglib2.0-0 libxrender1 libxext6 libexpat1."
)

_FRAME = re.compile(
    r'(class="cluster">(?:(?!</g>).)*?<path fill="(#\w+)"[^>]*>\n)(.*?)(?=</a>)', re.S
)

_CHILD = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog="dot", args=sys.argv[2]))
"""


def render(dot: str, form: str, options: str = "") -> bytes:
    """The picture as a file of the format `form`, such as "png"."""
    command = [sys.executable, "-P", "-c", _CHILD, form, options]
    try:
        child = subprocess.run(command, input=dot.encode(), capture_output=True, timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        raise GraphError(
            f"This picture was not laid out within {TIME_LIMIT:g} seconds. {DRAW_LESS}"
        ) from None
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        broken = reason.startswith(("ImportError", "ModuleNotFoundError"))
        remedy = f". To repair it, {REPAIR}" if broken else ""
        raise GraphError(f"Graphviz could not lay this picture out. {reason}{remedy}")
    return child.stdout


def render_svg(dot: str) -> str:
    """The `<svg>` element, without the comments and titles that only repeat ids."""
    svg = render(dot, "svg").decode()
    svg = re.sub(r"<!--.*?-->\n|<title>.*?</title>\n", "", svg[svg.index("<svg") :])
    return _titles_in_front(svg)


def _titles_in_front(svg: str) -> str:
    """Graphviz lets arrows strike through frames' titles. These are drawn last, with a margin."""
    titles = "".join(
        f'<g stroke="{fill}" stroke-width="5" stroke-linejoin="round" paint-order="stroke" '
        f'pointer-events="none">{title}</g>\n'
        for _, fill, title in _FRAME.findall(svg)
    )
    drawing, end, rest = _FRAME.sub(r"\1", svg).rpartition("</g>")
    return drawing + titles + end + rest
