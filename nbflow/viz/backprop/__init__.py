"""Backpropagation shown one node at a time, for `nf.backprop`. Start with `passes.py`."""
