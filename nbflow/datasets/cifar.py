"""CIFAR-10, from its binary or its Python version, packed or unpacked."""

from __future__ import annotations

import io
import os
import pickle
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from nbflow.datasets.downloads import MissingDataError, download
from nbflow.datasets.splits import LabelledDataset
from nbflow.ir.errors import FormatError
from nbflow.ir.types import Array

_URL = "https://www.cs.toronto.edu/~kriz/"
_CHECKSUMS = {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}
_BATCHES = (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch")
_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_IMAGE = (3, 32, 32)


def cifar10(folder: str | os.PathLike[str] | None = None) -> LabelledDataset:
    """50,000 and 10,000 colour photographs as (n, 3, 32, 32), in the 10 `.classes`.

    They come from a download that is checked and cached, or from `folder`, which holds the binary
    or the Python version, packed or unpacked. By Krizhevsky, Nair and Hinton (2009).

    >>> nf.datasets.cifar10().train_x.shape  # doctest: +SKIP
    (50000, 3, 32, 32)
    """
    if folder is None:
        (folder,) = download("cifar10", _URL, _CHECKSUMS, "the archive")
    place = Path(folder).expanduser()
    files = _files(place)
    if missing := [name for name in _BATCHES if not {name, f"{name}.bin"} & files.keys()]:
        problem = f"has no {missing[0]}" if place.exists() else "does not exist"
        raise MissingDataError(
            f"{place} {problem}. Name the folder that holds CIFAR-10's archive or its batches."
        )
    *train, (test_x, test_y) = (_batch(place, name, files) for name in _BATCHES)
    train_x, train_y = map(np.concatenate, zip(*train, strict=True))
    train_x, test_x = (np.divide(x, 255, dtype=np.float32) for x in (train_x, test_x))
    return LabelledDataset(train_x, train_y, test_x, test_y).naming(_CLASSES.split())


def _files(place: Path) -> dict[str, bytes]:
    """The batches' contents by file name. Nothing is unpacked onto the disk."""
    found = [*place.glob("*_batch*"), *place.glob("cifar-10*/*_batch*")]
    if loose := {path.name: path.read_bytes() for path in found if path.stem in _BATCHES}:
        return loose
    archive = place if place.is_file() else min(place.glob("cifar-10-*.tar*"), default=None)
    if archive is None:
        return {}
    try:
        with tarfile.open(archive) as members:
            return {
                name.name: content.read()
                for member in members
                if (name := PurePosixPath(member.name)).stem in _BATCHES
                and member.isfile()
                and (content := members.extractfile(member))
            }
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise _damaged(archive, "it cannot be unpacked") from error


class _ArrayUnpickler(pickle.Unpickler):
    """Reads arrays and plain containers. Any other pickle could run code."""

    def find_class(self, module: str, name: str) -> Any:
        arrays = module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer")
        if arrays:
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        if (module, name) in (("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _batch(place: Path, name: str, files: dict[str, bytes]) -> tuple[Array, Array]:
    try:
        if f"{name}.bin" in files:
            records = np.frombuffer(files[f"{name}.bin"], np.uint8).reshape(-1, 1 + 3 * 32 * 32)
            pixels, labels = records[:, 1:], records[:, 0]
        else:
            stored = _ArrayUnpickler(io.BytesIO(files[name]), encoding="bytes").load()
            fields = {os.fsdecode(key): value for key, value in stored.items()}
            pixels, labels = fields["data"], fields["labels"]
        images, labels = pixels.reshape(len(labels), *_IMAGE), np.array(labels, np.int64)
    except Exception as error:  # a damaged pickle raises nearly anything
        raise _damaged(place, f"{name} does not hold images of 32 by 32 ({error})") from None
    if not len(labels) or not np.isin(labels, range(10)).all():
        raise _damaged(place, f"{name} does not hold labels from 0 to 9")
    return images, labels


def _damaged(path: Path, cause: str) -> FormatError:
    return FormatError(f"{path} is damaged, or is not CIFAR-10: {cause}.\nDownload it again.")
