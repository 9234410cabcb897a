"""Ops that move elements and compute nothing: views, slices, indexing. Start at `views.py`."""
