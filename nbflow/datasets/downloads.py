"""Checked and cached downloads of data sets."""

from __future__ import annotations

from pathlib import Path

from nbflow.ir.errors import FormatError, NbflowError


class MissingDataError(NbflowError, FileNotFoundError):
    """The files of a data set are not in their folder, or cannot be downloaded."""


def download(data_set: str, url: str, checksums: dict[str, str], files: str) -> list[Path]:
    """The files under `url` that have these names and MD5 sums. `files` says what they are."""
    import pooch

    cache = pooch.os_cache("nbflow") / data_set
    try:
        return [
            Path(pooch.retrieve(url + name, f"md5:{checksum}", name, cache))
            for name, checksum in checksums.items()
        ]
    except (OSError, ValueError) as error:
        kind = MissingDataError if isinstance(error, OSError) else FormatError
        raise kind(
            f"The download from {url} failed: {error}\nPut {files} in a folder, and call "
            f"{data_set}(folder)."
        ) from None
