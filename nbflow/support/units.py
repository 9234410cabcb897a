"""Amounts of memory and time, as people read them."""

from __future__ import annotations

MIB = 1 << 20


def show_bytes(nbytes: float) -> str:
    """For example "512 B", "1.5 MiB" or "2 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{round(nbytes, 2):.4g} {unit}"
        nbytes /= 1024
    return f"{round(nbytes, 2):.4g} TiB"


def show_seconds(seconds: float) -> str:
    """For example "12.5 us" or "3 ms"."""
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"
