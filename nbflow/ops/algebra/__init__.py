"""Ops that combine elements along axes: reductions and products. Start at `reductions.py`."""
