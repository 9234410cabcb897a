"""A real text and three colour photographs, which ship in the package. See `samples.LICENSE`."""

from __future__ import annotations

import gzip
from pathlib import Path
from typing import Any

import numpy as np

from nbflow.datasets.folders import read_picture
from nbflow.ir.habits import misfit
from nbflow.ir.types import Array
from nbflow.ops.neural.windows import per_axis

_HERE = Path(__file__).parent


def pride_and_prejudice() -> str:
    """The text of Jane Austen's novel of 1813: 684,768 ASCII characters, in the public domain.

    >>> nf.datasets.pride_and_prejudice()[:19]
    'PRIDE AND PREJUDICE'
    """
    return gzip.decompress((_HERE / "pride_and_prejudice.txt.gz").read_bytes()).decode()


def photograph(name: str, size: Any = 224) -> Array:
    """The photograph "cat", "coffee" or "rocket", as float32 (3, height, width) from 0 to 1.

    `size` is one number or (height, width). The picture is scaled to cover it, and cut to its
    middle. By Stefan van der Walt (CC0), Rachel Michetti (CC0) and SpaceX (public domain).

    >>> nf.datasets.photograph("cat", 64).shape
    (3, 64, 64)
    """
    paths = {path.stem: path for path in sorted((_HERE / "photographs").glob("*.jpg"))}
    if not isinstance(name, str) or name not in paths:
        raise misfit(
            f"There is no photograph {name!r}",
            f"Choose from {', '.join(paths)}, or read your own with image_folder.",
        )
    return read_picture(paths[name], per_axis("photograph", "size", size, 2)).astype(np.float32)
