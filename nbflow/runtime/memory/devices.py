"""Virtual devices, and the memory that is charged to them."""

from __future__ import annotations

import math
import weakref

import numpy as np

from nbflow.backends.cuda.cards import free_bytes
from nbflow.backends.protocol import Backend, DeviceArray
from nbflow.ir.errors import OutOfMemoryError
from nbflow.ir.types import INT64, DType
from nbflow.runtime.config.resolution import Spec
from nbflow.runtime.feeds.foreign import on_host
from nbflow.support.units import MIB, show_bytes

_everywhere: list[weakref.ref[Device]] = []
"""The devices of all sessions, since a site's cap covers the whole process."""


class Device:
    """A share of the CPU or of a GPU, with its own memory limit and priority."""

    def __init__(self, spec: Spec, backend: Backend) -> None:
        self.spec, self.backend = spec, backend
        self.name, self.priority = spec.name, spec.priority
        self.memory_limit_bytes = spec.memory_limit_bytes
        """A cap, not a reservation. Without a limit of its own, it is what the machine has."""
        self.live_bytes = 0
        """Variables, and data from `put`."""
        self.cached_bytes = 0
        """Plans, with their feeds and workspaces. They are dropped when room is needed."""
        self.peak_bytes = 0
        """The most that those two have added up to."""
        self.status: DeviceArray = backend.allocate(16).view(INT64)
        """Where a failed check leaves its token and element. Until cleared, it aborts commits."""
        self.clear_status()
        _everywhere.append(weakref.ref(self, _everywhere.remove))

    def clear_status(self) -> None:
        self.backend.upload(self.status, np.zeros(2, INT64))

    @property
    def room(self) -> int:
        """The bytes that can still be had, once cached plans have been dropped."""
        return max(0, min(free + cached for free, cached, _ in self.bounds()))

    def bounds(self) -> list[tuple[int, int, list[Device]]]:
        """For its limit, a site's cap and its card: bytes free, bytes cached, and who shares it."""
        spec = self.spec
        alike = [d for ref in _everywhere[:] if (d := ref()) and d.name[:3] == self.name[:3]]
        found = [(self.memory_limit_bytes - self.charged_bytes, [self])]
        if spec.cap:
            found.append((int(spec.cap.value * MIB) - sum(d.charged_bytes for d in alike), alike))
        if card := spec.card:
            beside = [d for d in alike if d.spec.card and d.spec.card.number == card.number]
            found.append((free_bytes(card), beside))
        return [(free, sum(d.cached_bytes for d in group), group) for free, group in found]

    @property
    def charged_bytes(self) -> int:
        return self.live_bytes + self.cached_bytes

    def __repr__(self) -> str:
        limit = f"limit {show_bytes(self.memory_limit_bytes)}" if self.spec.limited else "no limit"
        return (
            f"<Device {self.name}: {limit}, priority {self.priority}, "
            f"{show_bytes(self.live_bytes)} live>"
        )


def send(here: Device, target: DeviceArray, there: Device, source: DeviceArray) -> None:
    """Copy a finished array that is `there` into one that is `here`. `there` may be at work."""
    if type(here.backend) is type(there.backend):
        here.backend.copy(target, source)
    else:
        here.backend.upload(target, on_host(source))


class Block:
    """Memory that is charged to a device until it is freed. The caller has made room for it."""

    def __init__(self, device: Device, nbytes: int, *, cached: bool) -> None:
        self.device, self.nbytes, self._cached = device, 0, cached
        try:
            self._bytes = device.backend.allocate(nbytes)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"{device.name} is within its limit, but the system refuses it another "
                f"{show_bytes(nbytes)} ({error}).\nFree memory elsewhere, or use a smaller batch."
            ) from None
        self._charge(nbytes)
        device.peak_bytes = max(device.peak_bytes, device.charged_bytes)

    def view(self, offset: int, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """A row-major view of a part of it."""
        end = offset + math.prod(shape) * dtype.itemsize
        return self._bytes[offset:end].view(dtype).reshape(shape)

    def free(self) -> None:
        """Give the memory back now, whatever still refers to this block."""
        self._charge(0)
        self._bytes = None

    __del__ = free

    def _charge(self, nbytes: int) -> None:
        if self._cached:
            self.device.cached_bytes += nbytes - self.nbytes
        else:
            self.device.live_bytes += nbytes - self.nbytes
        self.nbytes = nbytes
