"""HTML for an SVG picture that shows wherever a notebook goes.

An untrusted notebook loses inline SVG and style sheets, and keeps images. So the picture is there
twice: as an image, and as hidden inline SVG, which has tooltips. A style sheet swaps the two.
It acts on the whole page, so it leaves alone the outputs that have lost their inline SVG.
"""

from __future__ import annotations

import base64
import html
import re

from nbflow.viz import palette

_SMALLEST_SCALE = 0.75
"""A wide picture shrinks this far to fit its cell, and then scrolls."""

_DARK_PAGE = ':is([data-jp-theme-light="false"],.vscode-dark,html[theme="dark"])'
_ROOT = re.compile(r"<svg\b[^>]*>")
_WIDTH = re.compile(r'\swidth="([\d.]+)(pt)?')
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def printable(text: object, limit: int = 200) -> str:
    """A user's text on one line, without the characters that XML refuses, and cut to `limit`."""
    line = _UNPRINTABLE.sub(" ", str(text))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def embed(svg: str, description: str) -> str:
    """HTML that shows `svg` trusted, untrusted and exported, in the theme of the page.

    The root element has a `viewBox` and a `width`. Colours follow the theme if they are the
    palette's, and are given as `fill` and `stroke` attributes.
    """
    root = _ROOT.search(svg)
    size = root and _WIDTH.search(root[0])
    assert root and size, "this is not an SVG picture with a width"
    width = float(size[1]) * (4 / 3 if size[2] else 1)
    fit = f"width:100%;max-width:{width:.0f}px;min-width:{width * _SMALLEST_SCALE:.0f}px"
    body, alt = svg[root.end() :], html.escape(printable(description))
    themed = f"<style>@media (prefers-color-scheme:dark){{{_dark_rules(svg, '')}}}</style>"
    image = base64.b64encode((root[0] + themed + body).encode()).decode()
    return (
        '<div class="nbflow" style="overflow-x:auto">'
        f'<img class="nbflow-still" alt="{alt}" style="{fit}" '
        f'src="data:image/svg+xml;base64,{image}">'
        f'<div class="nbflow-inline" role="img" aria-label="{alt}" style="display:none;{fit}">'
        f"{root[0]}{body}</div>"
        "<style>.nbflow:has(svg) .nbflow-still{display:none!important}"
        ".nbflow:has(svg) .nbflow-inline{display:block!important}"
        ".nbflow .nbflow-inline>svg{width:100%;height:auto;margin:0}"
        f"{_dark_rules(svg, f'{_DARK_PAGE} .nbflow ')}</style></div>"
    )


def embed_png(png: bytes, description: str, *, themed: bool = False) -> str:
    """HTML for an image. On a dark page a `themed` one has light and dark swapped."""
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    swap = f"<style>{_DARK_PAGE} .nbflow-themed{{filter:invert(.933) hue-rotate(180deg)}}</style>"
    return (
        f'<img class="{"nbflow-themed" * themed}" alt="{html.escape(printable(description))}" '
        f'style="display:inline;margin:2px;max-width:calc(100% - 4px)" src="{source}">'
    ) + swap * themed


def darkened(text: str) -> str:
    """SVG or DOT with the palette's dark colours in place of its light ones."""
    return re.sub(r'(?<==")#[0-9a-f]{6}(?=")', lambda m: palette.DARK.get(m[0], m[0]), text)


def _dark_rules(svg: str, within: str) -> str:
    return "".join(
        f'{within}[{paint}="{light}"]{{{paint}:{dark}}}'
        for light, dark in palette.DARK.items()
        for paint in ("fill", "stroke")
        if f'{paint}="{light}"' in svg
    )
