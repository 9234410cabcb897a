"""Pausing, stopping and interrupting a fit, and background fits. Read `controls.py`."""
