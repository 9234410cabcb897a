"""Which virtual devices a session has. Nothing here opens one. Start at `device_config.py`.

`resolution.py` fits a user's `DeviceConfig` to the machine (`host.py`) and its caps (`site.py`).
"""
