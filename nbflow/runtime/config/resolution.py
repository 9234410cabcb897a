"""From a configuration and a description of the machine to a list of devices. It is pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nbflow.backends.cuda.cards import Card
from nbflow.ir.errors import DeviceError
from nbflow.runtime.config.device_config import DeviceConfig, check_one_entry_each
from nbflow.runtime.config.host import Host
from nbflow.runtime.config.site import Cap, Site
from nbflow.runtime.config.virtual_devices import REST, VirtualDevices
from nbflow.support.units import MIB, show_bytes


class Spec(NamedTuple):
    """A virtual device that has not been opened."""

    name: str
    memory_limit_bytes: int
    priority: int = 0
    limited: bool = False
    """If not, the limit is only what the machine has."""
    card: Card | None = None
    part: tuple[float, float] | None = None
    """The range of the card's multiprocessors that it runs on, such as (0.25, 1)."""
    threads: int = 0
    cap: Cap | None = None
    """On the memory of all devices of its kind, in all of the user's processes."""
    rest: bool = False
    """Its limit is a part of what the other devices leave."""


def resolve(config: DeviceConfig, cards: Sequence[Card], host: Host, site: Site) -> list[Spec]:
    """The GPU devices and then the CPU devices. Without cards, the GPU settings are not used."""
    gpus = _gpus(config, _visible(config, cards), site.gpu_memory_mb) if cards else []
    return [*gpus, *_cpus(config, host, site)]


def thread_budget(config: DeviceConfig, host: Host, site: Site) -> int:
    """How many threads all CPU devices have between them."""
    if site.threads is None:
        return config.threads or host.cores
    if config.threads and config.threads > site.threads.value:
        raise DeviceError(f"{config.threads} threads are more than {site.threads}.")
    return config.threads or min(host.cores, int(site.threads.value))


def usable_bytes(present: int, cap: Cap | None) -> int:
    """How much of the memory that is present a site lets this process use."""
    return min(present, int(cap.value * MIB)) if cap else present


def _visible(config: DeviceConfig, cards: Sequence[Card]) -> list[Card]:
    numbers = range(len(cards)) if config.visible_gpus is None else config.visible_gpus
    for number in numbers:
        if number >= len(cards):
            present = ", ".join(f"{card.number} ({card.name})" for card in cards)
            raise DeviceError(
                f"Visible cards must exist, but there is no card {number}, only {present}."
            )
    visible = [cards[number] for number in numbers[: config.gpu_count]]
    check_one_entry_each(config, len(visible))
    return visible


def _cpus(config: DeviceConfig, host: Host, site: Site) -> list[Spec]:
    cap = site.cpu_memory_mb
    if config.cpu and config.cpu.memory_limit_mb:
        parts = _split(config.cpu, host.memory_bytes, "the host", _part_of(cap, [config.cpu]))
        specs = _numbered("cpu", parts, cap)
        _check_cap(specs, cap)
    else:
        whole = Spec("", usable_bytes(host.memory_bytes, cap), limited=cap is not None)
        specs = _numbered("cpu", [(0, whole)] * (config.cpu_count or 1), cap)
    each, spare = divmod(thread_budget(config, host, site), len(specs))
    return [spec._replace(threads=max(1, each + (n < spare))) for n, spec in enumerate(specs)]


def _gpus(config: DeviceConfig, cards: list[Card], cap: Cap | None) -> list[Spec]:
    entries: Sequence[VirtualDevices | None] = config.gpus or [None for _ in cards]
    allowed = _part_of(cap, entries)
    found: list[tuple[int, Spec]] = []
    for card, entry in zip(cards, entries, strict=True):
        if entry and entry.memory_limit_mb:
            _check_priorities(entry, card)
            parts = _split(entry, card.memory_bytes, f"card {card.number} ({card.name})", allowed)
        else:
            count = config.devices_per_gpu or 1
            nbytes = int(card.memory_bytes * (config.memory_fraction or 1))
            if allowed is not None and not config.memory_fraction:
                nbytes = min(nbytes, max(allowed, count))
            limit = nbytes // count
            parts = [(0, Spec("", limit, limited=limit < card.memory_bytes))] * count
        found += [(ordinal, spec._replace(card=card)) for ordinal, spec in parts]
    specs = _numbered("gpu", found, cap)
    _check_cap(specs, cap)
    return _with_shares(specs, config.gpu_shares) if specs and config.gpu_shares else specs


def _part_of(cap: Cap | None, entries: Sequence[VirtualDevices | None]) -> int | None:
    """The bytes that a cap leaves for each whole card, and each device whose limit is "rest"."""
    if cap is None:
        return None
    limits = [limit for entry in entries for limit in (entry and entry.memory_limit_mb) or [REST]]
    given = sum(int(limit * MIB) for limit in limits if limit != REST)
    return (int(cap.value * MIB) - given) // max(1, limits.count(REST))


def _split(
    entry: VirtualDevices, present: int, owner: str, allowed: int | None
) -> list[tuple[int, Spec]]:
    """The devices of an entry with limits, each with its ordinal. `allowed` caps each "rest"."""
    limits = entry.memory_limit_mb
    given, rests = sum(int(mb * MIB) for mb in limits if mb != REST), limits.count(REST)
    if given + rests > present:
        problem = "is more than" if given > present else 'leaves no "rest" of'
        raise DeviceError(
            f"The memory limits add up to {show_bytes(given)}, which {problem} the "
            f"{show_bytes(present)} that {owner} has."
        )
    rest = (present - given) // max(1, rests)
    if allowed is not None:
        rest = min(rest, max(allowed, 1))  # if the cap leaves nothing, its own check refuses
    zeros = [0] * len(limits)
    rows = zip(entry.device_ordinal or zeros, limits, entry.priority or zeros, strict=True)
    return [
        (ordinal, Spec("", rest if mb == REST else int(mb * MIB), priority, True, rest=mb == REST))
        for ordinal, mb, priority in rows
    ]


def _numbered(kind: str, found: list[tuple[int, Spec]], cap: Cap | None) -> list[Spec]:
    ordered = sorted(found, key=lambda pair: pair[0])
    return [spec._replace(name=f"{kind}:{n}", cap=cap) for n, (_, spec) in enumerate(ordered)]


def _check_priorities(entry: VirtualDevices, card: Card) -> None:
    for priority in entry.priority:
        if priority < card.most_urgent:
            raise DeviceError(
                f"A priority must be in the card's range, but {priority} is outside that of card "
                f"{card.number} ({card.name}), which runs from 0 to {card.most_urgent}."
            )


def _check_cap(specs: list[Spec], cap: Cap | None) -> None:
    total = sum(spec.memory_limit_bytes for spec in specs)
    if cap and total > cap.value * MIB:
        raise DeviceError(f"The memory limits add up to {show_bytes(total)}, more than {cap}.")


def _with_shares(specs: list[Spec], shares: Sequence[float | None]) -> list[Spec]:
    if len(shares) != len(specs):
        raise DeviceError(
            f"gpu_shares needs one entry for each of {', '.join(spec.name for spec in specs)}, but "
            f"has {len(shares)}. Give None for a device that may use the whole card."
        )
    taken: dict[Card | None, float] = {}
    shared = []
    for spec, share in zip(specs, shares, strict=True):
        start = taken.get(spec.card, 0.0)
        stop = taken[spec.card] = round(start + (share or 0), 9)
        shared.append(spec._replace(part=(start, stop)) if share else spec)
    if (total := max(taken.values())) > 1:
        raise DeviceError(f"The shares of one card add up to {total:g}, but the most is 1.")
    return shared
