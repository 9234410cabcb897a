"""The device panel's settings before they are applied, as plain data without widgets."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbflow.backends.cuda.cards import Card
from nbflow.ir.errors import DeviceError
from nbflow.runtime.config.device_config import DeviceConfig
from nbflow.runtime.config.host import Host
from nbflow.runtime.config.resolution import Spec, resolve, thread_budget, usable_bytes
from nbflow.runtime.config.site import Site
from nbflow.runtime.config.virtual_devices import REST, VirtualDevices
from nbflow.support.units import MIB, show_bytes

_MOST_URGENT_CPU = -5
_AMOUNT = re.compile(r"(\d{1,3}(?:,\d{3})+|\d{0,9}\.?\d{1,9})\s*(?:([kmgt])(?:i?b)?)?")
_UNITS = {"k": 2**-10, "m": 1, "g": 2**10, "t": 2**20}


@dataclass
class Row:
    """One virtual device."""

    limit_mb: float | None = None
    """`None` is an equal part of what the others leave."""
    priority: int = 0
    share: float | None = None
    typed: str = field(default="", compare=False)
    """A limit as text, such as `300` or `1.5 GiB`. If there is one, it counts."""

    def wanted_mb(self) -> float | None:
        """The limit that is typed, or else the one that is set."""
        text = self.typed.strip().lower()
        if not text or text in ("rest", "the rest", "no limit"):
            return None if text else self.limit_mb
        found = _AMOUNT.fullmatch(text)
        if not found or not float(found[1].replace(",", "")):
            raise DeviceError(
                f"{self.typed!r} is not a memory limit. Type one such as 300, 1.5 GiB or the rest."
            )
        return float(found[1].replace(",", "")) * _UNITS[found[2] or "m"]


@dataclass
class Section:
    """The virtual devices of one card, or of the CPU."""

    card: Card | None
    most_mb: int
    rows: list[Row]

    @property
    def title(self) -> str:
        owner = f"Card {self.card.number}, {self.card.name}" if self.card else "CPU"
        return f"{owner}: {show_bytes(self.most_mb * MIB)}"

    @property
    def most_urgent(self) -> int:
        wanted = [_MOST_URGENT_CPU, *(row.priority for row in self.rows)]
        return self.card.most_urgent if self.card else min(wanted)

    def limits(self, row: Row) -> list[float]:
        """The stops of a slider: four in each doubling, and wherever it stands."""
        ladder = {int(2**power * part) for power in range(30) for part in (1, 1.25, 1.5, 1.75)}
        return sorted({mb for mb in ladder if mb <= self.most_mb} | {row.limit_mb or 1})

    def entry(self, with_priorities: bool) -> VirtualDevices:
        if len(self.rows) == 1 and not self.rows[0].limit_mb and not with_priorities:
            return VirtualDevices()
        priorities = [row.priority for row in self.rows if with_priorities]
        return VirtualDevices([row.limit_mb or REST for row in self.rows], priorities)


class Form:
    """An editable configuration, which changes only the parts of the original that are edited."""

    def __init__(self, config: DeviceConfig, cards: Sequence[Card], host: Host, site: Site) -> None:
        specs = resolve(config, cards, host, site)
        self.sections = [
            _section(card, [spec for spec in specs if spec.card == card], host)
            for card in dict.fromkeys(spec.card for spec in specs)
        ]
        self.threads = thread_budget(config, host, site)
        self.most_threads = max(self.threads, thread_budget(DeviceConfig(), host, site))
        self.soft_placement = config.soft_placement
        self._start, self._threads = config, self.threads
        self._sections = copy.deepcopy(self.sections)

    def named_rows(self, section: Section) -> Iterator[tuple[str, Row]]:
        before = self.sections[: self.sections.index(section)] if section.card else []
        for number, row in enumerate(section.rows, sum(len(other.rows) for other in before)):
            yield f"{'gpu' if section.card else 'cpu'}:{number}", row

    def config(self) -> DeviceConfig:
        for row in (row for section in self.sections for row in section.rows):
            row.limit_mb = row.wanted_mb()
        changes: dict[str, Any] = {"soft_placement": self.soft_placement}
        if self.threads != self._threads:
            changes["threads"] = self.threads
        *cards, cpu = self.sections
        if cpu != self._sections[-1]:
            count, plain = len(cpu.rows), all(row == Row() for row in cpu.rows)
            changes["cpu_count"] = count if plain and count > 1 else None
            changes["cpu"] = None if plain else cpu.entry(any(row.priority for row in cpu.rows))
        if cards != self._sections[:-1]:
            rows = [row for section in cards for row in section.rows]
            shares = [row.share for row in rows]
            changes |= {
                "gpus": [section.entry(any(row.priority for row in rows)) for section in cards],
                "visible_gpus": [section.card.number for section in cards if section.card],
                "gpu_shares": shares if any(shares) else (),
                **dict.fromkeys(["memory_fraction", "devices_per_gpu", "gpu_count"]),
            }
        return dataclasses.replace(self._start, **changes)


def _section(card: Card | None, specs: list[Spec], host: Host) -> Section:
    most = usable_bytes(card.memory_bytes if card else host.memory_bytes, specs[0].cap)
    rows = [
        Row(
            None if spec.rest or spec.memory_limit_bytes >= most else spec.memory_limit_bytes / MIB,
            spec.priority,
            spec.part and round(spec.part[1] - spec.part[0], 9),
        )
        for spec in specs
    ]
    return Section(card, most // MIB, rows)
