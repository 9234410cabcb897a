"""Watching a fit: its history, layer statistics, progress and NaN reports. Read `events.py`."""
