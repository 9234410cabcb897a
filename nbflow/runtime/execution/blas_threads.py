"""Holding NumPy's BLAS to a device's threads while Python code of a step runs."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_lock = threading.Lock()
_holders: list[int] = []
_limit = ExitStack()

if hasattr(os, "register_at_fork"):  # the thread that holds the lock is not in the child
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


@functools.cache
def _libraries() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextmanager
def blas_threads(threads: int) -> Iterator[None]:
    """The setting is the whole process's, so the first to come sets it and the last restores it."""
    with _lock:
        if not _holders:
            _limit.enter_context(_libraries().limit(limits=threads))
        _holders.append(threads)
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _limit.close()
