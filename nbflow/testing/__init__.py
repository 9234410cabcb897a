"""Tools for users' tests: `gradient_check.py`, and `pytest_plugin.py` for notebooks."""
