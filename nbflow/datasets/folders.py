"""A data set from a folder of pictures, with one sub-folder for each class."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from nbflow.datasets.downloads import MissingDataError
from nbflow.datasets.splits import LabelledDataset, train_test_split
from nbflow.ir import limits
from nbflow.ir.errors import FormatError
from nbflow.ir.messages import counted, warn
from nbflow.ir.types import Array
from nbflow.ops.neural.windows import per_axis

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")
_OTHER_PICTURES = (".heic", ".heif", ".avif", ".jxl", ".svg", ".dng")


def image_folder(
    folder: str | os.PathLike[str], size: Any, *, test: float = 0.2, seed: int = 0
) -> LabelledDataset:
    """The pictures in `folder` as (n, 3, height, width) from 0 to 1, labelled by sub-folder.

    `size` is one number or (height, width). Each picture is turned upright, scaled to cover that
    size, and cut to its middle; what is transparent becomes white. `.classes` has the sub-folders'
    names in order. If `folder` holds `train`, and `test` or `val`, those are the two parts.
    Otherwise the share or count `test` is set aside at random.

    >>> nf.datasets.image_folder("pets", 64).classes  # doctest: +SKIP
    ['cat', 'dog']
    """
    root, shape = Path(folder).expanduser(), per_axis("image_folder", "size", size, 2)
    parts = {path.name.lower(): path for path in _subfolders(root)}
    train = next(
        (parts[name] for name in _TRAIN if name in parts and _subfolders(parts[name])), root
    )
    held_out = next((parts[name] for name in _TEST if name in parts and train != root), None)
    pictures = _by_class(train)
    classes = list(pictures)
    x, y = _read(pictures, classes, shape)
    if held_out is None:
        count = test if isinstance(test, int) or test <= 0 else max(round(test * len(x)), 1)
        return LabelledDataset(*train_test_split(x, y, count, seed)).naming(classes)
    others = _by_class(held_out)
    if unknown := [name for name in others if name not in classes]:
        raise FormatError(f"{held_out} has the class {unknown[0]!r}, but {train} has not.")
    return LabelledDataset(x, y, *_read(others, classes, shape)).naming(classes)


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def _subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise MissingDataError(f"{folder} is not a folder.")
    return sorted(p for p in folder.iterdir() if p.is_dir() and not _is_hidden(Path(p.name)))


def _by_class(folder: Path) -> dict[str, list[Path]]:
    """The pictures at any depth of each sub-folder that has some."""
    from PIL import Image

    formats = Image.registered_extensions()
    suffixes = {suffix for suffix, name in formats.items() if name in Image.OPEN}
    pictures, unreadable = {}, []
    for subfolder in _subfolders(folder):
        paths = subfolder.rglob("*")
        files = sorted(p for p in paths if p.is_file() and not _is_hidden(p.relative_to(folder)))
        unreadable += [p for p in files if p.suffix.lower() in {*_OTHER_PICTURES} - suffixes]
        if readable := [path for path in files if path.suffix.lower() in suffixes]:
            pictures[subfolder.name] = readable
    if unreadable:
        count = counted(len(unreadable), "picture")
        warn(f"Left out {count} in a format that Pillow does not read, such as {unreadable[0]}.")
    if not pictures:
        raise MissingDataError(
            f"{folder} has no sub-folder with pictures. Give each class a folder of its own, as in "
            f"{folder / 'cat' / '1.jpg'}."
        )
    return pictures


def _read(
    pictures: dict[str, list[Path]], classes: list[str], size: tuple[int, ...]
) -> tuple[Array, Array]:
    labelled = [(path, classes.index(name)) for name, paths in pictures.items() for path in paths]
    with limits.allocating("image_folder", shape := (len(labelled), 3, *size)):
        x = np.empty(shape, np.float32)
    for row, (path, _) in zip(x, labelled, strict=True):
        row[:] = read_picture(path, size)
    return x, np.array([label for _, label in labelled], np.int64)


def read_picture(path: Path, size: tuple[int, ...]) -> Array:
    """A file's picture as (3, height, width) from 0 to 1: upright, opaque and cut to `size`."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
        if picture.mode in ("I", "F") or picture.mode.startswith("I;16"):
            picture = Image.fromarray(_as_bytes(np.asarray(picture)))
        white = Image.new("RGBA", picture.size, "white")
        opaque = Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
        fitted = ImageOps.fit(opaque, (size[1], size[0]), Image.Resampling.BILINEAR)
        return np.moveaxis(np.asarray(fitted), -1, 0) / 255
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FormatError(f"{path} cannot be read: {error}.\nReplace it, or delete it.") from None


def _as_bytes(grey: Array) -> Array:
    """Grey of 16 bits, or in floats from 0 to 1, which Pillow would cut off at 255."""
    white = 1 if grey.dtype.kind == "f" else 2**16 - 1
    if not (grey.min() >= 0 and grey.max() <= white):
        raise ValueError(f"its values are not from 0 to {white}")
    return np.rint(grey * (255 / white)).astype(np.uint8)
