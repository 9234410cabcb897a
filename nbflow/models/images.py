"""Pictures as an image model expects them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbflow.ir import dims
from nbflow.ir.errors import DTypeError
from nbflow.ir.messages import explain, shape_error
from nbflow.ir.types import Array
from nbflow.models.family import supported
from nbflow.models.hub import Repository
from nbflow.ops.core.sources import as_tensor
from nbflow.ops.core.tensor import Tensor

_PREPARE = "nf.models.prepare_images(name, pictures) resizes, orders and scales them."


def checked_images(images: Any, channels: int, size: tuple[int, ...] | None = None) -> Tensor:
    """A user's images, which have to be floats with their channels first."""
    x = as_tensor(images)
    if x.ndim != 4 or dims.agree_shapes(x.shape[1:], (channels, *(size or x.shape[2:]))) is None:
        height, width = size or ("height", "width")
        rule = f"The model needs images of shape (batch, {channels}, {height}, {width})"
        raise shape_error(rule, [x], _PREPARE)
    if x.dtype.kind != "f":
        rule = "The model needs pixels scaled as in its training"
        raise DTypeError(explain(rule, [x], _PREPARE, types=True))
    return x


def prepare_images(
    name_or_folder: str | os.PathLike[str], pictures: Any, *, revision: str | None = None
) -> Array:
    """Pictures resized and scaled as in a model's training, as (batch, 3, height, width).

    A picture is a path, a Pillow image, or an array of bytes (height, width, channels).

    >>> nf.models.prepare_images("microsoft/resnet-50", ["cat.jpg"]).shape  # doctest: +SKIP
    (1, 3, 224, 224)
    """
    settings = Repository(name_or_folder, revision).json("preprocessor_config.json")
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type") or "ViT"
    for ending in ("Fast", "Pil", "ImageProcessor", "FeatureExtractor"):
        kind = kind.removesuffix(ending)
    supported("The image processor", kind, ["ConvNext", "ViT"])
    several = isinstance(pictures, list | tuple) or getattr(pictures, "ndim", 0) == 4
    opened = map(_opened, pictures if several else [pictures])
    pixels = np.stack([np.asarray(_resized(p, kind, settings), np.float32) for p in opened])
    if settings.get("do_rescale", True):
        pixels *= settings.get("rescale_factor", 1 / 255)
    if settings.get("do_normalize", True):
        pixels -= settings.get("image_mean", 0.5)
        pixels /= settings.get("image_std", 0.5)
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))


def _opened(picture: Any) -> Any:
    from PIL import Image, ImageOps

    if isinstance(picture, str | os.PathLike):
        with Image.open(os.path.expanduser(picture)) as file:
            return ImageOps.exif_transpose(file).convert("RGB")
    if isinstance(picture, Image.Image):
        return picture.convert("RGB")
    array = np.asarray(picture)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in [(), (3,), (4,)]:
        raise DTypeError(
            "A picture is a path, a Pillow image or a uint8 array (height, width, channels), but "
            f"one is {array.dtype} of shape {array.shape}."
        )
    return Image.fromarray(array).convert("RGB")


def _resized(picture: Any, kind: str, settings: Mapping[str, Any]) -> Any:
    """ViT stretches a picture. Below 384 pixels, ConvNext keeps its shape and cuts the middle."""
    if not settings.get("do_resize", True):
        return picture
    size, method = settings.get("size", 224), settings.get("resample", 2)
    size = size.get("shortest_edge", size) if isinstance(size, Mapping) else size
    if isinstance(size, Mapping):
        return picture.resize((size["width"], size["height"]), method)
    if kind == "ViT" or size >= 384:
        return picture.resize((size, size), method)
    short = int(size / settings.get("crop_pct", 0.875))
    width, height = (short * side // min(picture.size) for side in picture.size)
    left, top = (width - size) // 2, (height - size) // 2
    return picture.resize((width, height), method).crop((left, top, left + size, top + size))
