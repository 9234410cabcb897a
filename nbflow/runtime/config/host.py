"""The cores and memory that this process may use, within any container's limits."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import NamedTuple

_CGROUP = Path("/sys/fs/cgroup")


class Host(NamedTuple):
    """The usable cores and main memory of a machine."""

    cores: int
    memory_bytes: int


def this_host() -> Host:
    return Host(usable_cores(), usable_memory())


def usable_memory(cgroup: Path = _CGROUP) -> int:
    """The bytes of memory that are installed, or fewer if a container's limit allows less."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    files = cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes"  # v2, v1
    limits = (file.read_text().strip() for file in files if file.exists())
    return min([installed, *(int(limit) for limit in limits if limit != "max")])


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """The cores in the affinity mask, or fewer if a container's quota allows less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, _quota(cgroup))))


def _quota(cgroup: Path) -> float:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf
