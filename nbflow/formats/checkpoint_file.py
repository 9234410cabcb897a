"""A checkpoint on disk: safetensors, whose metadata holds a version, a checksum and JSON notes."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbflow.formats.files import write_whole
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

    def verify(self) -> None:
        """Raise if any bit has changed since it was written."""
        if self.checksum not in (None, _checksum(self.arrays, self.notes)):
            raise _damaged(self.path, "its contents do not match their checksum")


def write(path: Path, arrays: Mapping[str, Array], notes: Mapping[str, Any]) -> None:
    """Write a checkpoint file, which appears whole or not at all."""
    from safetensors.numpy import save

    arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    metadata = {
        "format": "nbflow",
        "format_version": str(VERSION),
        "checksum": _checksum(arrays, notes),
        "notes": json.dumps(notes),
    }
    write_whole(path, save(dict(arrays), metadata))


def read(path: Path) -> Contents:
    """Read a checkpoint file, without verifying it. Nothing in it is ever run or unpickled."""
    from safetensors import SafetensorError, safe_open

    with path.open("rb") as raw:  # this gives the usual errors for a missing file or a folder
        start = raw.read(2)
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            ours = metadata.get("format") == "nbflow"
            if ours and (version := metadata.get("format_version", "")) != str(VERSION):
                raise FormatError(
                    f"{path} has format version {version}, which is newer than or unknown to this "
                    f"nbflow: it reads version {VERSION}. Nothing was loaded. Upgrade nbflow."
                )
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (no dict)
        if not ours:
            return Contents(path, arrays, {}, None)
        return Contents(path, arrays, json.loads(metadata["notes"]), metadata["checksum"])
    except (SafetensorError, TypeError, KeyError, json.JSONDecodeError) as error:
        if start == b"PK" or start in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
            raise FormatError(
                f"{path} looks like a pickle or a zip archive, as torch.save and np.savez write. "
                "nbflow reads only safetensors, and never unpickles."
            ) from None
        raise _damaged(path, str(error)) from None


def _checksum(arrays: Mapping[str, Array], notes: Mapping[str, Any]) -> str:
    total = zlib.crc32(json.dumps([sorted(arrays), notes]).encode())
    for key in sorted(arrays):
        total = zlib.crc32(arrays[key].reshape(-1).view(np.uint8).data, total)
    return f"crc32:{total:08x}"


def _damaged(path: Path, cause: str) -> FormatError:
    return FormatError(
        f"{path} is truncated, damaged or not a safetensors file ({cause}). Nothing was loaded."
    )
