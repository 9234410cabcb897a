"""Running graphs: sessions, their devices and their steps. Start at `step.py`.

A call of a `Step` converts its feeds, finds the `Program` for their shapes or compiles one, and
runs it. Three rules shape the rest:

- A step has all its memory before it starts, so it fails for lack of memory early or not at all.
- A step commits all its updates or none, whatever fails or interrupts it.
- Steps that share a device take effect in the order in which they were called.

`session.py` is the users' interface, `context.py` what its steps share, and `setup.py` its devices.
`config/` says which devices there are, `feeds/` turns users' data into arrays, `memory/` decides
what stays on a device, and `execution/` runs programs.
"""

from nbflow.runtime.config.device_config import DeviceConfig
from nbflow.runtime.config.virtual_devices import VirtualDevices
from nbflow.runtime.session import Session, default_session, run

__all__ = ["DeviceConfig", "Session", "VirtualDevices", "default_session", "run"]
