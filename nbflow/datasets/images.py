"""Three classic sets of labelled images. Pixels are float32 in [0, 1], and labels are int64."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nbflow.datasets.downloads import MissingDataError, download
from nbflow.datasets.idx import read_idx
from nbflow.datasets.splits import Dataset
from nbflow.ir.errors import FormatError
from nbflow.ir.types import Array

_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


class _Source(NamedTuple):
    name: str
    url: str
    checksums: tuple[str, ...]
    """The published MD5 sums of the packed files."""


_FASHION = _Source(
    "fashion_mnist",
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
)
_MNIST = _Source(
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
)
_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


def digits() -> Dataset:
    """1,797 handwritten digits as (n, 64). Images 0, 5, 10 and so on are the test set.

    By E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository, CC BY 4.0.

    >>> nf.datasets.digits().train_x.shape
    (1437, 64)
    """
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.int64, delimiter=",")
    x, y = (table[:, :-1] / 16).astype(np.float32), table[:, -1]
    test = np.arange(len(table)) % 5 == 0
    return Dataset(x[~test], y[~test], x[test], y[test])


def fashion_mnist(
    folder: str | os.PathLike[str] | None = None, *, download: bool = True
) -> Dataset:
    """60,000 and 10,000 pictures of clothes as (n, 28, 28), in 10 classes.

    The four IDX files come from `folder`, from Debian's `dataset-fashion-mnist`, or else from a
    download that is checked and cached. By Xiao, Rasul and Vollgraf (Zalando, 2017), MIT licence.
    With `download=False`, missing files raise `FileNotFoundError`.

    >>> nf.datasets.fashion_mnist().test_x.shape  # doctest: +SKIP
    (10000, 28, 28)
    """
    if folder is None and (_DEBIAN_FASHION.is_dir() or not download):
        folder = _DEBIAN_FASHION
    return _load(_FASHION, folder)


def mnist(folder: str | os.PathLike[str] | None = None) -> Dataset:
    """60,000 and 10,000 handwritten digits as (n, 28, 28), from `folder` or a cached download.

    By LeCun, Cortes and Burges, from NIST's data.

    >>> nf.datasets.mnist().test_x.shape  # doctest: +SKIP
    (10000, 28, 28)
    """
    return _load(_MNIST, folder)


def _load(source: _Source, folder: str | os.PathLike[str] | None) -> Dataset:
    if folder is None:
        packed = dict(zip((f"{name}.gz" for name in _FILES), source.checksums, strict=True))
        paths = download(source.name, source.url, packed, "the four IDX files")
    else:
        paths = [_find(Path(folder).expanduser(), name) for name in _FILES]
    return Dataset(*_labelled(*paths[:2]), *_labelled(*paths[2:]))


def _find(folder: Path, name: str) -> Path:
    # Some copies, such as Kaggle's, have a dot before "idx".
    for spelling in (name, name.replace("-idx", ".idx")):
        for path in (folder / f"{spelling}.gz", folder / spelling):
            if path.is_file():
                return path
    problem = f"has no {name}.gz or {name}" if folder.is_dir() else "is not a folder"
    raise MissingDataError(f"{folder} {problem}. Name the folder that holds {', '.join(_FILES)}.")


def _labelled(image_file: Path, label_file: Path) -> tuple[Array, Array]:
    images, labels = read_idx(image_file, 3), read_idx(label_file, 1)
    if len(images) != len(labels):
        raise FormatError(
            f"{image_file} has {len(images):,} images, but {label_file} has {len(labels):,} "
            "labels. Use files of the same set."
        )
    return np.divide(images, 255, dtype=np.float32), labels.astype(np.int64)
