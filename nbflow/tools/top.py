"""`nbflow top`: who holds what, as NVIDIA's driver and the site's ledger tell it."""

from __future__ import annotations

import itertools
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from nbflow.ir.errors import FormatError
from nbflow.runtime.config.site import read_site, site_files
from nbflow.runtime.memory.ledger import Entry, everybody
from nbflow.support.units import MIB

Row = dict[str, Any]

_HOST_PID_NAMESPACE = "pid:[4026531836]"
"""Linux gives its first namespace of process ids this fixed number."""


def show_usage(*, as_json: bool = False) -> int:
    """Print the cards, their processes and each user's kernels, and return the exit status."""
    try:
        kernels = everybody(read_site(site_files()))
    except FormatError as error:
        print(f"nbflow: {error}", file=sys.stderr)
        return 1
    cards, problem = _ask_driver(kernels)
    if as_json:
        entries = [kernel._asdict() for kernel in kernels]
        print(json.dumps({"cards": cards, "driver_problem": problem, "kernels": entries}, indent=2))
    else:
        parts = [_card_table(card) for card in cards] or [f"No card is seen: {problem}."]
        print(*parts, _kernel_table(kernels), sep="\n\n")
    return 0


def _ask_driver(kernels: Sequence[Entry]) -> tuple[list[Row], str | None]:
    """The cards, or why there are none. NVML opens no CUDA context, so this takes no memory."""
    import pynvml as nvml

    def optional(query: Callable[..., Any], *arguments: Any) -> Any:
        """A card under MIG, Windows or WSL declines some questions."""
        try:
            return query(*arguments)
        except nvml.NVMLError:
            return None

    def describe(number: int) -> Row:
        card = nvml.nvmlDeviceGetHandleByIndex(number)
        # Version 1 counts what the driver reserves as used, which nvidia-smi does not.
        memory = optional(nvml.nvmlDeviceGetMemoryInfo, card, nvml.nvmlMemory_v2)
        rates = optional(nvml.nvmlDeviceGetUtilizationRates, card)
        processes = optional(nvml.nvmlDeviceGetComputeRunningProcesses, card) or []
        return {
            "number": number,
            "name": nvml.nvmlDeviceGetName(card),
            "used": None if memory is None else memory.used,
            "total": None if memory is None else memory.total,
            "busy_percent": None if rates is None else rates.gpu,
            "processes": [
                {"pid": each.pid, "used": each.usedGpuMemory, **_owner(each.pid, kernels)}
                for each in processes
            ],
        }

    try:
        nvml.nvmlInit()
        try:
            cards = [describe(number) for number in range(nvml.nvmlDeviceGetCount())]
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        return [], str(error)
    return cards, None if cards else "the driver lists none"


def _owner(pid: int, kernels: Sequence[Entry]) -> Row:
    """The driver may give the host's ids, which in a container would name the wrong processes."""
    import psutil

    found = [kernel for kernel in kernels if kernel.pid == pid and kernel.gpu]
    if len(found) == 1:
        return {"user": found[0].user, "name": found[0].notebook or "nbflow"}
    try:
        if not psutil.LINUX or os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE:
            process = psutil.Process(pid)
            return {"user": process.username(), "name": process.name()}
    except (OSError, psutil.Error):
        pass
    return {"user": None, "name": None}


def _card_table(card: Row) -> str:
    busy = "?" if card["busy_percent"] is None else card["busy_percent"]
    title = f"Card {card['number']}, {card['name']}: {_mib(card['used'])} of {_mib(card['total'])}"
    largest = sorted(card["processes"], key=lambda each: -(each["used"] or 0))
    rows = [(p["user"] or "?", p["pid"], _mib(p["used"]), p["name"] or "?") for p in largest]
    table = "\n" + _table([("USER", "PID", "MiB", "NAME"), *rows]) if rows else ""
    return f"{title} MiB used, {busy}% busy{table}"


def _kernel_table(kernels: Sequence[Entry]) -> str:
    if not kernels:
        return "No kernel is in the ledger. One is kept if site.toml sets a memory cap or ledger."
    rows: list[Sequence[object]] = [("USER", "PID", "GPU MiB", "CPU MiB", "NOTEBOOK")]
    for user, group in itertools.groupby(kernels, lambda kernel: kernel.user):
        own = list(group)
        gpu = _of_cap(sum(k.gpu for k in own), max(k.gpu_cap for k in own))
        cpu = _of_cap(sum(k.cpu for k in own), max(k.cpu_cap for k in own))
        rows.append((user, "all", gpu, cpu, ""))
        rows += [("", k.pid, _mib(k.gpu), _mib(k.cpu), k.notebook) for k in own]
    return f"Charged by nbflow\n{_table(rows)}"


def _of_cap(nbytes: int, cap: int) -> str:
    return f"{_mib(nbytes)} of {_mib(cap)}" if cap else _mib(nbytes)


def _mib(nbytes: int | None) -> str:
    return "?" if nbytes is None else str(-(-nbytes // MIB))


def _table(rows: Sequence[Sequence[object]]) -> str:
    """Text in the first and last columns, numbers between. Users' text cannot steer a terminal."""
    cells = [["".join(c if c.isprintable() else "?" for c in str(x)) for x in row] for row in rows]
    first, *widths, _ = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = (
        "  ".join(["", name.ljust(first), *map(str.rjust, numbers, widths), last]).rstrip()
        for name, *numbers, last in cells
    )
    return "\n".join(lines)
