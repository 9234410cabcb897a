"""Keeping a plan small: the order of its tasks, what is recomputed, and offsets (`arena.py`)."""
