"""The `gpu` back end: kernels compiled by NVRTC and library calls, replayed as one CUDA graph.

Start at `backend.py`. `target.py` decides what goes to a library, `codegen/` prints the rest, and
`schedule.py` and `graphs.py` join both into the graph.
"""
