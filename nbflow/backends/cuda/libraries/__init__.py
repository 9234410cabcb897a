"""Functions that are not generated from the graph: cuBLAS's, cuDNN's, and a few written by hand.

Start at `function.py`. To add one, subclass `CudaFunction` in a file here, write a function that
builds it in the place of a node, and list that in `CLAIMS` in `../target.py`. Algorithms are chosen
by rule and never by timing, so that every process computes the same bits.
"""
