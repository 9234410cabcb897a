"""Loops and branches as single nodes, with their gradients and batching. Start at `scans.py`."""
