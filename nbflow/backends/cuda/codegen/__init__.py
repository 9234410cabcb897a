"""Printing tasks as CUDA C and compiling it, which needs no GPU. Start at `routines.py`."""
