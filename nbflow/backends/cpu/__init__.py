"""The `cpu` back end: vectorised kernels, printed as LLVM IR and run by a small native engine.

Start at `backend.py`. It has `tiling.py` choose a kernel's vectors, `printer.py` print it, `jit.py`
compile it, and `engine.py` run it on several threads.
"""
