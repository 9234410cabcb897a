"""Back ends, which run tasks: `reference`, `cpu`, and `gpu` in `cuda/`. Start at `protocol.py`."""
