"""The compiled steps of a trainer, and the graphs that they are made from. Read `training.py`."""
