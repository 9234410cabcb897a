"""The ledger: files in which a user's processes tell each other how much memory they hold.

Each user has a folder, and each process has two files in it. One is its entry, which it maps into
memory, so that keeping it current costs one store, even in a finaliser. The other is a lock that it
holds for life. The system frees that lock however the process ends, and an entry whose lock is free
counts for nothing. So there is no daemon, and no process id has to mean the same to everybody.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import numpy as np

from nbflow.ir.errors import DeviceError
from nbflow.runtime.config.site import Site
from nbflow.support.units import MIB

_PREFIX = "nbflow-ledger-"
_NUMBERS = ("pid", "gpu", "cpu", "gpu_cap", "cpu_cap")
_RECORD = np.dtype([*((field, "<i8") for field in _NUMBERS), ("notebook", "<U64")])

_PATIENCE = 10
"""Seconds to wait for a turn, which another process keeps only while it reads the entries."""


class Entry(NamedTuple):
    """The bytes that one process holds, and its caps, which are 0 if it has none."""

    user: str
    pid: int
    gpu: int
    cpu: int
    gpu_cap: int
    cpu_cap: int
    notebook: str


class Ledger:
    """This user's folder, and this process's entry in it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._record: Any = None
        self._file = folder / f"{os.getpid()}-{os.urandom(4).hex()}.entry"
        self._life = _lock(self._file)

    def note_caps(self, site: Site) -> None:
        """Caps are recorded only for `nbflow top` to show."""
        caps = {"gpu_cap": site.gpu_memory_mb, "cpu_cap": site.cpu_memory_mb}
        with self.turn():
            for field, cap in caps.items():
                self._record[field] = min(int(cap.value * MIB), 1 << 62) if cap else 0

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """In this block, no other process or thread of this user takes more memory."""
        with contextlib.ExitStack() as stack:
            try:
                self._make_folder()
                stack.enter_context(_lock(self._folder / "turn").acquire(_PATIENCE, 0.002))
                if self._record is None or not self._file.exists():
                    self._enter()
            except OSError as error:  # a lock's time-out is one too
                raise DeviceError(
                    f"The site's ledger in {self._folder} cannot be written: {error}\nSet ledger "
                    "in site.toml to a local folder in which every user may make a folder."
                ) from None
            yield

    def record(self, kind: str, nbytes: int) -> bool:
        """Set what this process holds on "cpu" or "gpu" devices. Whether that changed it."""
        if self._record is None or self._record[kind][0] == nbytes:
            return False
        self._record[kind] = nbytes
        return True

    def others(self) -> list[Entry]:
        """The entries of this user's other processes. Those that ended since `sweep` are too."""
        return [entry for file, entry in _read(self._folder) if file != self._file]

    def sweep(self) -> None:
        """Remove the entries of processes that have ended."""
        for file in self._folder.glob("*.entry"):
            if file != self._file and not _alive(file):
                with contextlib.suppress(OSError):  # another process is sweeping too
                    file.unlink(missing_ok=True)
                    file.with_suffix(".lock").unlink()

    def _make_folder(self) -> None:
        with contextlib.suppress(FileExistsError):
            self._folder.mkdir()
            self._folder.chmod(0o755)  # whatever the umask, since `nbflow top` shows everybody
        if hasattr(os, "getuid") and self._folder.lstat().st_uid != os.getuid():
            raise PermissionError("it belongs to another account.")

    def _enter(self) -> None:
        """Make the entry, or make it again if a cleaner of temporary files has removed it."""
        first = np.zeros(1, _RECORD) if self._record is None else self._record
        first["pid"], first["notebook"] = os.getpid(), Path(os.getenv("JPY_SESSION_NAME", "")).name
        self._life.release()
        self._life.acquire(_PATIENCE)  # before the entry exists, so that nobody sweeps it
        self._file.write_bytes(first.tobytes())
        self._file.chmod(0o644)
        self._record = np.memmap(self._file, _RECORD, "r+")


_ledgers: dict[Path, Ledger] = {}
if hasattr(os, "register_at_fork"):  # a forked child needs an entry of its own
    os.register_at_fork(after_in_child=_ledgers.clear)


def folder_for(site: Site) -> Path | None:
    """This user's folder, if the site has a use for a ledger."""
    if not (site.ledger or site.cpu_memory_mb or site.gpu_memory_mb):
        return None
    import psutil

    user = os.getenv("JUPYTERHUB_USER") or psutil.Process().username()
    return _root(site) / (_PREFIX + quote(user, safe=""))


def ledger_in(folder: Path) -> Ledger:
    """The one ledger that this process keeps in `folder`."""
    return _ledgers.get(folder) or _ledgers.setdefault(folder, Ledger(folder))


def everybody(site: Site) -> list[Entry]:
    """The entries of all users' living processes."""
    folders = _root(site).glob(f"{_PREFIX}*")
    return sorted(entry for folder in folders for file, entry in _read(folder) if _alive(file))


def _root(site: Site) -> Path:
    return site.ledger or Path(tempfile.gettempdir())


def _read(folder: Path) -> Iterator[tuple[Path, Entry]]:
    user = unquote(folder.name.removeprefix(_PREFIX))
    for file in folder.glob("*.entry"):
        try:
            (record,) = np.frombuffer(file.read_bytes(), _RECORD).tolist()
        except (OSError, ValueError):  # it has just been swept, or is just being made
            continue
        yield file, Entry(user, *record)


def _lock(file: Path) -> Any:
    """Trying a lock takes the right to write to it, and any user's `nbflow top` has to try."""
    from filelock import FileLock

    mode = 0o666 if file.suffix == ".entry" else 0o600
    return FileLock(file.with_suffix(".lock"), mode=mode, thread_local=False)


def _alive(file: Path) -> bool:
    try:
        with _lock(file).acquire(blocking=False):
            return False
    except OSError:
        return True
