"""Back ends, which run tasks on one device: `reference`, `cpu`, `cuda`. Start at `protocol.py`."""
