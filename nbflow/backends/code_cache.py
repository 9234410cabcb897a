"""Compiled code on disk, so that a restarted kernel does not compile again.

The folder is `NBFLOW_CACHE` if that is set, and otherwise the user's cache folder. It is only ever
a short cut: an entry that is damaged is built again, and a folder that is read-only is not used.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path

import platformdirs

_MOST_ENTRIES = 20_000
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("NBFLOW_CACHE") or platformdirs.user_cache_dir("nbflow"), "kernels")


def cached(description: str, build: Callable[[], bytes]) -> bytes:
    """The result of `build`, from disk if possible. `description` holds all that it depends on."""
    path = folder() / hashlib.sha256(description.encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(path, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    code = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _trim(path.parent)
        # Renaming is atomic, so other processes see the whole entry or none.
        partial = path.with_suffix(f".{secrets.token_hex(4)}")
        try:
            partial.write_bytes(_digest(path, code) + code)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return code


def _digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


@functools.cache
def _trim(place: Path) -> None:
    """Once in a process, drop the older half of a folder that has grown too large."""
    names = os.listdir(place)
    if len(names) > _MOST_ENTRIES:
        entries = sorted((place / name for name in names), key=os.path.getmtime)
        for entry in entries[: len(entries) // 2]:
            entry.unlink(missing_ok=True)
