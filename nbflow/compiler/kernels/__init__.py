"""Fusing nodes into kernels. `kernel.py` says what a kernel is; `fusion.py` chooses its nodes."""
