"""`DeviceConfig`, and every rule about it that can be checked without a card."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbflow.ir.errors import DeviceError
from nbflow.runtime.config import config_proto
from nbflow.runtime.config.virtual_devices import REST, VirtualDevices

MOST_DEVICES = 256
"""On one card, or on the CPU."""

_MOST_THREADS = 1024


@dataclasses.dataclass(frozen=True, repr=False)
class DeviceConfig:
    """The virtual devices of a session, and the threads that its CPU devices share.

    >>> config = nf.DeviceConfig(cpu=nf.VirtualDevices(memory_limit_mb=[64, 32]))
    >>> [device.name for device in nf.Session("cpu", config).devices]
    ['cpu:0', 'cpu:1']
    """

    cpu: VirtualDevices | None = None
    gpus: Sequence[VirtualDevices] = ()
    """One entry for each visible card, or none to leave the cards whole."""
    visible_gpus: Sequence[int] | None = None
    """The numbers of the cards to use, in order. By default, all."""
    threads: int | None = None
    soft_placement: bool = False
    """Whether a node on a missing device moves to one that exists, with a warning."""
    _: dataclasses.KW_ONLY
    gpu_shares: Sequence[float | None] = ()
    """For gpu:0, gpu:1 and so on, the fraction of its card's multiprocessors that it runs on."""
    memory_fraction: float | None = None
    """The part of each card's memory to use."""
    devices_per_gpu: int | None = None
    """Split each card that has no limits of its own into this many equal parts."""
    cpu_count: int | None = None
    """This many CPU devices, without limits."""
    gpu_count: int | None = None
    """Use at most this many of the visible cards."""

    def __post_init__(self) -> None:
        for name, value in _normalised(self).items():
            object.__setattr__(self, name, value)
        _check_entries("cpu", [] if self.cpu is None else [self.cpu])
        _check_entries("gpus", self.gpus)
        _check_gpus(self)
        if self.cpu_count and self.cpu and self.cpu.memory_limit_mb:
            raise DeviceError("The limits in cpu already count the devices. Leave out cpu_count.")

    def to_config_proto(self) -> bytes:
        """A serialised TensorFlow `ConfigProto`. A warning lists what it cannot express."""
        return config_proto.write(vars(self))

    @classmethod
    def from_config_proto(cls, data: bytes) -> DeviceConfig:
        """What a serialised `ConfigProto` means. A warning lists the fields that are dropped."""
        return cls(**config_proto.read(data))

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        listed = (
            f"{field.name}={list(value) if isinstance(value, tuple) else value!r}"
            for field, value in values
            if value != field.default
        )
        return f"DeviceConfig({', '.join(listed)})"


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """`value` as an int, or an error about the setting `name`."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not least <= value <= most:
        raise DeviceError(f"{name} must be an integer from {least} to {most}, not {value!r}.")
    return int(value)


def _fraction(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) <= 1):
        raise DeviceError(f"{name} must be a fraction above 0 and at most 1, not {value!r}.")
    return None if value is None else float(value)


def _listed(given: Any) -> tuple[Any, ...]:
    if given is None:
        return ()
    return tuple(given) if np.iterable(given) and not isinstance(given, str) else (given,)


def _normalised(config: DeviceConfig) -> dict[str, Any]:
    """The fields as plain, hashable values."""
    fields: dict[str, Any] = {
        "gpus": _listed(config.gpus),
        "soft_placement": bool(config.soft_placement),
        "gpu_shares": tuple(_fraction("A share", share) for share in _listed(config.gpu_shares)),
        "memory_fraction": _fraction("The memory fraction", config.memory_fraction),
    }
    if config.visible_gpus is not None:
        cards = _listed(config.visible_gpus)
        fields["visible_gpus"] = tuple(whole_number("A visible card", n, 0, 1023) for n in cards)
    for name, least, most in (
        ("threads", 1, _MOST_THREADS),
        ("devices_per_gpu", 1, MOST_DEVICES),
        ("cpu_count", 1, MOST_DEVICES),
        ("gpu_count", 0, 2**31 - 1),
    ):
        if getattr(config, name) is not None:
            fields[name] = whole_number(name, getattr(config, name), least, most)
    return fields


def _check_entries(field: str, entries: Sequence[VirtualDevices]) -> None:
    for entry in entries:
        if not isinstance(entry, VirtualDevices):
            raise DeviceError(
                f"{field} takes nf.VirtualDevices, but was given {entry!r}. "
                "Write, for example, nf.VirtualDevices(memory_limit_mb=[512, 512])."
            )
        if len(entry.memory_limit_mb) > MOST_DEVICES:
            raise DeviceError(
                f"{field} has {len(entry.memory_limit_mb)} limits, but the most is {MOST_DEVICES}."
            )
        for limit in entry.memory_limit_mb:
            if limit != REST and not 0 < limit < math.inf:
                raise DeviceError(
                    f"A memory limit must be a positive, finite number of MiB, but {field} has "
                    f"{limit:g}. For one device with all the memory, give no limits."
                )
    for name, plural in (("device_ordinal", "Ordinals"), ("priority", "Priorities")):
        if not any(getattr(entry, name) for entry in entries):
            continue
        for entry in entries:
            count, limits = len(getattr(entry, name)), len(entry.memory_limit_mb)
            if count != limits:
                rule = "as many as the memory limits" if count else "on every entry or on none"
                raise DeviceError(
                    f"{plural} must be {rule}, but in {field}, {entry!r} has {count} in {name} "
                    f"and {limits} in memory_limit_mb."
                )


def _check_gpus(config: DeviceConfig) -> None:
    visible = config.visible_gpus
    if visible is not None and len(set(visible)) < len(visible):
        raise DeviceError(f"Visible cards must not be repeated, but they are {list(visible)}.")
    if config.memory_fraction and config.gpus:
        raise DeviceError(
            "A memory fraction cannot be combined with virtual devices, whose limits already say "
            "how much to use. Give one or the other."
        )
    if visible is not None:
        check_one_entry_each(config, len(visible[: config.gpu_count]))
    elif config.gpu_count is not None and config.gpu_count < len(config.gpus):
        check_one_entry_each(config, config.gpu_count)
    for priority in (priority for entry in config.gpus for priority in entry.priority):
        if priority > 0:
            raise DeviceError(
                f"A priority must be in the card's range, but {priority} is in that of no card. "
                "The default, 0, is the least urgent; use a negative number for a more urgent one."
            )


def check_one_entry_each(config: DeviceConfig, cards: int) -> None:
    """Refuse virtual devices that are for another number of visible cards."""
    if config.gpus and len(config.gpus) != cards:
        raise DeviceError(
            f"Virtual devices need exactly one entry for each visible card, but gpus has "
            f"{len(config.gpus)} and the number of visible cards is {cards}. Choose cards with "
            "visible_gpus, and give an empty nf.VirtualDevices() for one that stays whole."
        )
