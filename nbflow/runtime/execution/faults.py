"""Turning what a failed check left on a device into the user's error."""

from __future__ import annotations

from collections.abc import Mapping

from nbflow.ir.graph import Node
from nbflow.ir.types import FLOAT64
from nbflow.runtime.memory.devices import Device

Checks = Mapping[int, Node]


class Faults:
    """The checks that have been launched, and whose outcome nobody has looked at yet."""

    def __init__(self) -> None:
        self.pending: dict[Device, dict[int, Checks]] = {}
        self.lifted = 0
        """How many failed checks have been cleared, by any thread."""

    def watch(self, device: Device, checks: Checks) -> None:
        """Call this before the launch, so that an interrupt cannot hide a fault."""
        self.pending.setdefault(device, {})[id(checks)] = checks

    def settle(self) -> None:
        """Wait for the pending checks, let commits resume, and raise the first that failed."""
        first = None
        for device, watched in self.pending.items():
            status = device.backend.download(device.status)
            if token := int(status[0]):
                node = next(checks[token] for checks in watched.values() if token in checks)
                element = status.view(FLOAT64)[1].item()
                whole = node.inputs[0].dtype.kind != "f"
                assert node.op.fault
                first = first or node.op.fault(node, int(element) if whole else element)
                self.lifted += 1
                device.clear_status()
        self.pending.clear()
        if first:
            raise first
