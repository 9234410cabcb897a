"""Sessions, their devices, and running steps on them. `__all__` is public."""

from nbflow.runtime.config.device_config import DeviceConfig
from nbflow.runtime.config.virtual_devices import VirtualDevices
from nbflow.runtime.session import Session, default_session, run

__all__ = ["DeviceConfig", "Session", "VirtualDevices", "default_session", "run"]
