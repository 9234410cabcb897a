"""Turning what a failed check left on a device into the user's error."""

from __future__ import annotations

from collections.abc import Mapping
from threading import Thread, current_thread

from nbflow.compiler.padding.padder import at_true_sizes
from nbflow.compiler.sizes import Sizes
from nbflow.ir.graph import Node
from nbflow.ir.types import FLOAT64, Array
from nbflow.runtime.memory.devices import Device

Checks = Mapping[int, Node]


class Faults:
    """The checks that have been launched, and whose outcome nobody has looked at yet.

    An error is raised in the thread that launched its step, unless that thread has ended.
    """

    def __init__(self) -> None:
        self.pending: dict[Device, dict[int, tuple[Checks, Sizes | None]]] = {}
        self._launcher: Thread | None = None
        self.held: dict[Thread, Exception] = {}
        """Errors that were found by another thread than their own."""
        self.lifted = 0
        """How many failed checks have been cleared, by any thread."""

    def before_launch(self, device: Device | None) -> None:
        """Settle, unless the pending steps are this thread's on `device`, and so abort the next."""
        mine = self._launcher is current_thread() and not self.held
        if not (mine and len(self.pending) == 1 and device in self.pending):
            self.settle()

    def watch(self, device: Device, checks: Checks, sizes: Sizes | None) -> None:
        """Call this before the launch, so that an interrupt cannot hide a fault.

        `sizes` are the true ones of a padded run. An error gives them, unless pending runs differ.
        """
        if not self.pending:
            self._launcher = current_thread()
        watched = self.pending.setdefault(device, {})
        if watched.setdefault(id(checks), (checks, sizes))[1] is not sizes:
            watched[id(checks)] = checks, None

    def settle(self, statuses: Mapping[Device, Array] | None = None) -> None:
        """Wait for the pending checks, let commits resume, and raise the first that failed.

        `statuses` are those of the pending devices, if they have just been downloaded.
        """
        for device, watched in self.pending.items():
            status = statuses[device] if statuses else device.backend.download(device.status)
            if token := status.item(0):
                checks, sizes = next(each for each in watched.values() if token in each[0])
                node = at_true_sizes(checks[token], sizes or {})
                element = status.view(FLOAT64)[1].item()
                whole = node.inputs[0].dtype.kind != "f"
                assert node.op.fault and self._launcher
                error = node.op.fault(node, int(element) if whole else element)
                self.held.setdefault(self._launcher, error)
                self.lifted += 1
                device.clear_status()
        self.pending.clear()
        for thread in self.held:
            if thread is current_thread() or not thread.is_alive():
                raise self.held.pop(thread)
