"""Virtual devices, and the memory that is charged to them."""

from __future__ import annotations

import math
import weakref
from pathlib import Path

import numpy as np

from nbflow.backends.cuda.cards import free_bytes
from nbflow.backends.protocol import Backend, DeviceArray
from nbflow.ir.errors import OutOfMemoryError
from nbflow.ir.types import INT64, DType
from nbflow.runtime.config.resolution import Spec
from nbflow.runtime.feeds.foreign import on_host
from nbflow.runtime.memory.ledger import Entry, ledger_in
from nbflow.support.units import MIB, show_bytes

_everywhere: list[weakref.ref[Device]] = []
"""The devices of all sessions, since they share the cards and the site's caps."""


class Device:
    """A share of the CPU or of a GPU, with its own memory limit and priority."""

    def __init__(self, spec: Spec, backend: Backend, ledger_folder: Path | None = None) -> None:
        self.spec, self.backend, self._ledger_folder = spec, backend, ledger_folder
        self.kind = spec.name[:3]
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
        spec, alike = self.spec, self._alike()
        found = [(self.memory_limit_bytes - self.charged_bytes, [self])]
        if spec.cap:
            found.append((self._left_of_cap(self.other_holders()), alike))
        if card := spec.card:
            beside = [d for d in alike if d.spec.card and d.spec.card.number == card.number]
            found.append((free_bytes(card), beside))
        return [(free, sum(d.cached_bytes for d in group), group) for free, group in found]

    def other_holders(self) -> list[Entry]:
        """The user's other processes that hold memory on devices of this kind."""
        if not self._ledger_folder:
            return []
        ledger = ledger_in(self._ledger_folder)
        ledger.sweep()
        return [entry for entry in ledger.others() if getattr(entry, self.kind)]

    def cap_in_words(self) -> str:
        """The site's cap, who else holds a part of it, and how to get that back."""
        lines = [f"All your sessions and kernels share {self.spec.cap}."]
        for entry in self.other_holders():
            who = f"Process {entry.pid}" + f" ({entry.notebook})" * bool(entry.notebook)
            lines.append(f"  {who} holds {show_bytes(getattr(entry, self.kind))}.")
        if lines[1:]:
            lines.append("Run nf.default_session().release() there, or shut that kernel down.")
        return "\n".join(lines)

    def charge(self, nbytes: int, *, cached: bool) -> None:
        """Add to what it holds, or take from it, and keep the ledger in step."""
        if cached:
            self.cached_bytes += nbytes
        else:
            self.live_bytes += nbytes
        if self._ledger_folder:
            ledger = ledger_in(self._ledger_folder)
            while ledger.record(self.kind, sum(d.charged_bytes for d in self._alike())):
                pass  # another thread, or a finaliser, may have changed the sum meanwhile

    def claim(self, block: Block, nbytes: int) -> None:
        """Charge for a new block. Another process may have taken the room that was made for it."""
        if not self._ledger_folder:
            return block.resize(nbytes)
        ledger = ledger_in(self._ledger_folder)
        with ledger.turn():
            if not (nbytes and self.spec.cap) or nbytes <= self._left_of_cap(ledger.others()):
                return block.resize(nbytes)
        raise OutOfMemoryError(
            f"{self.name} needs another {show_bytes(nbytes)}, but the room has just been taken.\n"
            + self.cap_in_words()
        )

    def _alike(self) -> list[Device]:
        return [d for ref in _everywhere[:] if (d := ref()) and d.kind == self.kind]

    def _left_of_cap(self, others: list[Entry]) -> int:
        assert self.spec.cap
        here = sum(device.charged_bytes for device in self._alike())
        return int(self.spec.cap.value * MIB) - here - sum(getattr(e, self.kind) for e in others)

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
        device.claim(self, nbytes)
        try:
            self._bytes = device.backend.allocate(nbytes)
        except MemoryError as error:
            self.resize(0)
            raise OutOfMemoryError(
                f"{device.name} is within its limit, but the system refuses it another "
                f"{show_bytes(nbytes)} ({error}).\nFree memory elsewhere, or use a smaller batch."
            ) from None
        device.peak_bytes = max(device.peak_bytes, device.charged_bytes)

    def view(self, offset: int, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """A row-major view of a part of it."""
        end = offset + math.prod(shape) * dtype.itemsize
        return self._bytes[offset:end].view(dtype).reshape(shape)

    def free(self) -> None:
        """Give the memory back now, whatever still refers to this block."""
        self._bytes = None
        self.resize(0)

    __del__ = free

    def resize(self, nbytes: int) -> None:
        """Change what the device is charged for it."""
        more, self.nbytes = nbytes - self.nbytes, nbytes
        if more:
            self.device.charge(more, cached=self._cached)
