"""Plots of training, as live SVG frames and as matplotlib figures. Start with `charts.py`."""
