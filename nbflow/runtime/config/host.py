"""The cores and memory that this process may use, within the limits of its control groups.

Containers, systemd and Slurm all set limits by Linux's control groups. A limit can be on the
process's own group or on any above it, and the lowest holds.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


class Host(NamedTuple):
    """The usable cores and main memory of a machine."""

    cores: int
    memory_bytes: int


def this_host() -> Host:
    return Host(usable_cores(), usable_memory())


def usable_memory(cgroup: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> int:
    """The bytes of memory that are installed, or fewer if a control group allows less."""
    import psutil

    limits = [
        _words(group / name)
        for group in _groups("memory", cgroup, membership)
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")  # the last is version 1
    ]
    numbers = [int(words[0]) for words in limits if words not in ([], ["max"])]
    return min([psutil.virtual_memory().total, *numbers])


def usable_cores(cgroup: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> int:
    """The cores in the affinity mask, or fewer if a control group's quota allows less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = map(_quota, _groups("cpu", cgroup, membership))
    return max(1, math.ceil(min(cores or 1, *quotas)))


def _quota(group: Path) -> float:
    version_1 = group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
    match _words(group / "cpu.max") or _words(*version_1):
        case [quota, period] if quota.isdigit():  # "max" and -1 mean that there is none
            return int(quota) / int(period)
    return math.inf


def _groups(controller: str, cgroup: Path, membership: Path) -> Iterator[Path]:
    """The folders of this process's groups and of all above them. Not all need exist."""
    # Version 2 has one tree and names no controller. Version 1 has a tree for each.
    own = {"": "/", controller: "/"}
    with contextlib.suppress(OSError):
        for line in os.fsdecode(membership.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            own |= dict.fromkeys(own.keys() & controllers.split(","), path)
    for tree, path in own.items():
        group = PurePosixPath(path.lstrip("/"))
        yield from (cgroup / tree / folder for folder in (group, *group.parents))


def _words(*files: Path) -> list[str]:
    """Nothing, unless they can all be read."""
    try:
        return [word for file in files for word in file.read_text("ascii").split()]
    except OSError:
        return []
