"""Reading the tensors of a safetensors file, each only when it is wanted."""

from __future__ import annotations

import dataclasses
import json
import math
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from nbflow.ir.errors import FormatError
from nbflow.ir.types import Array, DType

_STORED_AS = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}"
    for kind, sizes in {"F": (2, 4, 8), "I": (1, 2, 4, 8), "U": (1, 2, 4, 8)}.items()
    for size in sizes
}
_PICKLES = (b"PK", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


class TensorFile:
    """An open safetensors file. It can still be read after it has been deleted or replaced."""

    def __init__(self, path: Path) -> None:
        from safetensors import SafetensorError, safe_open

        self.path, self._file = path, path.open("rb")
        self.close = weakref.finalize(self, self._file.close)
        self._stamp, start = self._current_stamp(), self._file.read(8)
        try:
            with safe_open(path, "numpy") as checked:  # the library checks every size and offset
                self.metadata: dict[str, str] = checked.metadata() or {}
        except SafetensorError as error:
            self.close()
            if start.startswith(_PICKLES):
                raise FormatError(
                    f"{path} looks like a pickle or a zip archive, as torch.save and np.savez "
                    "write. nbflow reads only safetensors, and never unpickles."
                ) from None
            raise damaged(path, str(error)) from None
        self._header = json.loads(self._file.read(int.from_bytes(start, "little")))
        self._header.pop("__metadata__", None)
        self._data = self._file.tell()

    def tensors(self) -> dict[str, StoredTensor]:
        """Every tensor by its key. Nothing is read yet."""
        found = {}
        for key, entry in self._header.items():
            if entry["dtype"] not in _STORED_AS:
                raise FormatError(
                    f"{key} in {self.path} has the type {entry['dtype']}, which nbflow cannot "
                    "read. It reads floats of 16, 32 and 64 bits, integers and bools."
                )
            dtype = np.dtype("float32" if entry["dtype"] == "BF16" else _STORED_AS[entry["dtype"]])
            found[key] = StoredTensor(self, key, tuple(entry["shape"]), dtype)
        return found

    def read(self, key: str) -> Array:
        """A read-only array. It has a mapping of its own, so dropping it frees its memory."""
        if self._current_stamp() != self._stamp:
            raise FormatError(
                f"{self.path} has been overwritten since it was opened, and {key} had not been "
                "read from it yet. Load the model again."
            )
        entry = self._header[key]
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        start, count = self._data + entry["data_offsets"][0], math.prod(entry["shape"])
        array = np.frombuffer(mapped, _STORED_AS[entry["dtype"]], count, start)
        if entry["dtype"] == "BF16":  # the upper half of a float32
            array = np.left_shift(array, 16, dtype=np.uint32).view(np.float32)
        return array.reshape(entry["shape"])

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@dataclasses.dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor that stays in its file: `np.asarray` reads it, anew each time.

    As a variable's first value, it keeps a model from being in memory twice.
    """

    file: TensorFile
    key: str
    shape: tuple[int, ...]
    dtype: DType
    transposed: bool = False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self.file.read(self.key)
        array = np.asarray(array.T if self.transposed else array, dtype or self.dtype, order="C")
        array.flags.writeable = False
        return array.copy() if copy else array


def damaged(path: Path, cause: str) -> FormatError:
    """The error for a file that cannot be what was written."""
    return FormatError(
        f"{path} is truncated, damaged or not a safetensors file ({cause}). Nothing was loaded."
    )
