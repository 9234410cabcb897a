"""A checkpoint on disk: safetensors, whose metadata holds a version, a checksum and JSON notes."""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbflow.formats.files import write_whole
from nbflow.formats.tensor_file import TensorFile, damaged
from nbflow.ir.errors import FormatError
from nbflow.ir.types import Array

VERSION = 1


class Contents(NamedTuple):
    """The arrays and the metadata of a checkpoint file."""

    path: Path
    arrays: dict[str, Array]
    notes: dict[str, Any]
    checksum: str | None
    """`None` in a safetensors file that another program wrote."""
    layout: dict[str, Any]
    """What helps to match the keys to another build of the model. A file need not have any."""

    def verify(self) -> None:
        """Raise if any bit has changed since it was written."""
        if self.checksum not in (None, _checksum(self.arrays, self.notes)):
            raise damaged(self.path, "its contents do not match their checksum")


def write(
    path: Path,
    arrays: Mapping[str, Array],
    notes: Mapping[str, Any],
    layout: Mapping[str, Any] | None = None,
) -> None:
    """Write a checkpoint file, which appears whole or not at all."""
    from safetensors.numpy import save

    arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    metadata = {
        "format": "nbflow",
        "format_version": str(VERSION),
        "checksum": _checksum(arrays, notes),
        "notes": json.dumps(notes),
    }
    if layout:
        metadata |= {"layout": json.dumps(layout), "layout_checksum": _checksum({}, layout)}
    write_whole(path, save(dict(arrays), metadata))


def read(path: Path) -> Contents:
    """Read a checkpoint file, without verifying it. Nothing in it is ever run or unpickled."""
    with contextlib.closing(TensorFile(path)) as file:
        metadata = file.metadata
        arrays = {key: np.asarray(stored).copy() for key, stored in sorted(file.tensors().items())}
    ours = metadata.get("format") == "nbflow"
    if ours and (version := metadata.get("format_version", "")) != str(VERSION):
        raise FormatError(
            f"{path} has format version {version}, which is newer than or unknown to this "
            f"nbflow: it reads version {VERSION}. Nothing was loaded. Upgrade nbflow."
        )
    if not ours:
        return Contents(path, arrays, {}, None, {})
    try:
        layout = json.loads(metadata.get("layout", "{}"))
        if layout and metadata["layout_checksum"] != _checksum({}, layout):
            raise damaged(path, "its layout does not match its checksum")
        return Contents(path, arrays, json.loads(metadata["notes"]), metadata["checksum"], layout)
    except (KeyError, json.JSONDecodeError) as error:
        raise damaged(path, str(error)) from None


def _checksum(arrays: Mapping[str, Array], notes: Mapping[str, Any]) -> str:
    total = zlib.crc32(json.dumps([sorted(arrays), notes]).encode())
    for key in sorted(arrays):
        total = zlib.crc32(arrays[key].reshape(-1).view(np.uint8).data, total)
    return f"crc32:{total:08x}"
