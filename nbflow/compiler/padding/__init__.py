"""One plan for many sizes: the graph runs at a bound, and masks hide the padding.

Start at `padder.py`. It rewrites a step's graph so that each tensor holds its true elements at the
start of every axis, and anything at all, NaN included, after them. The true sizes are one more
feed. Shapes keep their symbols, so the compiler takes the new graph like any other, with bounds
for sizes. The idea is that of XLA's dynamic padder.

Most ops need no change. Those that look along a dynamic axis get a mask (`masks.py`), those that
place elements by a dynamic size become gathers (`rearranging.py`), loops stop at their true length
(`control.py`), and NumPy code never sees it (`host.py`). An op with no rule pins its dims: they
cannot be padded. `skipping.py` tells a device what it need not compute. `bounds.py` picks the
bounds, and weighs the time of one more compilation against that of the wasted work
(`estimates.py`).
"""
