"""Turning users' data into arrays that fit the fed tensors. Start at `conversion.py`."""
