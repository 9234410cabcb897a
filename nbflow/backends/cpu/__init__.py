"""The `cpu` back end: vectorised kernels, printed as LLVM IR and run by a small native engine.

Start at `backend.py`. It gets each kernel from `functions.py`, which has `tiling.py` choose its
vectors, `printer.py` print it and `jit.py` compile it. `engine.py` runs them on several threads.
"""
