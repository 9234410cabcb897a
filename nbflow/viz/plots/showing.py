"""What the function of an `nf.Show` callback returns, as HTML: figures, images or text."""

from __future__ import annotations

import html
import io
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import imsave

from nbflow.ir.types import Array
from nbflow.viz.markup import embed_png, printable
from nbflow.viz.plots.figures import figure_html
from nbflow.viz.plots.frames import remark, text_block

_MOST_IMAGES = 64
_SMALLEST, _LARGEST = 64, 256
"""The pixels along an image's longer side, once it is enlarged or thinned."""


def as_html(content: Any) -> str:
    """A list or a dict shows each of its parts."""
    if isinstance(figure := getattr(content, "figure", None), Figure):  # axes, artists, figures
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(figure)  # or it would show them all again when the cell ends
        return figure_html(figure)
    if isinstance(content, Mapping):
        return "".join(
            f"<div>{html.escape(printable(name))}</div>{as_html(part)}"
            for name, part in content.items()
        )
    if isinstance(content, list | tuple) and not all(map(np.isscalar, content)):
        return "".join(map(as_html, content))
    if isinstance(content, np.ndarray) and (images := _as_images(content)) is not None:
        return _gallery(images)
    if rich := getattr(content, "_repr_html_", lambda: None)():
        return str(rich)
    if png := getattr(content, "_repr_png_", lambda: None)():
        return embed_png(png, "An image")
    return "" if content is None else text_block(str(content))


def _as_images(array: Array) -> Array | None:
    """`array` as (n, height, width, channels), if it has the shape of one image or several."""
    if array.dtype.kind not in "biuf" or not array.size or array.ndim not in (2, 3, 4):
        return None
    if array.ndim == 2:
        return array[None, :, :, None]
    if array.ndim == 3:
        coloured = array.shape[2] in (1, 3, 4) and min(array.shape[:2]) > 4
        return array[None] if coloured else array[..., None]
    if array.shape[1] in (1, 3, 4):
        return array.transpose(0, 2, 3, 1)
    return array if array.shape[3] in (1, 3, 4) else None


def _gallery(images: Array) -> str:
    """Bytes and values from 0 to 1 are shown as they are. Any other range is stretched."""
    shown = images[:_MOST_IMAGES].astype(float) / (255 if images.dtype == np.uint8 else 1)
    finite = shown[np.isfinite(shown)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if low < 0 or high > 1:
        shown = (shown - low) / ((high - low) or 1)
    longer = max(shown.shape[1:3])
    thinning, zoom = -(-longer // _LARGEST), -(-_SMALLEST // longer)
    shown = np.nan_to_num(shown[:, ::thinning, ::thinning]).clip(0, 1)
    parts = []
    for image in shown.repeat(zoom, 1).repeat(zoom, 2):
        file = io.BytesIO()
        imsave(file, image.repeat(3, 2) if image.shape[2] == 1 else image.copy(), format="png")
        parts.append(embed_png(file.getvalue(), "An image"))
    notes = [f"The first {_MOST_IMAGES} of {len(images):,} images."] * (len(images) > _MOST_IMAGES)
    notes += ["Some pixels are NaN or infinite."] * (not np.isfinite(images[:_MOST_IMAGES]).all())
    return "".join([*parts, *map(remark, notes)])
