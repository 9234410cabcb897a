"""The `%%nbflow` cell magic, which runs a cell and draws its graph. Start with `magics.py`."""
