"""Ops that work element by element. Start with `activations.py`."""
