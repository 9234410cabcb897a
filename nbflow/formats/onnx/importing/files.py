"""Reading a model from wherever the user has it, and refusing what is not one."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx.checker import ValidationError

from nbflow.ir.errors import DTypeError, FormatError

_MISTAKEN_FOR_ONNX = {
    b"PK\x03\x04": "It is a zip archive, such as torch.save writes. Use torch.onnx.export.",
    b"\x1f\x8b": "It is compressed with gzip. Unpack it first.",
    b"version https://git-lfs": "It is a Git LFS pointer. Fetch the model with git lfs pull.",
    b"<": "It looks like a web page. Download the raw file.",
}


def read_model(source: Any) -> tuple[onnx.ModelProto, str]:
    """The model in a path, in bytes, in an open file or in a proto; and what to call it."""
    if isinstance(source, onnx.ModelProto):
        return _whole(source, "the model", b""), "the model"
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), "the model"), "the model"
    if hasattr(source, "read"):
        return read_model(source.read())
    if not isinstance(source, str | os.PathLike):
        raise DTypeError(
            f"import_onnx takes a path or an onnx.ModelProto, not a {type(source).__name__}."
        )
    path = Path(source).expanduser()
    model = _parse(path.read_bytes(), path.name)
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (ValidationError, OSError, ValueError, TypeError) as error:
        raise FormatError(
            f"{path.name} keeps its weights in another file, which cannot be read: {error}\n"
            "That file has to be whole, and an ordinary file inside the model's own folder."
        ) from None
    return model, path.name


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        raise _not_a_model(name, "its bytes cannot be decoded", data) from None
    return _whole(model, name, data)


def _whole(model: onnx.ModelProto, name: str, data: bytes) -> onnx.ModelProto:
    """Refuse a file that was cut between two fields: it decodes, but lacks what comes last."""
    if not model.graph.output:
        raise _not_a_model(name, "it has no graph with outputs", data)
    if not model.opset_import:
        raise _not_a_model(name, "it names no opset", data)
    return model


def _not_a_model(name: str, cause: str, data: bytes) -> FormatError:
    hints = (hint for start, hint in _MISTAKEN_FOR_ONNX.items() if data.startswith(start))
    remedy = next(hints, "It may be cut short or damaged. Copy it, or export it, again.")
    return FormatError(f"Cannot read {name} as ONNX: {cause}.\n{remedy}")
