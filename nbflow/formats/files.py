"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path


def write_whole(path: Path, content: bytes) -> None:
    """Write beside `path`, wait for the disk, and only then take its place."""
    target = path.resolve()  # a link stays a link
    partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with _blaming(path):
            _make_folder(target.parent)
            with partial.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def require_writable(folder: Path) -> None:
    """Make `folder`, and raise now the error that saving into it would raise later."""
    with _blaming(folder):
        _make_folder(folder)
        tempfile.TemporaryFile(dir=folder).close()


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise OSError(errno.ENOTDIR, f"{folder.name} is a file, not a folder") from None


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Have errors name the user's path. The system's name the hidden file, or none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
